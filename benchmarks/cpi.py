"""CPI from samples: the failure rate of its guarantees, its sample counts, and real controllers."""

import sys

import gymnasium as gym
import numpy as np

import surefoot as sf
from benchmarks.applications import load_application
from benchmarks.harness import ROOT, format_table, get_seeds, time_call
from surefoot.algorithms.cpi.estimators import get_hoeffding_sample_count
from tests.support import finite_models

EPSILON = 0.01
APPLICATION_STEPS = {"lander": 1_500_000, "supply_chain": 500_000, "motor": 300_000}
CONFIRMATION_EPISODES, ERROR_CASE_STEPS = 1000, 10_000


def run_timed_cpi(env, **options):
    policies = []
    seconds, result = time_call(
        sf.cpi, env, callback=lambda record, policy: policies.append(policy), **options
    )
    return result, policies, seconds


def create_small_model(seed):
    return sf.FiniteCMDP(*finite_models.build_garnet(10, seed, 3, 3), discount=0.7)


def measure_guarantee_failures(runs=200):
    failure_count = 0
    for seed in get_seeds(runs):
        model = create_small_model(seed)
        (result, policies, _), exact = (
            run_timed_cpi(model, sampled=True, epsilon=EPSILON, seed=seed),
            finite_models.DenseReference(model),
        )
        improved = (np.diff([*map(exact.eta, policies)]) >= EPSILON**2 / 72).all()
        failure_count += not (
            improved and exact.opt(result.policy) < 2 * EPSILON and result.guarantees.near_greedy
        )
    return (
        f"{runs} random models of 10 states, γ = 0.7, ε = {EPSILON}",
        f"{failure_count} broke any of the three guarantees",
    )


def measure_limit_violations(runs=100):
    failure_count, fractions = 0, []
    for seed in get_seeds(runs):
        model = create_small_model(seed)
        bounds = {name: 1.02 * cost for name, cost in model.evaluate(np.full((10, 3), 1 / 3)).costs.items()}
        _, policies, _ = run_timed_cpi(model, sampled=True, limits=bounds, max_steps=3e6, seed=seed)
        evaluations = [model.evaluate(policy) for policy in policies]
        values = [evaluation.value for evaluation in evaluations]
        is_violated = any(x.costs[name] > bound for x in evaluations for name, bound in bounds.items())
        failure_count += is_violated or (np.diff(values) <= 0).any()
        fractions.append((values[-1] - values[0]) / (sf.solve(model, bounds).value - values[0]))
    return (
        f"{runs} such models with two limits, 3M steps each",
        f"{failure_count} broke a limit or got worse; {np.count_nonzero(fractions)} improved, "
        "and the mean gain was "
        f"{np.mean(fractions):.0%} of the possible one",
    )


def measure_sample_counts(family, label):
    model = sf.FiniteCMDP(*getattr(finite_models, family)(50), discount=0.9)
    iteration_count = sf.cpi(model, EPSILON, rule="theorem", reward_range=(0, 1)).updates + 1
    theorem = iteration_count * get_hoeffding_sample_count(model.actions, 1, EPSILON, 0.05 / 720_001)
    results = [run_timed_cpi(model, sampled=True, epsilon=EPSILON, seed=seed)[0] for seed in get_seeds(3)]
    return (
        f"{label} of 50 states, γ = 0.9, ε = {EPSILON}",
        f"{sum(x.guarantees.near_greedy for x in results)} of 3 runs were certified, in at most "
        f"{max(x.samples for x in results):,} restarts, the chooser's included; the theorem's rule needs "
        f"{theorem:.1e}",
    )


def estimate_cart_pole_value(policy):
    envs = gym.make_vec("CartPole-v1", 200, max_episode_steps=2000)
    (obs, _), is_active, value = envs.reset(seed=0), np.ones(200, bool), 0.0
    for step in range(1000):
        obs, _, terminated, _, _ = envs.step(policy.act(obs))
        value, is_active = value + 0.99**step * is_active.mean(), is_active & ~terminated
    return value


def measure_gymnasium_task(name):
    """Without the time limit, which the reference values lack too."""
    lake = sf.FiniteCMDP.from_gymnasium("FrozenLake-v1", discount=0.99)
    value, optimal_value = {
        "FrozenLake-v1": (lambda policy: lake.evaluate(policy).value, sf.solve(lake).value),
        "CartPole-v1": (estimate_cart_pole_value, 100),
    }[name]
    runs = [
        run_timed_cpi(
            name,
            discount=0.99,
            env_kwargs={"max_episode_steps": -1},
            reward_range=(0, 1),
            max_steps=2_000_000,
            seed=seed,
        )
        for seed in get_seeds(3)
    ]
    fractions = [np.array([*map(value, policies)]) / optimal_value for _, policies, _ in runs]
    return (
        f"{name} from a random policy, γ = 0.99, 2M steps, 3 seeds",
        f"from {np.mean([x[0] for x in fractions]):.1%} to at least {min(x[-1] for x in fractions):.1%} "
        "of the optimum; "
        f"{sum((np.diff(x) < 0).sum() for x in fractions)} updates made it worse; at most "
        f"{max(x[2] for x in runs):.0f} s",
    )


def load_error_cases():
    sys.path.insert(0, str(ROOT / "tests" / "support"))
    from cpi_error_cases import ERROR_CASES

    return ERROR_CASES


def measure_false_claims(name, runs=200):
    updates, false_gains, false_limit_claims = load_error_cases()[name].count_errors(
        get_seeds(runs), max_steps=ERROR_CASE_STEPS
    )
    return (
        f"{runs} runs of {ERROR_CASE_STEPS:,} episodes: {name}",
        f"{false_gains} false `improves`, {false_limit_claims} false claims on the limit; {updates} updated",
    )


def measure_application(name, seed, max_steps=None):
    """Improve the conventional controller, and evaluate the result beside it on other episodes."""
    task, max_steps = load_application(name), max_steps or APPLICATION_STEPS[name]
    result = sf.cpi(
        task.make_env, start_policy=task.baseline_policy, limits=task.LIMITS, max_steps=max_steps, seed=seed
    )
    comparison = sf.compare(
        result.policy,
        task.baseline_policy,
        task.make_env,
        task.LIMITS,
        episodes=CONFIRMATION_EPISODES,
        seed=seed,
    )
    costs = ", ".join(
        f"{name} from {comparison.second.costs[name].mean:.3g} to {cost.mean:.3g} (limit {cost.limit:g})"
        for name, cost in comparison.first.costs.items()
    )
    return (
        f"{name} from its controller, {max_steps:,} steps, seed {seed}",
        f"{result.headline}. On other episodes: return from {comparison.second.return_.mean:.4g} to "
        f"{comparison.first.return_.mean:.4g}, {costs}",
    )


def run_case(name, *arguments):
    return globals()[name](*arguments)


def figures(bench):
    cases = [
        ("measure_guarantee_failures",),
        ("measure_limit_violations",),
        ("measure_sample_counts", "build_garnet", "A random model"),
        ("measure_sample_counts", "build_chain", "A chain"),
        ("measure_gymnasium_task", "FrozenLake-v1"),
        ("measure_gymnasium_task", "CartPole-v1"),
        *(("measure_false_claims", name) for name in load_error_cases()),
        *(("measure_application", name, seed) for name in APPLICATION_STEPS for seed in get_seeds(3)),
    ]
    return format_table(["Case", "Result"], filter(None, bench.each(run_case, cases)))
