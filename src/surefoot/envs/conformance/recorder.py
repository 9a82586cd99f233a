"""Traces of one instance of a single environment, and their comparison with its first."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from surefoot.core.errors import SurefootError
from surefoot.core.random_generators import encode_state, seed_generators
from surefoot.envs.base import EnvSpec
from surefoot.envs.conformance.state import Snapshot, Variable, find_read_variables, remove_taints
from surefoot.envs.conformance.traces import (
    MIN_TRACE_STEPS,
    OTHER_SEED,
    REFERENCE_SEED,
    SHORT_TRACE_STEPS,
    Trace,
    TraceStep,
    iterate_trace,
    record_trace,
)
from surefoot.envs.instance import EnvInstance
from surefoot.envs.sync_vector import InProcessVectorEnv, VectorEnvOptions

_WARM_UP_STEPS = 2


class TraceRecorder:
    """Runs `instance` with every generator seeded, the global ones included.

    Args:
        instance: The copy to run.
        env_spec: From `create_trace_spec`.
        options: Of the vector environment that steps it.
        max_steps: The length of a full trace.
        index: The copy's index, for messages.
    """

    def __init__(
        self,
        instance: EnvInstance,
        env_spec: EnvSpec,
        options: VectorEnvOptions,
        max_steps: int,
        index: int = 0,
    ) -> None:
        self.instance, self.env_spec, self.max_steps = instance, env_spec, max_steps
        self.options = dataclasses.replace(options, seed_global_generators=True, log_failures=False)
        self.vector_env = InProcessVectorEnv([instance], env_spec, self.options, first_index=index)

    def with_options(self, **changes: Any) -> TraceRecorder:
        """Return a recorder of the same instance with other `VectorEnvOptions`."""
        return TraceRecorder(
            self.instance, self.env_spec, dataclasses.replace(self.options, **changes), self.max_steps
        )

    def warm_up(self) -> TraceRecorder:
        """Take a few steps, by which a new instance has created the generators that are to be seeded."""
        self.vector_env.reset(
            [OTHER_SEED]
        )  # outside a trace, so that an instance that cannot reset is an error
        self.record(OTHER_SEED, _WARM_UP_STEPS, min_steps=0)
        return self

    def iterate(self, seed: int | None = REFERENCE_SEED, action_seed: int = 0) -> Iterator[TraceStep]:
        """With `seed=None`, the reset gets no seed, and the generators are put into a fixed state."""
        if seed is None:
            seed_generators(self.vector_env.get_generators(0), REFERENCE_SEED)
        return iterate_trace(self.vector_env, self.env_spec, seed, action_seed)

    def record(
        self,
        seed: int | None = REFERENCE_SEED,
        max_steps: int = SHORT_TRACE_STEPS,
        min_steps: int = MIN_TRACE_STEPS,
        action_seed: int = 0,
    ) -> Trace:
        return record_trace(self.iterate(seed, action_seed), max_steps, min_steps)

    def start_episode(self, seed: int | None) -> tuple[Iterator[TraceStep], list[bytes]]:
        """Reset, and return the episode's steps with the state of each generator after that reset."""
        steps = self.iterate(seed)
        first = next(steps)
        return itertools.chain([first], steps), list(map(encode_state, self.vector_env.get_generators(0)))

    def take_snapshot(self) -> Snapshot:
        return Snapshot(self.instance.walk_objects())

    def find_read_variables(self, variables: list[Variable], at_every_step: bool = False) -> list[Variable]:
        """Return the `variables` whose value from before the reset, or before any step, an episode reads."""

        def run(taint: Callable[[], None]) -> bool:
            if not at_every_step:
                taint()
            try:
                trace = record_trace(
                    self.iterate(), self.max_steps, between_steps=taint if at_every_step else lambda: None
                )
            except SurefootError:
                return False
            return not trace.failed

        if not variables:
            return []
        try:
            return find_read_variables(variables, run)
        finally:
            remove_taints(variables, self.instance.walk_objects())
