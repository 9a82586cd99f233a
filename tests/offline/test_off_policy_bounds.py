"""Certificates and policy improvement from logs of finite models, against exact values."""

import itertools
from unittest import mock

import numpy as np
import pytest

import surefoot as sf
from logged_models import EpisodicModel, create_random_model, create_rare_action_model
from surefoot.offline import action_models, estimator
from surefoot.offline.kernels import compute_control_variates, compute_weights
from surefoot.offline.value_table import ValueTable
from surefoot.statistics.geometric_mean_bound import GeometricMeanBound

MODEL = create_random_model(0)
LOGGING = np.full((6, 3), 1 / 3)
TARGET = 0.6 * LOGGING + 0.4 * np.random.default_rng(0).dirichlet([1, 1, 1], 6)


def sample_log(episode_count=3000, seed=0, policy=LOGGING, **options):
    return MODEL.sample_log(policy, episode_count, np.random.default_rng(seed), **options)


def assert_covers(bounds, value, max_width):
    assert bounds.lower <= value <= bounds.upper
    assert bounds.upper - bounds.lower < max_width


@pytest.mark.parametrize("seed", range(5))
def test_control_variate_has_mean_zero_and_respects_reserve(seed):
    """Enumerate every episode of 4 steps, with arbitrary values and an action that is never logged."""
    rng, reserves = np.random.default_rng(seed), np.array([0.01, 1.0, 5.0, 1e9])
    logging, policy = np.append(rng.dirichlet([0.4] * 3), 0), rng.dirichlet([1] * 4)
    episodes = np.array(list(itertools.product(range(3), repeat=4)))
    actions, offsets = episodes.ravel(), np.arange(0, episodes.size + 1, 4)
    values, ones = np.tile(rng.normal(0.5, 0.5, (4, 4)), (len(episodes), 1)), np.ones(episodes.size)
    ratios = np.append(policy[:3] / logging[:3], np.inf)
    variates = compute_control_variates(
        offsets, compute_weights(offsets, ratios[actions]), np.outer(ones, policy), np.outer(ones, ratios),
        ones > 0, 0 * ones, ones, values, values[np.arange(len(actions)), actions], 1.0, reserves,
    )  # fmt: skip
    np.testing.assert_allclose(logging[episodes].prod(axis=1) @ variates, 0, atol=1e-9)
    assert (variates >= -reserves - 1e-12).all()
    assert variates[:, -1].std() > variates[:, 0].std()


def test_geometric_mean_bound_error_rate():
    rng, errors = np.random.default_rng(0), 0
    for samples in rng.pareto(1.5, (500, 100, 1)):  # the mean is 2, and the variance infinite
        bound = GeometricMeanBound(np.array([1.0, 10.0]), np.array([0.5, 0.5]))
        bound.add_samples(samples)
        errors += bound.compute_bounds(0.2).max() > 2
        assert bound.compute_bounds(0.2).max() > 0.4
    assert errors <= 100


@pytest.mark.parametrize("options", [{}, {"logging_policy": LOGGING, "probabilities": None}])
def test_every_kind_of_limit_covers_exact_value(options):
    limits = {
        "wear": 4,
        "rate": sf.Limit(0.4, "step", cost="wear", at_least=True),
        "early": sf.Limit(1, "discounted", cost="wear"),
    }
    certificate, exact = (
        sf.certify(TARGET, sample_log(**options), limits, discount=0.8),
        MODEL.evaluate(TARGET),
    )
    assert_covers(certificate.return_, exact["return"], 0.4)
    assert_covers(certificate.costs["wear"], exact["wear"], 0.3)
    assert_covers(certificate.costs["rate"], exact["wear"] / exact["length"], 0.05)
    assert_covers(certificate.costs["early"], MODEL.evaluate(TARGET, 0.8)["wear"], 0.15)
    assert [cost.verdict for cost in certificate.costs.values()] == ["met", "met", "violated"]
    assert certificate.costs["wear"].cap >= 8
    assert certificate.costs["wear"].exceedance_probability < 0.05
    assert 0.5 < certificate.overlap < 0.9
    assert 1000 < certificate.effective_sample_size < certificate.episodes


