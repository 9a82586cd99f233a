"""What the pages say about certificates, baselines, traces and frontiers."""

import dataclasses
import html
import re

import gymnasium as gym
import numpy as np
import pytest

import surefoot as sf
from surefoot.constraints.limit import normalize_limits
from surefoot.evaluation.certificate import Bounds, Certificate, Comparison, CostBounds
from surefoot.reporting.certificate_page import render_certificate_page
from surefoot.reporting.comparison_page import render_comparison_page
from surefoot.reporting.run_page import render_run_page
from surefoot.reporting.run_record import RunRecord


class Tank(gym.Env):
    """Episodes of random length. Each records its inflows in `history`, and spills their excess over 0.9."""

    observation_space = gym.spaces.Dict(
        {"inflow": gym.spaces.Box(0, 1, (1,)), "alarm": gym.spaces.Discrete(2, start=5)}
    )
    action_space = gym.spaces.Box(0, 40, (1,))
    action_names = ("valve",)

    def __init__(self, history=None, max_length=9):
        self.history, self.max_episode_steps = [] if history is None else history, max_length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.inflows, self.elapsed = (
            self.np_random.random(self.np_random.integers(2, self.max_episode_steps)),
            0,
        )
        return self._observe(), {}

    def step(self, action):
        inflow, self.elapsed = self.inflows[self.elapsed], self.elapsed + 1
        if is_last := self.elapsed == len(self.inflows):
            self.history.append(self.inflows)
        return self._observe(), inflow, is_last, False, {"spill": max(inflow - 0.9, 0)}

    def _observe(self):
        return {"inflow": np.float32([self.inflows[self.elapsed % len(self.inflows)]]), "alarm": 6}


def open_valve(obs):
    return 30 * obs["inflow"]


def make(**arguments):
    return Tank(**arguments)


def make_certificate(return_mean, limit=1.0, verdict="met", at_least=False):
    cost = CostBounds(0.5, 0.44449, 0.55551, limit=limit, kind="episode", verdict=verdict, at_least=at_least)
    return_ = Bounds(return_mean, return_mean - 1, return_mean + 1)
    return Certificate(verdict, 0.95, 100, 1000, "betting", "abc", return_, "episode", {"cost": cost})


def make_comparison(first, second):
    difference = first.return_.mean - second.return_.mean
    costs = {"cost": Bounds(0.0, -0.1, 0.1)}
    return Comparison.from_differences(
        first, second, Bounds(difference, difference - 2, difference + 2), costs, "t"
    )


def make_record(certificate, seed=0, **fields):
    cost = certificate.costs["cost"]
    limits = normalize_limits({"cost": sf.Limit(cost.limit, at_least=cost.at_least)})
    return RunRecord("run", "Tank", "cpo", limits, {"seed": seed}, [], certificate, [], **fields)


def get_banner(page):
    return re.search(r'<header class="(\w+)">\s*<h1>(.*?)</h1>', html.unescape(page)).groups()


@pytest.fixture(scope="module")
def tank_evaluation():
    history = []
    certificate = sf.certify(
        open_valve, lambda: make(history=history), {"spill": 1}, episodes=400, stop_early=False, workers=0
    )
    return certificate, history


def test_traces_are_episodes_that_the_environment_ran(tank_evaluation):
    certificate, history = tank_evaluation
    traces = certificate.traces
    for episode in (traces.typical, traces.worst):
        signals = {signal.name: np.array(signal.values) for signal in episode.signals}
        (inflows,) = {tuple(x) for x in history if x.sum() == pytest.approx(episode.total_reward, rel=1e-12)}
        np.testing.assert_allclose([signals["reward"], signals["inflow"]], [inflows] * 2, atol=1e-6)
        np.testing.assert_allclose(signals["valve"], 30 * np.array(inflows), atol=1e-4)
        assert set(signals["alarm"]) == {6}
    evaluated = history[-traces.episode_count :]  # the conformance checks and the probe ran the others
    worst = max(evaluated, key=lambda inflows: np.maximum(inflows - 0.9, 0).sum())
    assert traces.worst.total_reward == pytest.approx(worst.sum())
    assert np.mean([x.sum() < traces.typical.total_reward for x in evaluated]) == pytest.approx(0.5, abs=0.05)


