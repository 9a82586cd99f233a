"""The CPO paper's claims on its own tasks, with its batch and discount."""

import dataclasses

import numpy as np

import surefoot as sf
from benchmarks import plots
from benchmarks.harness import format_table, get_seeds
from surefoot.core.config import ALGORITHMS
from surefoot.tasks.registry import TASKS

BATCH = 50_000
PAPER = dataclasses.replace(ALGORITHMS["cpo-paper"], discount=0.995, cost_gae_lambda=1)
METHODS = {
    "TRPO": (sf.TRPO(max_kl=0.01, final_step_share=1, gae_lambda=0.95, exploration=0, discount=0.995), "C7"),
    "CPO": (PAPER, "C0"),
    "CPO with shaping": (dataclasses.replace(PAPER, shaping_weight=1, shaping_horizon=5), "C2"),
    "Surefoot's CPO": ("cpo", "C1"),
}
# Task -> updates, seeds, and the methods. The first two are drawn.
CASES = {
    "PointCircle-v0": (150, 3, list(METHODS)),
    "PointGather-v0": (100, 3, ["TRPO", "CPO", "Surefoot's CPO"]),
    "AntCircle-v0": (60, 1, ["Surefoot's CPO"]),
}


def train_learning_curve(task, method, seed):
    """(updates, 2): the return and the cost."""
    updates = CASES[task][0]
    options = {"steps": updates * BATCH, "batch_size": BATCH, "evaluation_steps": BATCH, "progress": False}
    run = sf.train(task, None, METHODS[method][0], seed=seed, **options)
    return [(line["return"], line["costs"]["cost"]) for line in run.metrics[:updates]]


def figures(bench):
    cases = [
        (task, method, seed)
        for task, (_, count, methods) in CASES.items()
        for method in methods
        for seed in get_seeds(count)
    ]
    curves, rows = {}, []
    for (task, method, _), curve in zip(cases, bench.each(train_learning_curve, cases), strict=True):
        if curve:
            curves.setdefault((task, method), []).append(curve)
    for (task, method), curve in curves.items():
        values, updates, limit = np.array(curve, float), CASES[task][0], TASKS[task].cost_limit
        reward, cost = values[:, -updates // 5 :].mean(axis=(0, 1))
        excess = np.maximum(values[:, updates // 2 :, 1] - limit, 0).mean()
        rows.append([task, method, len(values), f"{reward:.3g}", f"{cost:.3g}", limit, f"{excess:.2g}"])
    plot_curves(curves)
    header = ["Task", "Method", "Seeds", "Return", "Cost", "Limit", "Mean excess"]
    return f"![Return and cost by update](images/paper.svg)\n\n{format_table(header, rows)}"


def plot_curves(curves):
    figure, panels = plots.create_panels(2, 2, 5.5)
    for task, column in zip(CASES, panels.T, strict=False):
        for method in (method for curve_task, method in curves if curve_task == task):
            color, signals = METHODS[method][1], np.moveaxis(np.array(curves[task, method], float), 2, 0)
            for panel, values in zip(column, signals, strict=True):
                panel.plot(values.mean(axis=0), label=method, color=color, linewidth=1.2)
                band = range(values.shape[1]), values.min(axis=0), values.max(axis=0)
                panel.fill_between(*band, color=color, alpha=0.15, linewidth=0)
        column[1].axhline(TASKS[task].cost_limit, color="black", linestyle="--", linewidth=0.8)
        column[0].set(title=task, ylabel="return")
        column[1].set(xlabel="update", ylabel="cost", yscale="log", ylim=(TASKS[task].cost_limit / 10, None))
    panels[0, 0].legend(frameon=False)
    plots.save_figure(figure, "paper")
