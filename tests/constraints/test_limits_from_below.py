"""Limits from below give the mirror image of the equivalent upper limits."""

import json

import gymnasium as gym
import numpy as np
import pytest

import surefoot as sf
from surefoot.cli.parsing import parse_limit_lists, parse_limits
from surefoot.constraints.limit import normalize_limits, parse_limit
from surefoot.core.trajectory import RolloutBatch
from surefoot.data.episode_tracker import EpisodeTracker
from surefoot.training.logged_form import to_logged_metrics

EPISODE_LENGTH = 4


class Service(gym.Env):
    """Serves a request with probability `rate` at each step."""

    observation_space = gym.spaces.Box(0, 1, (1,))
    action_space = gym.spaces.Discrete(2)
    max_episode_steps = EPISODE_LENGTH

    def __init__(self, rate=0.8):
        self.rate = rate

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.elapsed = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.elapsed += 1
        served = float(self.np_random.random() < self.rate)
        info = {"served": served, "negated": -served}
        return np.zeros(1, np.float32), 0.0, False, self.elapsed == EPISODE_LENGTH, info


def certify_service(limits, rate=0.8):
    return sf.certify(lambda obs: 0, Service, limits, env_kwargs={"rate": rate}, stop_early=False, workers=0)


def test_verdicts_and_bounds_match_the_exact_values():
    exact_values = {
        "episode": 0.8 * 4,
        "step": 0.8,
        "discounted": 0.8 * sum(0.99**step for step in range(4)),
        "probability": 0.8**4 + 4 * 0.8**3 * 0.2,  # of more than 2 served
    }
    limits = {
        f"{kind} {verdict}": sf.Limit(
            factor * value, kind, cost="served", above=2.0 * (kind == "probability"), at_least=True
        )
        for kind, value in exact_values.items()
        for verdict, factor in (("met", 0.85), ("violated", 1.15))
    }
    certificate = certify_service(limits)
    for name, cost in certificate.costs.items():
        kind, verdict = name.split()
        assert (cost.verdict, cost.limit, cost.at_least) == (verdict, limits[name].value, True)
        assert cost.lower < exact_values[kind] < cost.upper
        assert cost.mean == pytest.approx(exact_values[kind], rel=0.04)
        assert min(cost.histogram[0]) >= 0
    assert "is below its limit" in certificate.reason


@pytest.mark.parametrize("bounds", [None, (0.0, 1.0)])
def test_bounds_mirror_those_of_the_negated_cost(bounds):
    certificate = certify_service(
        {
            "served": sf.Limit(0.7, "step", at_least=True, bounds=bounds),
            "negated": sf.Limit(-0.7, "step", bounds=bounds and (-1.0, 0.0)),
        }
    )
    served, negated = certificate.costs.values()
    assert (served.mean, served.lower, served.upper) == (-negated.mean, -negated.upper, -negated.lower)
    assert (negated.cap is None) == ("floored" not in certificate.headline) == (bounds is not None)
    assert bounds or f"served floored at {0 - negated.cap:g} per episode" in certificate.headline
    assert sf.Certificate.from_json(encode_certificate(certificate)) == certificate


def encode_certificate(certificate):
    return json.dumps(certificate.as_json()).encode()


def test_unseen_rare_event_is_not_a_violation():
    limits = {"served": sf.Limit(1e-6, at_least=True)}
    assert certify_service(limits, rate=2e-6).verdict == "undecided"


def test_learner_inputs_are_in_the_upper_form():
    limits = normalize_limits(
        {"total": sf.Limit(1, at_least=True), "event": sf.Limit(0.9, "probability", above=1, at_least=True)}
    )
    served = np.array([[1.0, 0.0], [1.0, 1.0]])  # (T, N): only the first episode's total exceeds 1
    ended = np.array([[False, False], [True, True]])
    batch = RolloutBatch(
        None, None, None, np.stack([served] * 3, -1), ended, ended & False, ended | True, None
    )
    annotations, episodes, _ = EpisodeTracker(limits, 0.99, env_count=2).update(batch)
    np.testing.assert_array_equal(episodes.values, [[2, -2, 0], [1, -1, 1]])
    np.testing.assert_array_equal(annotations.increments[:, 0], [[1, -1, 0], [1, -1, -1]])


def test_logged_metrics_are_in_the_users_form():
    limits = {
        "a": sf.Limit(3, at_least=True),
        "b": sf.Limit(0.9, "probability", at_least=True),
        "c": sf.Limit(1),
    }
    metrics = {"costs": {"a": -4.0, "b": 0.25, "c": 2.0}, "aims": {"a": None}, "total_costs": {"b": -7.0}}
    expected = {"costs": {"a": 4.0, "b": 0.75, "c": 2.0}, "aims": {"a": None}, "total_costs": {"b": 7.0}}
    assert to_logged_metrics(metrics, limits) == expected


def test_command_line_syntax():
    limit = sf.Limit(0.95, "step", at_least=True)
    assert parse_limit("service>=0.95/step") == parse_limit("service >= 0.95/step") == ("service", limit)
    assert parse_limit(f"service={limit}")[1] == limit  # as a config file stores it
    assert parse_limit("heat<=25") == ("heat", sf.Limit(25))
    band = parse_limits(["level>=1/step", "level<=2/step"])
    assert {name: str(limit) for name, limit in band.items()} == {"level": ">=1/step", "level/max": "2/step"}
    assert [*map(str, parse_limit_lists(["service>=0.9,0.95/step"])["service"])] == [
        ">=0.9/step",
        ">=0.95/step",
    ]
    with pytest.raises(sf.BadInput, match="in quotes"):
        parse_limit("service")  # what an unquoted `service>=0.95` leaves