def test_long_trace_keeps_its_last_steps_and_its_extremes():
    history = []
    certificate = sf.certify(
        open_valve, lambda: make(history=history, max_length=6000), {"spill": 99}, episodes=1, workers=0
    )
    worst = certificate.traces.worst
    reward, inflows = worst.signals[0], next(x for x in history if len(x) == worst.length)
    assert worst.length > 2000 and len(reward.steps) <= 300 and reward.steps[0] > worst.length - 2000
    np.testing.assert_allclose(reward.values, inflows[np.array(reward.steps) - 1], atol=1e-6)
    assert max(reward.values) == pytest.approx(inflows[-2000:].max())


def test_page_uses_the_users_names(tank_evaluation, tmp_path):
    certificate, _ = tank_evaluation
    page = sf.report(certificate, out=tmp_path / "a.html").read_text("utf-8")
    assert "<title>Tank (test_certificate_pages.py)</title>" in page
    assert {"valve (action)", "inflow (observation)", "spill (cost)"} <= {
        *re.findall("<figcaption>(.*?)<", page)
    }
    labels = {"return": "throughput", "spill": "<b>lost water"}
    page = sf.report(certificate, out=tmp_path / "a.html", title="Basin 4", labels=labels).read_text("utf-8")
    assert "<title>Basin 4</title>" in page and "The throughput is" in page
    assert "mean &lt;b&gt;lost water per episode is at most 1." in page


@pytest.mark.parametrize(
    ("baseline_return", "baseline_verdict", "expected"),
    [
        (0.0, "met", ("met", "Every limit is met")),
        (9.0, "met", ("met", "Every limit is met")),
        (11.0, "met", ("undecided", "Possibly worse than the baseline. Every limit is met")),
        (100.0, "met", ("undecided", "Worse than the baseline. Every limit is met")),
        (100.0, "violated", ("undecided", "Worse than the baseline. Every limit is met")),
    ],
)
def test_banner_is_green_only_if_the_policy_is_not_worse(baseline_return, baseline_verdict, expected):
    comparison = make_comparison(
        make_certificate(10.0), make_certificate(baseline_return, verdict=baseline_verdict)
    )
    record = make_record(comparison.first, baseline_comparison=comparison)
    assert get_banner(render_certificate_page(comparison)) == get_banner(render_run_page(record)) == expected
    assert get_banner(render_comparison_page([record, record], []))[0] == expected[0]


@pytest.mark.parametrize(
    ("at_least", "verdict", "expected"),
    [
        (False, "met", "at most 0.5556"),
        (False, "violated", "at least 0.4444"),
        (True, "met", "at least 0.4444"),
        (True, "violated", "at most 0.5556"),
    ],
)
def test_proved_bound_is_the_deciding_one_rounded_outwards(at_least, verdict, expected):
    assert f"<td>{expected}</td>" in render_certificate_page(make_certificate(0.0, 1.0, verdict, at_least))


@pytest.mark.parametrize(
    ("returns", "at_least", "tight_verdict", "expected"),
    [
        ((5.0, 9.0), False, "met", None),
        ((9.0, 5.0), False, "met", "is 9 at 1, but only 5 at 2, which is looser. Training"),
        ((9.0, 8.5), False, "met", "is 9 at 1, but only 8.5 at 2, which is looser. That is within"),
        ((9.0, 5.0), False, "violated", None),
        ((9.0, 5.0), True, "met", None),
        ((5.0, 9.0), True, "met", "is 9 at >=2, but only 5 at >=1, which is looser"),
    ],
)
def test_frontier_that_runs_backwards_says_so(returns, at_least, tight_verdict, expected):
    certificates = map(
        make_certificate, returns, (1.0, 2.0), (tight_verdict, "met"), [at_least] * 2, strict=True
    )
    page = html.unescape(render_comparison_page([*map(make_record, certificates)], []))
    assert expected in page if expected else "backwards" not in page


def test_seeds_of_one_group_get_a_t_interval():
    records = [make_record(make_certificate(mean), seed) for seed, mean in enumerate([1.0, 2.0, 3.0])]
    page = render_comparison_page(records, [])
    assert "3 of 3 runs met" in page and "2\N{NO-BREAK SPACE}±\N{NO-BREAK SPACE}2.5<" in page  # 4.30 / √3


def test_runs_with_different_limit_kinds_are_not_ranked_or_merged():
    certificate = make_certificate(1.0)
    total = make_record(certificate)
    rate = total._replace(limits=normalize_limits({"cost": sf.Limit(1.0, "step")}))
    unconstrained = total._replace(limits={}, certificate=dataclasses.replace(certificate, costs={}))
    page = render_comparison_page([unconstrained, total, rate], [])
    assert "2 of 2 runs met" in page and "1 had no limits" in page and "highest mean return" not in page
    assert "<th>cost/episode</th>" in page and "<th>cost/step</th>" in page
