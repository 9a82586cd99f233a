"""The checkpoint file: a `TrainingSnapshot` as safetensors, with one array per leaf of its pytrees.

A leaf's key is its dotted path, made of the keys that `@stored_as` declares.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass

import jax
import msgspec
import numpy as np
from jaxtyping import PyTree

from surefoot.constraints.limit import Limit, Limits, get_quantity
from surefoot.core.checksum import compute_checksum
from surefoot.core.errors import BadInput
from surefoot.core.stored_keys import get_stored_key
from surefoot.core.tensor_file import decode_tensor_file, encode_tensor_file
from surefoot.inference.policy_file import PolicySpec
from surefoot.jax_utils.arrays import is_prng_key
from surefoot.jax_utils.runtime import resolve_futures
from surefoot.jax_utils.tree_keys import get_leaf_keys
from surefoot.storage.identity_file import Fingerprints
from surefoot.training.callbacks import TrainingSnapshot
from surefoot.training.trainer import CostStatistics, TrainingState

STATE_KEY, RUNNER_KEY = "state", "stream"
EPISODE_LENGTHS_KEY, ACTIVE_EPISODES_KEY = "known", "under_way"  # in `RolloutRunner.checkpoint_state`


class CheckpointMetadata(msgspec.Struct, frozen=True, kw_only=True):
    """What is needed to build the pytrees into which the arrays are restored."""

    policy_spec: PolicySpec = msgspec.field(name="blueprint")
    limits: dict[str, Limit] = msgspec.field(name="limits")
    num_envs: int = msgspec.field(name="num_envs")
    batch_size: int = msgspec.field(name="batch_size")
    elapsed_seconds: float = msgspec.field(name="seconds")
    candidate_count: int = msgspec.field(name="shortlisted")
    rng_state_json: str = msgspec.field(name="random_state")  # a string, as its integers have 128 bits
    # Of the task in which the state was learned. It is empty in format 1.
    fingerprints: Fingerprints = msgspec.field(name="fingerprints", default_factory=dict)


@dataclass(frozen=True)
class Checkpoint:
    metadata: CheckpointMetadata
    arrays: dict[str, np.ndarray]

    @staticmethod
    def from_snapshot(
        snapshot: TrainingSnapshot,
        *,
        policy_spec: PolicySpec,
        limits: Limits,
        num_envs: int,
        batch_size: int,
        fingerprints: Fingerprints,
    ) -> Checkpoint:
        metadata = CheckpointMetadata(
            policy_spec=policy_spec,
            limits=limits,
            num_envs=num_envs,
            batch_size=batch_size,
            elapsed_seconds=snapshot.elapsed_seconds,
            candidate_count=len(snapshot.state.candidates),
            rng_state_json=json.dumps(snapshot.rng_state),
            fingerprints=fingerprints,
        )
        return Checkpoint(
            metadata, _flatten_tree({STATE_KEY: snapshot.state, RUNNER_KEY: snapshot.runner_state})
        )

    def to_bytes(self) -> bytes:
        description = {"summary": self.metadata, "sha256": compute_checksum(self.arrays)}
        return encode_tensor_file("checkpoint", self.arrays, description)

    @staticmethod
    def from_bytes(data: bytes) -> Checkpoint:
        with decode_tensor_file("checkpoint", data) as (arrays, description):
            if description["sha256"] != compute_checksum(arrays):
                raise BadInput("The file is damaged: its arrays do not match their checksum.")
            return Checkpoint(msgspec.convert(description["summary"], CheckpointMetadata), arrays)

    @property
    def update_count(self) -> int:
        return int(self._get_array("state.clock.updates"))

    @property
    def step_count(self) -> int:
        return int(self._get_array("state.clock.steps"))

    @property
    def rng_state(self) -> Mapping[str, object]:
        return json.loads(self.metadata.rng_state_json)

    def has_same_quantities(self, limits: Limits) -> bool:
        """Whether `limits` bound the same quantities as the checkpoint's, in order, at any values."""
        return [*map(get_quantity, self.metadata.limits.values())] == [*map(get_quantity, limits.values())]

    def get_cost_statistics(self, limits: Limits) -> CostStatistics:
        """Return the statistics of each of `limits`, with zeros for a quantity that had no limit."""
        field_count = len(CostStatistics._fields)
        keys = get_leaf_keys(CostStatistics(*np.zeros((field_count, 0))), "state.tally")
        stored = np.array([self._get_array(key) for key in keys])
        by_quantity = dict(zip(map(get_quantity, self.metadata.limits.values()), stored.T, strict=True))
        rows = [by_quantity.get(get_quantity(limit), np.zeros(field_count)) for limit in limits.values()]
        return CostStatistics(*np.reshape(rows, (-1, field_count)).T)

    def restore_training_state(
        self, initial: TrainingState, limits: Limits, has_new_task: bool = False
    ) -> TrainingState:
        """Return the stored state, for training under `limits`.

        If they bound other quantities, or `has_new_task`, what was learned of the rewards and costs (the
        critic, the replay buffer and the candidates) keeps its value from `initial`. That, or any change of
        the limits, restarts the schedules.
        """
        if has_same_signals := self.has_same_quantities(limits) and not has_new_task:
            template = initial._replace(candidates=[initial.window] * self.metadata.candidate_count)
            state = self.restore_tree(STATE_KEY, template)
        else:
            agent_fields = {
                name: self.restore_tree(
                    f"state.learner.{get_stored_key(type(initial.agent), name)}", getattr(initial.agent, name)
                )
                for name in initial.agent.limit_independent_fields
            }
            state = initial._replace(
                counters=self.restore_tree("state.clock", initial.counters),
                moments=self.restore_tree("state.moments", initial.moments),
                episode_lengths=self.restore_tree("state.episodes", initial.episode_lengths),
                agent=initial.agent._replace(**agent_fields),
                cost_statistics=self.get_cost_statistics(limits),
            )
        stored_values = [limit.value for limit in self.metadata.limits.values()]
        if has_same_signals and stored_values == [limit.value for limit in limits.values()]:
            return state
        return state._replace(counters=state.counters._replace(schedule_origin=state.counters.steps))

    def restore_episode_lengths(self, runner_state: PyTree) -> PyTree:
        """Return what the runner had observed of the episodes' lengths."""
        return self.restore_tree(f"{RUNNER_KEY}.{EPISODE_LENGTHS_KEY}", runner_state[EPISODE_LENGTHS_KEY])

    def restore_active_episodes(self, runner_state: PyTree, is_same_env: bool) -> PyTree | None:
        """Return the unfinished episodes of a JAX environment, or None if they do not match `runner_state`.

        Shapes also depend on settings such as `log_info`, but keys depend only on the environment.

        Raises:
            BadInput: A key is missing although `is_same_env`.
        """
        prefix, template = f"{RUNNER_KEY}.{ACTIVE_EPISODES_KEY}", runner_state[ACTIVE_EPISODES_KEY]
        shapes = {
            key: np.shape(_unwrap_prng_key(leaf))
            for key, leaf in zip(get_leaf_keys(template, prefix), jax.tree.leaves(template), strict=True)
        }
        if not is_same_env and not shapes.keys() <= self.arrays.keys():
            return None
        if {key: self._get_array(key).shape for key in shapes} != shapes:
            return None
        return self.restore_tree(prefix, template)

    def restore_tree[T](self, prefix: str, template: T) -> T:
        """Return `template` with each leaf replaced by its array under `prefix`.

        Raises:
            BadInput: An array is missing or has another shape than its leaf.
        """

        def restore_leaf(key: str, leaf: PyTree) -> object:
            array, expected_shape = self._get_array(key), np.shape(_unwrap_prng_key(leaf))
            # An empty matrix, such as a new replay buffer, takes its shape from the checkpoint.
            if expected_shape not in (array.shape, (0, 0)):
                raise BadInput(
                    f"The checkpoint's {key} does not fit this run's environment, network or settings: its "
                    f"shape is {array.shape}, not {expected_shape}."
                )
            if is_prng_key(leaf):
                implementation = jax.random.key_impl(leaf)
                return jax.random.wrap_key_data(jax.device_put(array), impl=implementation)
            return type(leaf)(array.item()) if isinstance(leaf, int | float) else array

        template = resolve_futures(template)
        leaves, structure = jax.tree.flatten(template)
        return jax.tree.unflatten(
            structure, map(restore_leaf, get_leaf_keys(template, prefix), leaves, strict=True)
        )

    def _get_array(self, key: str) -> np.ndarray:
        if key not in self.arrays:
            raise BadInput(
                f"The checkpoint has no array {key}, so it does not fit this run's environment, network or "
                "settings."
            )
        return self.arrays[key]


def _flatten_tree(tree: PyTree) -> dict[str, np.ndarray]:
    resolved = resolve_futures(tree)
    items = zip(get_leaf_keys(resolved), jax.tree.leaves(resolved), strict=True)
    return {key: np.asarray(_unwrap_prng_key(leaf)) for key, leaf in items}


def _unwrap_prng_key(leaf: PyTree) -> PyTree:
    return jax.random.key_data(leaf) if is_prng_key(leaf) else leaf