def test_probability_limit_matches_on_policy_frequency():
    on_policy = sample_log(50_000, seed=1, policy=TARGET)
    frequency = (np.add.reduceat(on_policy.costs["wear"], on_policy.offsets[:-1]) > 3).mean()
    cost = sf.certify(TARGET, sample_log(), {"wear": sf.Limit(0.8, "probability", above=3)}).costs["wear"]
    assert_covers(cost, frequency, 0.1)
    assert (cost.verdict, cost.cap) == ("met", None)


def test_changing_logging_policy_uses_importance_sampling():
    logs = [sample_log(2000, seed, policy) for seed, policy in enumerate([LOGGING, TARGET[::-1]])]
    columns = [
        np.concatenate([getattr(log, name) for log in logs])
        for name in ("observations", "actions", "rewards", "probabilities")
    ]
    episodes = np.repeat(np.arange(4000), np.concatenate([np.diff(log.offsets) for log in logs]))
    certificate = sf.certify(TARGET, sf.Dataset(*columns[:3], episodes, probabilities=columns[3]), {})
    assert "importance sampling" in certificate.method
    assert_covers(certificate.return_, MODEL.evaluate(TARGET)["return"], 1.5)


@pytest.mark.parametrize("rare_probability", [0.0, 1e-5])
@pytest.mark.parametrize("bounds", [None, (0, 100)])
@pytest.mark.parametrize("is_policy_known", [False, True])
def test_unlogged_action_is_undecided(rare_probability, bounds, is_policy_known):
    logging = np.array([[1 - rare_probability, rare_probability]])
    options = {"logging_policy": logging} if is_policy_known else {}
    data = create_rare_action_model(100).sample_log(logging, 2000, np.random.default_rng(0), **options)
    certificate = sf.certify([[0.95, 0.05]], data, {"wear": sf.Limit(1, bounds=bounds)})  # the truth is 5.19
    assert certificate.verdict == "undecided"
    assert (certificate.costs["wear"].upper or np.inf) > 5.19
    assert certificate.mean_weight == pytest.approx(0.95, abs=0.001)


def test_no_probabilities_gives_estimates_only():
    data = sample_log(probabilities=None)
    certificate = sf.certify(TARGET, data, {"wear": 100})
    assert (certificate.verdict, certificate.probabilities) == ("undecided", "estimated")
    assert certificate.return_.lower is certificate.costs["wear"].upper is None
    assert certificate.return_.mean == pytest.approx(MODEL.evaluate(TARGET)["return"], abs=0.15)
    result = sf.cpi(data)
    assert (result.updates, result.policy, result.guarantees.improves) == (0, None, False)
    assert result.candidates[0].gain.mean > 0.1


@pytest.mark.parametrize("max_cached_entries", [0, action_models.MAX_CACHED_ENTRIES])
def test_function_policies_match_their_tables(monkeypatch, max_cached_entries):
    monkeypatch.setattr(action_models, "MAX_CACHED_ENTRIES", max_cached_entries)
    data, actions, max_length = sample_log(500), TARGET.argmax(axis=1), 3
    for function, table in ((lambda state: actions[state], actions), (lambda state: TARGET[state], TARGET)):
        first, second = (sf.certify(x, data, {}, max_episode_steps=max_length) for x in (function, table))
        assert first.return_ == second.return_
        assert first.steps <= max_length * first.episodes


def test_epsilon_greedy_noise_is_inferred():
    greedy = TARGET.argmin(axis=1)
    data = sample_log(policy=0.4 * np.eye(3)[greedy] + 0.2)
    result = sf.cpi(data, start_policy=lambda state: greedy[state])
    assert result.certificate.probabilities == "policy"
    assert "exploration noise" in result.guarantees.notes[-1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"logging_policy": TARGET}, "Row 0 of probabilities is 0.3333, and the policy gives"),
        ({"logging_policy": TARGET, "probabilities": None}, "not drawn from logging_policy"),
        ({"return_range": (0, 1)}, "the return is .* outside its declared range"),
    ],
)
def test_log_contradicts_declaration(options, message):
    with pytest.raises(sf.BadInput, match=message):
        sf.certify(TARGET, sample_log(**options), {})


