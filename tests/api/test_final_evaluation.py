"""The evaluation that ends a run."""

import csv
import dataclasses
import json
from typing import ClassVar

import numpy as np
import pytest

import surefoot as sf
from cost_laws import (
    CostProcess,
)
from small_runs import SMALL_ALGORITHM, SMALL_SHAPE
from surefoot.algorithms.on_policy.agent import OnPolicyAgent
from surefoot.data.rollout_runner import RolloutRunner
from toy_envs import Bandit, Counter

OPTIONS = SMALL_SHAPE | {"workers": 0}


def test_earlier_checkpoint_is_selected_when_final_policy_fails():
    class LateCostIncrease(Bandit):
        """Near the end of training the risky action comes to cost twice as much."""

        is_late = False

        def step(self, action):
            *result, info = super().step(action)
            return *result, {"cost": info["cost"] * (1 + LateCostIncrease.is_late)}

    def increase_cost(metrics):
        LateCostIncrease.is_late = metrics["steps"] >= 16_000

    safe_policy = sf.train(Bandit, {"cost": 0.02}, steps=8000, **OPTIONS).policy
    run = sf.train(
        LateCostIncrease,
        {"cost": 0.9},
        steps=16_000,
        callback=increase_cost,
        start_policy=safe_policy,
        **OPTIONS | {"algorithm": dataclasses.replace(SMALL_ALGORITHM, max_kl=0.003)},
    )
    certificate = run.certificate
    assert certificate.verdict == "met" and certificate.checkpoints_evaluated > 1
    assert certificate.update < len(run.metrics) and certificate.policy_sha256 == run.policy.sha256
    assert run.policy.act(np.zeros((5000, 1))).mean() < 0.45


@pytest.mark.parametrize("workers", [0, 1])
def test_environment_seeded_once_gives_distinct_episodes(workers, tmp_path):
    class SeededOnce(Bandit):
        own_rng = None

        def reset(self, *, seed=None, options=None):
            self.own_rng = self.own_rng or np.random.default_rng(seed)
            return super().reset(seed=seed)

        def step(self, action):
            return *super().step(action)[:-1], {"cost": self.own_rng.random()}

    sf.train(SeededOnce, {"cost": 1}, steps=2000, workers=workers, out=tmp_path, **SMALL_SHAPE)
    with open(tmp_path / "episodes.csv", encoding="utf-8-sig") as file:
        costs = [row["costs.cost"] for row in csv.DictReader(file)]
    assert len(set(costs)) == len(costs) >= 2000


class BanditWithExit(Bandit):
    """The third action ends the episode."""

    def __init__(self):
        super().__init__((0.5, 1.0, 0.0), {"cost": (0.0, 1.0, 0.0)}, length=20)

    def step(self, action):
        obs, reward, ended, *rest = super().step(action)
        return obs, reward, ended or action == 2, *rest


def inject_collapse(monkeypatch, progress):
    """Once, the policy becomes one that always quits, and so has nothing else to learn from."""
    update, collapses = OnPolicyAgent.update, []

    def update_with_collapse(self, state, inputs, current_progress):
        state, report = update(self, state, inputs, current_progress)
        if current_progress >= progress and not collapses:
            collapses.append(current_progress)
            weights = np.zeros_like(state.policy.weights)
            weights[-1] = 30
            state = state._replace(policy=state.policy._replace(weights=weights))
        return state, report

    monkeypatch.setattr(OnPolicyAgent, "update", update_with_collapse)


def test_evaluation_budget_uses_episode_length_of_checkpoint(monkeypatch):
    inject_collapse(monkeypatch, 0.8)
    run = sf.train(BanditWithExit, {"cost": 5}, steps=20_000, evaluation_steps=20_000, **OPTIONS)
    assert run.metrics[-1]["return"] < 1 and run.certificate.return_.mean > 11
    assert run.certificate.steps == pytest.approx(20_000, rel=0.15)


def test_training_target_allows_for_failed_episodes(monkeypatch):
    collect, rng = RolloutRunner.collect, np.random.default_rng(0)

    def collect_with_failures(self, *arguments):
        rollout = collect(self, *arguments)
        failed = rng.random(len(rollout.episodes.failed)) < 0.2
        return rollout._replace(episodes=rollout.episodes._replace(failed=failed))

    monkeypatch.setattr(RolloutRunner, "collect", collect_with_failures)
    run = sf.train(Bandit, {"cost": sf.Limit(0.5, bounds=(0, 1))}, steps=20_000, **OPTIONS)
    # 0.2 * 1 + 0.8 * mean <= 0.5
    assert run.certificate.verdict == "met" and 0.25 < run.certificate.costs["cost"].mean < 0.375
    failed_count = sum(row.get("failed_episodes", 0) for row in run.metrics)
    assert failed_count == pytest.approx(0.2 * run.metrics[-1]["steps"], rel=0.1)


def test_evaluation_of_continuing_task_reaches_training_horizon():
    def make_env():
        return CostProcess(lambda env, t: 0.1 if t <= 240 else 1.0)

    run = sf.train(make_env, {"cost": sf.Limit(0.5, "step")}, steps=3200, **OPTIONS)
    for certificate in (run.certificate, sf.certify(run, steps=1000, workers=0)):
        assert certificate.verdict != "met" and certificate.costs["cost"].mean > 0.7
        assert certificate.step_range[1] >= run.metrics[-1]["steps"] / 4


def test_run_extends_evaluation_and_states_claim_in_outputs(tmp_path):
    """At a mean of 1 and a cap of 2.01, 400 episodes leave a bound of about 1.01, and 2,000 of 1.002."""
    run = sf.train(Counter, {"cost": 1.004}, steps=2000, env_kwargs={"length": 1}, out=tmp_path, **OPTIONS)
    certificate = run.certificate
    assert certificate.verdict == "met" and 800 < certificate.steps <= run.metrics[-1]["steps"]
    stored = json.loads((tmp_path / "certificate.json").read_text())
    assert stored["costs"]["cost"]["cap"] == 2.01 and "cost capped at 2.01" in stored["headline"]
    assert stored["headline"] in (tmp_path / "report.html").read_text()


def test_met_does_not_contradict_training():
    class CheaperInEvaluation(Counter):
        state: ClassVar = {"cost": 1.0}

        def step(self, action):
            return *super().step(action)[:-1], dict(self.state)

    def lower_cost_after_training(metrics):
        if metrics["steps"] >= 2000:
            CheaperInEvaluation.state["cost"] = 0.1

    run = sf.train(
        CheaperInEvaluation, {"cost": 2}, steps=2000, callback=lower_cost_after_training, **OPTIONS
    )
    assert run.certificate.costs["cost"].upper < 2
    assert run.certificate.verdict == "undecided" and "Training measured cost at 3" in run.certificate.reason
