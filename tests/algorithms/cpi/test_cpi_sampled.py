"""CPI from samples, against the exact values of the simulators."""

import gymnasium as gym
import numpy as np
import pytest
from sklearn.tree import DecisionTreeRegressor

import surefoot as sf
from cpi_envs import Choice, Corridor, Guess, Valve, record_policies, run_small_cpi
from finite_models import DenseReference, build_garnet
from surefoot.algorithms.cpi import estimators
from surefoot.algorithms.cpi.loop import BudgetExhausted
from surefoot.api.cpi_learner import LearnerChooser


def test_fast_rule_guarantees_and_sample_count():
    model = sf.FiniteCMDP(*build_garnet(10, 7, 3, 3), discount=0.7)
    (result, policies), exact = record_policies(model, epsilon=0.01, sampled=True), DenseReference(model)
    assert np.diff([*map(exact.eta, policies)]).min() >= 0.01**2 / 72 and exact.opt(result.policy) < 0.02
    assert result.guarantees.near_greedy and result.ending == "converged"
    assert result.samples < estimators.get_hoeffding_sample_count(3, 1, 0.01, 0.05 / 720_001) / 500


def test_theorem_rule_uses_the_hoeffding_sample_count():
    model = sf.FiniteCMDP(np.ones((1, 2, 1)), [[0, 1]], discount=0.0)
    result = sf.cpi(model, 0.45, rule="theorem", sampled=True)
    samples_per_iteration = np.ceil(72 * 4 / 0.45**2 * np.log(2 * 356 / 0.05))
    assert result.updates >= 4 and result.samples >= samples_per_iteration * (result.updates + 1)
    assert result.policy[0, 0] < 0.9 / 2 and result.guarantees.near_greedy
    assert all(x["alpha"] == pytest.approx((x["advantage"] - 0.45 / 3) / 4) for x in result.history[:-1])


@pytest.mark.parametrize(
    ("limit", "start_action"),
    [
        (sf.Limit(0.1, "probability", cost="crash"), 0),
        (sf.Limit(0.1, "probability", cost="crash"), 1),
        (sf.Limit(0.04, "step", cost="crash"), 0),
        (sf.Limit(0.08, "discounted", cost="crash"), 1),
        (sf.Limit(2.0, cost="slow", at_least=True), 1),
    ],
    ids=str,
)
def test_each_kind_of_limit_on_the_episode_return(limit, start_action):
    result, policies = record_policies(
        Corridor, start_policy=[start_action] * 5, limits={"limit": limit}, max_steps=30_000, workers=0
    )
    sums = [Corridor.evaluate(x, discount=0.99 if limit.kind == "discounted" else 1) for x in policies]
    costs = np.array([x[limit.cost] / (x["steps"] if limit.kind == "step" else 1) for x in sums])
    violations = np.maximum(limit.constraint.compute_violation(costs), 0)
    returns = np.array([Corridor.evaluate(policy)["return"] for policy in policies])
    assert np.where(violations[:-1] > 0, np.diff(violations) < 0, np.diff(returns) > 0).all()
    assert result.guarantees.feasible and violations[-1] == 0 and returns[-1] > 4.9
    assert result.guarantees.improves == (not start_action) and result.steps <= 30_000
    difference, bounds = returns[-1] - returns[0], result.comparison.return_
    assert bounds.lower < difference < bounds.upper and result.value == pytest.approx(returns[-1], abs=0.3)


@pytest.mark.parametrize(("discount", "action"), [(None, 1), (0.5, 0)])
def test_criterion_decides_the_policy(discount, action):
    class Delay(Choice):
        """Action 0 pays 1 at the first step. Action 1 pays 2 at the last step instead."""

        def step(self, action):
            self.has_waited = action if self.step_count == 0 else self.has_waited
            self.step_count += 1
            reward = {1: 1.0 - self.has_waited, 5: 2.0 * self.has_waited}.get(self.step_count, 0.0)
            return (2 + self.has_waited), reward, self.step_count == 5, False, {}

    result = sf.cpi(Delay, discount=discount, max_steps=5000, workers=0)
    assert result.table[0, action] > 0.99 and result.value == pytest.approx(1 + action)


def test_task_that_never_ends_is_discounted_and_its_claim_names_the_steps():
    class Endless(Choice):
        def step(self, action):
            return 0, float(action), False, False, {"heat": float(action)}

    limits = {"heat": sf.Limit(0.7, "step", bounds=(0, 1))}
    options = {"start_policy": [0] * 5, "discount": 0.5, "max_steps": 20_000, "workers": 0}
    result = sf.cpi(Endless, limits=limits, **options)
    assert 0.4 < result.table[0, 1] <= 0.7 and result.guarantees.feasible
    assert "the first 10 steps" in result.comparison.first.headline
    with pytest.raises(sf.BadInput, match="had not ended"):
        sf.cpi(Endless, limits={"heat": 1}, max_steps=100)


