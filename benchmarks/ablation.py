"""The on-policy learner with each mechanism turned off in turn, on compiled tasks."""

import contextlib
import dataclasses

import numpy as np

import surefoot as sf
from benchmarks.ablation_tasks import Battery, CurrentLoop, Inventory, Lander
from benchmarks.applications import battery
from benchmarks.harness import format_table, get_seeds
from benchmarks.runs import CIRCLE, GOAL
from surefoot.algorithms.base import AgentSpec
from surefoot.algorithms.constraint_control.cost_estimator import CostEstimator
from surefoot.algorithms.on_policy.cpo import create_controller
from surefoot.algorithms.registry import create_agent
from surefoot.api.builder import build_training
from surefoot.api.run import UserCallables
from surefoot.api.train import create_run_definition
from surefoot.constraints.limit import get_limit_values
from surefoot.core.trajectory import EpisodeStatistics
from surefoot.statistics.estimators import estimate_means
from surefoot.training.trainer import Trainer
from tests.support.rare_envs import RareCost

EVALUATION_BATCH_COUNT, SEED_COUNT, SMOOTHING_UPDATES = 10, 1, 3
# The environment, its limits and the steps of training.
TASKS = {
    "PointGoal1": (GOAL, None, 1_000_000),
    "PointCircle1": (CIRCLE, None, 10_000_000),
    "Battery": (Battery(), battery.LIMITS, 5_000_000),
    "Lander": (Lander(), {"crash": sf.Limit(0.05, "probability")}, 400_000),
    "Current loop": (CurrentLoop(), {"trip": sf.Limit(0.02, "probability")}, 300_000),
    "Inventory": (Inventory(), {"stockout": sf.Limit(0.05, "step")}, 200_000),
    "Rare cost": (RareCost(), {"cost": 2}, 400_000),
}
VARIANTS = {
    "default": {},
    "`margin_gain=0`": {"margin_gain": 0},
    "`caution=0`": {"caution": 0},
    "`recovery_share=1`": {"recovery_share": 1},
    "`adaptive_step_size=False`": {"adaptive_step_size": False},
    "`final_step_share=1`": {"final_step_share": 1},
    "`exploration=0`": {"exploration": 0},
}


def measure_run(trainer, runner, steps, seed):
    """Return the last policy's return and cost on fresh episodes, and the peak cost in training.

    Costs are relative to their limits. Nothing is certified and no checkpoint is selected.
    """
    rng, limits = np.random.default_rng(seed), get_limit_values(runner.limits)
    runner.restart(rng, common_random_numbers=True)
    state, costs = trainer.init(None), []
    while state.counters.steps < steps:
        state, _, _ = trainer.run_iteration(state, rng)
        costs.append(np.nan_to_num(state.latest_estimates[1:] / limits).max())
    costs = np.convolve(costs[len(costs) // 10 :], np.ones(SMOOTHING_UPDATES) / SMOOTHING_UPDATES, "valid")
    runner.restart(rng)
    episodes = [runner.collect(state.policy, rng).episodes for _ in range(EVALUATION_BATCH_COUNT)]
    means = estimate_means(EpisodeStatistics.concatenate(episodes), runner.per_step).mean
    return means[0], (means[1:] / limits).max(), costs[np.argmax(costs <= 1) :].max()


def measure_variants(env, limits, steps, variants, seeds):
    """Return each variant's runs. They share the compiled functions, and the network's initial weights.

    A variant is a dictionary of CPO's settings. Its optional key "estimator" is a `CostEstimator` subclass.
    """
    callables, results = UserCallables(), {}
    config, settings = sf.CPO(replay=False), {"steps": steps, "seed": seeds[0]}
    definition = create_run_definition(env, limits, config, None, callables, None, settings)
    with build_training(definition, callables, start=None, progress=False) as setup:
        runner, actor = setup.runner, setup.actor
        spec = AgentSpec(actor, runner.limits, setup.batch_size, runner.max_episode_steps)
        with contextlib.closing(create_agent(config, spec, np.random.default_rng(seeds[0]))) as agent:
            trainer = Trainer(setup.trainer.learner._replace(agent=agent), setup.trainer.budget)
            default_config = agent.config
            for name, variant in variants.items():
                changes = dict(variant)
                estimator_type = changes.pop("estimator", CostEstimator)
                # No compiled function reads these settings.
                agent.config = dataclasses.replace(default_config, **changes)
                controller = create_controller(agent.config)
                estimator = estimator_type(**dataclasses.asdict(controller.estimator))
                agent.rule.controller = dataclasses.replace(controller, estimator=estimator)
                results[name] = [measure_run(trainer, runner, steps, seed) for seed in seeds]
    return results


def measure_task(task):
    return measure_variants(*TASKS[task], VARIANTS, get_seeds(SEED_COUNT))


def format_cell(runs):
    returns, costs, peaks = np.transpose(runs)
    return f"{returns.mean():.3g}; {costs.max():.2f}; {peaks.max():.2f}"


def figures(bench):
    results = dict(zip(TASKS, bench.each(measure_task, [(task,) for task in TASKS]), strict=True))
    results = {task: result for task, result in results.items() if result}
    rows = [[variant, *(format_cell(result[variant]) for result in results.values())] for variant in VARIANTS]
    return format_table(["Variant", *results], rows)
