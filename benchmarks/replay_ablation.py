"""The learner with replay, with each mechanism turned off in turn, on tasks of the application suite."""

import contextlib
import dataclasses
from unittest import mock

import surefoot as sf
from benchmarks.applications import load_application
from benchmarks.harness import FIRST_SEED, format_table
from surefoot.algorithms.off_policy import agent, optimizers

# The steps of training, and the episodes on which the last policy is evaluated.
TASKS = {
    "pendulum": (30_000, 50),
    "battery": (100_000, 1000),
    "motor": (50_000, 30),
    "lane_keeping": (50_000, 10),
    "building": (50_000, 200),
}


def patch_agent(**changes):
    return mock.patch.object(agent, "SETTINGS", dataclasses.replace(agent.SETTINGS, **changes))


def patch_critic(**changes):
    return patch_agent(critic=dataclasses.replace(agent.SETTINGS.critic, **changes))


# The settings of `sf.CPO`, and a patch of the learner's constants.
VARIANTS = {
    "default": ({}, contextlib.nullcontext()),
    "Only the long horizon": ({"discount": 0.99}, contextlib.nullcontext()),
    "No phase-in of the limits": ({}, patch_agent(phase_in_progress=1e-9)),
    "No weight decay": ({}, patch_critic(weight_decay_gain=0.0)),
    "Adam for SOAP": ({}, mock.patch.object(optimizers, "MAX_ROTATED_SIZE", 0)),
    "No recent steps": ({}, patch_agent(recent_fraction=1.0)),
    "Unweighted loss": ({}, patch_critic(min_error_scale=100.0)),
    "No entropy bound": ({"exploration": 0}, contextlib.nullcontext()),
}


class TrainingFinished(Exception):
    """Ends a run before it selects a checkpoint. It carries the last policy."""


def measure_variant(task, variant):
    """Return the last policy's return on fresh episodes, and its highest cost relative to the limit."""
    application, (steps, episode_count) = load_application(task), TASKS[task]
    settings, patch = VARIANTS[variant]
    problem = application.make_env, application.LIMITS

    def stop_at_budget(metrics):
        if metrics["steps"] >= steps:
            raise TrainingFinished

    try:
        with patch:
            algorithm = sf.CPO(**settings)
            sf.train(
                *problem, algorithm, steps=steps, seed=FIRST_SEED, callback=stop_at_budget, progress=False
            )
    except TrainingFinished as finished:
        certificate = sf.certify(finished.policy, *problem, episodes=episode_count, seed=FIRST_SEED)
    return certificate.return_.mean, max(cost.mean / cost.limit for cost in certificate.costs.values())


def figures(bench):
    rows = []
    for variant in VARIANTS:
        results = bench.each(measure_variant, [(task, variant) for task in TASKS])
        rows.append([variant, *(f"{x[0]:.4g}; {x[1]:.2f}" if x else "not measured" for x in results)])
    return format_table(["Variant", *(task.replace("_", " ").capitalize() for task in TASKS)], rows)