def test_no_candidate_is_tested_during_the_warmup_of_replay(monkeypatch):
    statuses = []

    def record_status(chooser, policy, targets):
        statuses.append(chooser._metrics[-1]["status"])
        raise BudgetExhausted

    monkeypatch.setattr(LearnerChooser, "propose_candidates", record_status)
    sf.cpi(Valve, limits={"wear": 2.0}, max_steps=30_000, workers=0)
    assert statuses and "warmup" not in statuses


def test_learner_improves_a_continuous_controller(tmp_path):
    options = {"start_policy": lambda obs: 0.2 * obs, "limits": {"wear": 2.0}, "out": tmp_path, "workers": 0}
    result = sf.cpi(
        Valve, env_kwargs={"noise": 0.0}, max_steps=30_000, algorithm=sf.CPO(replay=False), **options
    )
    obs = np.linspace(-1, 1, 2001, dtype=np.float32)[:, None]
    actions = sf.load(tmp_path, start_policy=options["start_policy"]).act(obs)
    gain = 5 * (0.8**2 / 3 - ((actions - obs) ** 2).mean())
    assert result.guarantees.improves and 0 < result.comparison.return_.lower < gain and gain > 0.5
    assert result.guarantees.feasible and 5 * np.abs(actions).mean() <= 2.0 and result.steps <= 30_000
    assert result.comparison.first.policy_sha256 == result.policy.sha256

    update_count = len((tmp_path / "chooser/metrics.jsonl").read_text().splitlines())
    resumed = sf.resume(tmp_path, steps=36_000, env=Valve, start_policy=options["start_policy"])
    assert resumed.history[: result.updates] == result.history[:-1] and result.steps < resumed.steps <= 36_000
    assert (
        update_count < len((tmp_path / "chooser/metrics.jsonl").read_text().splitlines()) < 1.3 * update_count
    )


def test_continuous_mixture_draws_one_component_per_step():
    def chooser(policy):
        return lambda obs: obs

    result = sf.cpi(
        Valve,
        start_policy=lambda obs: 0 * obs,
        chooser=chooser,
        limits={"wear": 1.5},
        workers=0,
        max_steps=6000,
        max_updates=1,
    )
    actions = result.policy.act(np.full((4000, 1), 0.5))
    assert {*actions.ravel()} == {0.0, 0.5}
    assert (actions > 0).mean() == pytest.approx(result.history[0]["alpha"], abs=0.04)


def test_controller_outside_the_action_space_is_evaluated_unclipped():
    result = sf.cpi(
        Valve, start_policy=lambda obs: [3.0], limits={"wear": 20}, max_updates=0, max_steps=2000, workers=0
    )
    assert result.costs["wear"] == 15 and result.policy.act([0.0]) == 3


def test_deterministic_updates_have_no_action_noise():
    limits = {"crash": sf.Limit(0.11, "probability")}
    options = {"limits": limits, "deterministic": True, "max_steps": 10_000, "workers": 0}
    result = sf.cpi(Corridor, start_policy=[0] * 5, **options)
    assert result.updates and result.guarantees.feasible and {*result.table.ravel()} == {0, 1}


def test_workers_give_the_same_result():
    options = {"start_policy": [0] * 5, "max_steps": 4000}
    local, parallel = (sf.cpi(Corridor, workers=workers, **options) for workers in (0, 1))
    assert local.updates and local.history == parallel.history and local.comparison == parallel.comparison


def test_regressor_improves_a_controller_within_a_limit(tmp_path):
    def controller(obs):
        return [int(obs[1] > 0), 0]

    result = sf.cpi(
        Guess, start_policy=controller, chooser=DecisionTreeRegressor(max_depth=3), discount=0.5,
        limits={"risk": sf.Limit(1.0, "discounted")}, cost_range={"risk": (0, 1)}, max_steps=40_000,
        workers=0,
    )  # fmt: skip
    result.policy.save(tmp_path / "guess")
    obs = np.random.default_rng(0).uniform(-1, 1, (20_000, 2))
    policy = sf.load(tmp_path / "guess", 0, start_policy=controller)
    np.testing.assert_array_equal(policy.probabilities(obs), result.policy.probabilities(obs))
    actions = policy.act(obs)
    assert 1.75 * actions[:, 1].mean() <= 1.02 and (actions[:, 0] == (obs[:, 0] > 0)).mean() > 0.8
    assert result.guarantees.feasible and "capped at" in result.guarantees.notes[0]


