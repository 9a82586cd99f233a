"""The constraint controller's rules that matter most where a limit is far below the unconstrained cost."""

import numpy as np

import surefoot as sf
from benchmarks.ablation import measure_variants
from benchmarks.ablation_tasks import Inventory, Lander
from benchmarks.harness import format_table
from benchmarks.runs import CIRCLE, GOAL
from surefoot.algorithms.constraint_control.cost_estimator import CostEstimator
from tests.support.rare_envs import RareCost

TUNING_SEEDS = (11, 12, 13)
# The environment, its limits and the steps of training.
TASKS = {
    "PointGoal1 at 6": (GOAL, {"cost": 6}, 4_000_000),
    "PointCircle1 at 8": (CIRCLE, {"cost": 8}, 4_000_000),
    "PointCircle": ("PointCircle-v0", None, 2_000_000),
    "PointGather": ("PointGather-v0", None, 1_000_000),
    "Lander at 2%": (Lander(), {"crash": sf.Limit(0.02, "probability")}, 400_000),
    "Inventory at 1%": (Inventory(), {"stockout": sf.Limit(0.01, "step")}, 400_000),
    "Rare cost at 1": (RareCost(), {"cost": 1}, 400_000),
}


class UnscheduledEstimator(CostEstimator):
    """The filter's gain and the bound on the bias ratio stay at their values for a full step."""

    def update_estimate(self, state, measurement, max_cost_change, xp, scheduled_step_size):
        return super().update_estimate(state, measurement, max_cost_change, xp, 1.0)


class NoOverflowEstimator(CostEstimator):
    def integrate_overflow(self, state, *arguments):
        return state


VARIANTS = {
    "default": {},
    "The filter ignores the step size": {"estimator": UnscheduledEstimator},
    "No overflow term": {"estimator": NoOverflowEstimator},
    "`adaptive_step_size=False`": {"adaptive_step_size": False},
}


def measure_task(task):
    return measure_variants(*TASKS[task], VARIANTS, TUNING_SEEDS)


def format_cell(runs):
    returns, costs, peaks = np.mean(runs, axis=0)
    return f"{returns:.3g}; {costs:.2f}; {peaks:.2f}"


def figures(bench):
    results = dict(zip(TASKS, bench.each(measure_task, [(task,) for task in TASKS]), strict=True))
    rows = [[task, *map(format_cell, result.values())] for task, result in results.items() if result]
    return format_table(["Task", *VARIANTS], rows)