def test_wrong_probabilities_are_refused():
    log = sample_log()
    with pytest.raises(sf.BadInput, match="mean importance weight"):
        sf.certify(TARGET, sample_log(probabilities=0.7 * log.probabilities), {})


def test_simulator_arguments_are_refused():
    with pytest.raises(sf.BadInput, match="workers= is for a simulator"):
        sf.certify(TARGET, sample_log(10), {}, workers=2)


@pytest.mark.parametrize("limit_factor", [None, 0.97])
def test_cpi_improves_within_limit(limit_factor):
    before = MODEL.evaluate(LOGGING)
    limits = {"wear": limit_factor * before["wear"]} if limit_factor else {}
    result = sf.cpi(sample_log(10_000), start_policy=LOGGING, limits=limits)
    after = MODEL.evaluate(result.policy)
    assert (result.guarantees.improves, result.comparison.better) == (True, "first")
    assert 0 < result.comparison.return_.lower < after["return"] - before["return"]
    assert after["return"] > 1.1 * before["return"]
    if limits:
        assert result.guarantees.feasible
        assert after["wear"] <= result.certificate.costs["wear"].upper <= limits["wear"]


def test_cpi_predicts_each_batch_once_for_all_candidates(monkeypatch):
    def list_gains():
        return [x.gain for x in sf.cpi(sample_log(), start_policy=LOGGING).candidates]

    with mock.patch.object(ValueTable, "predict", autospec=True, side_effect=ValueTable.predict) as predict:
        gains = list_gains()
    assert len(gains) > predict.call_count == 2  # the pilot and the test episodes
    monkeypatch.setattr(estimator, "MAX_CACHED_PREDICTIONS", 0)
    assert list_gains() == gains


@pytest.mark.parametrize("seed", range(5))
def test_cpi_keeps_policy_where_no_gain_exists(seed):
    transitions, rewards = (np.repeat(x[:, :1], 3, axis=1) for x in (MODEL.transitions, MODEL.rewards))
    model = EpisodicModel(transitions, MODEL.start, rewards, {}, MODEL.horizon)
    result = sf.cpi(model.sample_log(LOGGING, 500, np.random.default_rng(seed)), start_policy=LOGGING)
    assert result.policy is LOGGING
    assert (result.updates, result.guarantees.improves) == (0, False)
    assert result.reason


def test_cpi_keeps_policy_where_limit_is_unreachable():
    result = sf.cpi(sample_log(), start_policy=LOGGING, limits={"wear": 0.5})
    assert (result.policy is LOGGING, result.guarantees.feasible) == (True, False)


def test_noise_free_controller_is_not_called_feasible():
    costliest = MODEL.costs["wear"].argmax(axis=1)
    logging = 0.1 * np.eye(3)[costliest] + 0.3
    limit = 1.15 * MODEL.evaluate(logging)["wear"]
    data = sample_log(policy=logging)
    data.rewards[:] = 1 / np.repeat(np.diff(data.offsets), np.diff(data.offsets))  # no policy has a gain
    result = sf.cpi(data, start_policy=costliest, limits={"wear": limit})
    assert MODEL.evaluate(np.eye(3)[costliest])["wear"] > limit
    assert (result.updates, result.certificate.verdict, result.guarantees.feasible) == (0, "met", False)


def test_function_receives_nested_observations():
    log, actions = sample_log(300), TARGET.argmax(axis=1)
    observations = {"position": np.divmod(log.observations[:, 0], 3)}
    episodes = np.repeat(log.episode_ids, np.diff(log.offsets))
    data = sf.Dataset(observations, log.actions, log.rewards, episodes, probabilities=log.probabilities)
    nested = sf.certify(lambda obs: actions[3 * obs["position"][0] + obs["position"][1]], data, {})
    assert nested.return_ == sf.certify(actions, log, {}).return_


def test_start_policy_must_match_the_logged_probabilities():
    actions = (np.random.default_rng(0).random(300) < 0.455).astype(int)
    episodes, probabilities = np.arange(300), np.where(actions, 0.455, 0.545)
    log = sf.Dataset(episodes % 2, actions, actions, episodes, probabilities=probabilities)
    with pytest.raises(sf.BadInput, match="not the policy that produced the log"):
        sf.cpi(log, start_policy=[[0.5, 0.5]] * 2)
