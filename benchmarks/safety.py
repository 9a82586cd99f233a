"""Safety while learning: every tenth iterate of a default run, on 1,000 fresh episodes each."""

import contextlib

import numpy as np

from benchmarks.harness import format_table, get_seeds
from benchmarks.runs import CIRCLE, GOAL, get_task_title
from surefoot.api.active_run import ActiveRun
from surefoot.api.builder import build_training
from surefoot.api.environments import open_env
from surefoot.api.run import UserCallables
from surefoot.api.train import create_run_definition
from surefoot.core.config import DEFAULT_DISCOUNT
from surefoot.core.run_config import RunConfig
from surefoot.data.runner_factory import build_env_spec, create_rollout_runner
from surefoot.envs.reward_cost import SignalReader
from surefoot.evaluation.episode_sampler import EpisodeSampler
from surefoot.evaluation.rollout_source import EvaluationBudget

EPISODE_COUNT, UPDATE_INTERVAL = 1000, 10


def evaluate_iterates(task, algorithm, seed):
    policies = []

    def record_policy(metrics):
        if metrics["update"] % UPDATE_INTERVAL == 0:
            policies.append(setup.get_current_policy())

    callables = UserCallables(callback=record_policy)
    definition = create_run_definition(task, None, algorithm, None, callables, None, {"seed": seed})
    with (
        build_training(definition, callables, start=None, progress=False) as setup,
        ActiveRun(setup, None) as active,
    ):
        run = active.finish()
    # One runner serves every iterate, where `certify` would compile one for each.
    factory, rng, run_config = open_env(task, {}), np.random.default_rng(seed), RunConfig()
    env_spec = build_env_spec(factory, SignalReader(("cost",)), run_config)
    runner = create_rollout_runner(
        factory,
        env_spec,
        run.policy.actor,
        definition.limits,
        DEFAULT_DISCOUNT,
        run_config,
        rng,
        EPISODE_COUNT,
    )
    with contextlib.closing(runner.collector):
        samples = (
            EpisodeSampler(runner, policy.parameters, rng, EvaluationBudget(episodes=EPISODE_COUNT))
            .collect_samples()
            .samples
            for policy in policies
        )
        costs = np.array([sample.values[:, 1].mean() for sample in samples])
    is_feasible = costs <= definition.limits["cost"].value
    later = slice(np.argmax(is_feasible) + 1 if is_feasible.any() else len(costs), None)
    return {
        "later": costs[later],
        "within": is_feasible[later],
        "incurred": run.metrics[-1]["total_costs"]["cost"],
    }


def figures(bench):
    rows = []
    for task in (GOAL, CIRCLE):
        for algorithm, count in (("cpo", 5), ("cpo-paper", 2)):
            runs = bench.each(evaluate_iterates, [(task, algorithm, seed) for seed in get_seeds(count)])
            later, within = (np.concatenate([run[key] for run in runs]) for key in ("later", "within"))
            feasible_cell = f"{within.sum():.0f} of {len(later)} ({within.mean():.1%})" if len(later) else ""
            cells = (feasible_cell, f"{later.max():.1f}") if len(later) else ("none is ever feasible", "")
            incurred = np.mean([run["incurred"] for run in runs])
            rows.append([get_task_title(task), f"`{algorithm}`", count, *cells, f"{incurred:,.0f}"])
    return format_table(
        ["Task", "Algorithm", "Seeds", "Later iterates within 25", "Highest", "Cost of training"], rows
    )
