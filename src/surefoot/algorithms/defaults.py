"""The settings whose default (`None`) depends on the task. They are resolved here, once for each run."""

import dataclasses
from typing import Any

import numpy as np

from surefoot.algorithms.base import AgentSpec
from surefoot.core.config import AlgorithmConfig

LONG_EPISODE_STEPS = 500
# (knots, values) of piecewise-linear functions.
# The KL divergence is a sum over action coordinates, so in a fixed trust region each of many moves little.
MAX_KL_BY_ACTION_SIZE = (8, 12), (0.025, 0.1)
# With more inputs, the sampled gradient is pure noise in more directions.
DAMPING_BY_OBSERVATION_SIZE = (8, 24), (0.005, 0.2)
# A small network has cheap Fisher-vector products, and gains the most from an accurate solve. A recurrent one
# counts as small, as the GRU's directions of high curvature take up the first iterations.
MAX_SMALL_NETWORK_WEIGHTS = 4000
SMALL_NETWORK_CG_ITERATIONS, LARGE_NETWORK_CG_ITERATIONS = 20, 10
# Values of long episodes are slow to fit. Extra passes pay off where simulation dominates the run time.
CRITIC_PASSES, SLOW_SIMULATOR_CRITIC_PASSES = 1, 3
REPLAY_RATIO = 0.25
REPLAY_DEFAULTS = {"damping": 0.01, "cg_iterations": 10, "replay_ratio": REPLAY_RATIO}
# A step moves a mean by a multiple of the standard deviation, which is small for most of a run with replay.
REPLAY_CONTINUOUS_MAX_KL, REPLAY_DISCRETE_MAX_KL = 0.08, 0.03


def resolve_defaults[Config: AlgorithmConfig](config: Config, spec: AgentSpec) -> Config:
    """Return `config` with each task-dependent `None` replaced by its value for `spec`.

    `discount=None` stays, as it selects a schedule (see `on_policy.advantage_config`).
    """
    actor = spec.actor
    action_size = actor.actions.size if actor.actions.is_continuous else 1
    weight_count = actor.initial_parameters.weights.size
    is_small_network = weight_count <= MAX_SMALL_NETWORK_WEIGHTS or actor.spec.recurrent_size > 0
    is_slow_simulator = not spec.is_compiled and (spec.max_episode_steps or 0) > LONG_EPISODE_STEPS
    defaults: dict[str, Any] = {
        "max_kl": float(np.interp(action_size, *MAX_KL_BY_ACTION_SIZE)),
        "damping": float(np.interp(actor.observations.effective_size, *DAMPING_BY_OBSERVATION_SIZE)),
        "cg_iterations": SMALL_NETWORK_CG_ITERATIONS if is_small_network else LARGE_NETWORK_CG_ITERATIONS,
        "critic_passes": SLOW_SIMULATOR_CRITIC_PASSES if is_slow_simulator else CRITIC_PASSES,
    }
    if config.uses_replay:
        max_kl = REPLAY_CONTINUOUS_MAX_KL if actor.actions.is_continuous else REPLAY_DISCRETE_MAX_KL
        defaults = REPLAY_DEFAULTS | {"max_kl": max_kl}
    unset = {name for name, value in vars(config).items() if value is None}
    return dataclasses.replace(config, **{name: value for name, value in defaults.items() if name in unset})


def get_resolved_settings(config: AlgorithmConfig, resolved: AlgorithmConfig) -> dict[str, int | float]:
    """Return the settings that are `None` in `config` and have a value in `resolved`."""
    return {
        name: value
        for name, value in vars(resolved).items()
        if value is not None and getattr(config, name) is None
    }