def test_unchanged_start_policy_is_saved(tmp_path):
    sf.cpi(Guess, start_policy=lambda obs: [1, 0], max_updates=0, max_steps=2000).policy.save(
        tmp_path / "file"
    )
    assert sf.load(tmp_path / "file", start_policy=lambda obs: [1, 0]).act([0.0, 0.0]).tolist() == [1, 0]
    with pytest.raises(sf.BadInput, match="start_policy="):
        sf.load(tmp_path / "file")


def test_limits_from_samples_with_unavailable_actions():
    available = np.arange(4) != np.arange(12)[:, None] % 4
    model = sf.FiniteCMDP(*build_garnet(12, 5), discount=0.8, available=available)
    limits = {name: 1.01 * cost for name, cost in model.evaluate(available / 3).costs.items()}
    result, policies = record_policies(model, sampled=True, limits=limits, max_steps=2_000_000)
    evaluations = [model.evaluate(policy.probabilities(np.arange(12), available)) for policy in policies]
    assert all(x.costs[name] <= limit for x in evaluations for name, limit in limits.items())
    assert (np.diff([x.value for x in evaluations]) > 0).all()
    assert result.value > 0.95 * sf.solve(model, limits).value


@pytest.mark.parametrize("budget", [0, 10, 3000])
def test_max_samples_ends_the_run(budget, monkeypatch):
    reset_seeds, reset = [], Corridor.reset
    monkeypatch.setattr(
        Corridor, "reset", lambda self, seed=None: (reset_seeds.append(seed), reset(self, seed=seed))[1]
    )
    sf.cpi(Corridor, max_samples=0)
    check_count = len(reset_seeds)  # the conformance checks and the probe are outside the budget
    result = sf.cpi(Corridor, max_samples=budget, workers=0)
    assert result.ending == "budget" and result.samples <= budget
    assert len(reset_seeds) - 2 * check_count <= budget and result.policy.act(0) in (0, 1)
    assert (result.updates > 0) == (budget == 3000) == (result.required_steps is None)


def test_interrupt_has_the_result():
    def interrupt(policy):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as error_info:
        sf.cpi(Guess, chooser=interrupt)
    assert error_info.value.result.updates == 0


@pytest.mark.parametrize(
    ("env", "options", "cause"),
    [
        (
            "FrozenLake-v1",
            {"rule": "theorem", "epsilon": 0.01, "reward_range": (0, 1)},
            "needs 197,8\\d\\d,\\d+ samples",
        ),
        (
            "FrozenLake-v1",
            {"epsilon": 1e-12, "reward_range": (0, 1)},
            "more than 2,995,732,27\\d,\\d+ samples",
        ),
        (Valve, {"rule": "theorem"}, "discrete actions"),
        (Choice, {"reward_range": (0, 0.5)}, "outside its range"),
        (Choice, {"start_policy": lambda obs: 2}, "not in the action space"),
        (Choice, {"max_sample": 5}, "Did you mean 'max_samples'"),
        (Choice, {"discount": 1}, "Omit discount="),
        (Choice, {"resume": True}, "needs out="),
        (Choice, {"deterministic": True}, "needs a start_policy"),
        (Valve, {"chooser": "tabular"}, "discrete observations and actions"),
        (gym.vector.SyncVectorEnv([Choice] * 2), {}, "ready-made vector"),
        (
            sf.FiniteCMDP([[[1.0]]], [[0]], {"x": [[0]]}, 0.5),
            {"limits": {"x": sf.Limit(0.05, "step")}},
            "not imply",
        ),
    ],
)
def test_invalid_arguments(env, options, cause):
    with pytest.raises(sf.BadInput, match=cause):
        sf.cpi(env, workers=None if isinstance(env, sf.FiniteCMDP) else 0, **options)


@pytest.mark.parametrize(
    "options",
    [{}, {"chooser": lambda policy: policy}, {"rule": "theorem", "epsilon": 5.0}, {"reward_range": (0, 0)}],
)
def test_zero_rewards(options):
    result = run_small_cpi(
        env_kwargs={"reward_scale": 0.0}, **{"reward_range": None, "max_steps": 5000} | options
    )
    assert result.updates == 0 and not (result.guarantees.near_greedy or result.guarantees.improves)
    assert ("reward_range" in options) != ("No reward was seen" in result.reason)
