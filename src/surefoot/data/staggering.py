"""Staggered episodes, for rollouts that are shorter than an episode.

Environments that start together stay in one phase of their episodes, so each batch would cover only that
phase. With episodes of L steps and rollouts of T, the environments form G = ⌈L/T⌉ groups, and group g
abandons its first episode after g rollouts. From then on each batch covers every phase, and about N·T/L
episodes end in it. An abandoned episode is learned from, but is in no statistic.
"""

import math

import jax
import numpy as np
from jaxtyping import Int

from surefoot.core.trajectory import Array
from surefoot.data.compiled_rollout import JaxCarry
from surefoot.data.episode_tracker import ActiveEpisodes
from surefoot.jax_utils.arrays import get_array_module

MIN_GROUP_SIZE = 8

#: What a compiled environment carries between rollouts. The last entry is the next group to restart, or 0.
type RunnerState = tuple[JaxCarry, ActiveEpisodes, Int[Array, ""] | int]


def count_groups(env_count: int, rollout_length: int, episode_length: int | None) -> int:
    """Return G, or 1 if the episodes are not to be staggered."""
    count = math.ceil((episode_length or 1) / rollout_length)
    return count if count <= env_count / MIN_GROUP_SIZE else 1


def restart_next_group(state: RunnerState, group_count: int) -> RunnerState:
    """Mark the episodes of the next group as ended, and discard their totals."""
    (env_states, has_ended, memory), active_episodes, group = state
    xp, env_count = get_array_module(state), len(has_ended)
    # Environments 2i and 2i + 1, which may have common random numbers, are in one group.
    is_restarted = (np.arange(env_count) // 2 * 2 * group_count // env_count == group) & (group > 0)
    return (
        (env_states, xp.asarray(has_ended) | is_restarted, memory),
        jax.tree.map(lambda array: xp.where(is_restarted, 0, array.T).T, active_episodes),
        (group > 0) * (group + 1) % group_count,
    )
