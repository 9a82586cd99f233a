"""The adapter of a single Gymnasium environment: how many copies run, and in which processes."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import loky

from surefoot.core.errors import SurefootError
from surefoot.envs.base import EnvSpec, HostVectorEnv, ResettableVectorEnv
from surefoot.envs.conformance.result import Conformance
from surefoot.envs.conformance.single import check_single_env
from surefoot.envs.factory import BatchingTraits, EnvFactory, PlacementRequest, has_env_attributes
from surefoot.envs.instance import create_instances
from surefoot.envs.subprocess_vector import SubprocessVectorEnv
from surefoot.envs.sync_vector import InProcessVectorEnv, StepFunction, VectorEnvOptions

# A step of a process's copies must outweigh a message to a worker, and the run a worker's start.
_MIN_PROCESS_STEP_SECONDS, _MIN_RUN_SECONDS = 400e-6, 3.0
_MAX_PROCESSES_PER_CORE = 4
# Each copy of a walk through data is reset up to a whole period of times to reach its own position.
_MAX_STAGGERED_COPIES = 16

logger = logging.getLogger(__name__)


class SingleEnvFactory(EnvFactory):
    batching = BatchingTraits(max_env_count=128)

    @classmethod
    def accepts(cls, env: Any) -> bool:
        return has_env_attributes(env)

    @property
    def fixed_env_count(self) -> int | None:
        return None if self.make else 1

    def create_vector_env(self, env_spec: EnvSpec, request: PlacementRequest) -> ResettableVectorEnv:
        conformance = self.get_conformance(env_spec)
        if conformance.requirements.period:
            request = dataclasses.replace(request, env_count=min(request.env_count, _MAX_STAGGERED_COPIES))
        # Only a reference episode can show that workers are safe, so without one they must be asked for.
        if self.make and (request.workers or (request.workers is None and conformance.is_repeatable)):
            shares_process = conformance.is_isolated and conformance.is_repeatable
            worker_count = min(
                request.workers or _count_useful_workers(request, shares_process), request.env_count - 1
            )
            if worker_count or request.step_timeout:
                env_count = request.env_count if shares_process else worker_count + 1
                try:
                    return self._create_subprocess_env(
                        env_spec, env_count, worker_count, request.step_timeout
                    )
                except SurefootError as error:
                    if request.workers:
                        raise
                    logger.warning("Stepping every environment in this process. %s", error)
        return self._create_in_process_env(env_spec, request.env_count, request.step_timeout)

    def create_probe_env(
        self, env_spec: EnvSpec, options: VectorEnvOptions, wrap_step: Callable[[StepFunction], StepFunction]
    ) -> HostVectorEnv:
        return InProcessVectorEnv([self.instance], env_spec, options, wrap_step=wrap_step)

    def needs_evaluation_env(self, env_spec: EnvSpec) -> bool:
        return (
            self.get_sampling_requirements(env_spec).is_sequence
            or self.get_conformance(env_spec).instances_differ
        )

    def create_evaluation_env(self, env_spec: EnvSpec, step_timeout: float | None) -> InProcessVectorEnv:
        """Return one new instance, as a plain loop would run."""
        conformance = self.get_conformance(env_spec)
        self.instance.rebuild()
        options = dataclasses.replace(
            conformance.get_options(step_timeout), rebuild_every_reset=conformance.instances_differ
        )
        return InProcessVectorEnv([self.instance], env_spec, options)

    def create_resettable_env(self, env_spec: EnvSpec, request: PlacementRequest) -> ResettableVectorEnv:
        conformance = self.get_conformance(env_spec)
        conformance.require_usable()
        if conformance.instances_differ or conformance.carries_state:
            return self.create_evaluation_env(env_spec, request.step_timeout)
        if not conformance.is_repeatable or conformance.supports_random_access:
            return self._create_in_process_env(
                env_spec, request.env_count, request.step_timeout, conformance.supports_random_access
            )
        return self.create_vector_env(env_spec, request)

    def create_gymnasium_env(self) -> gym.Env:
        return self.env

    def runs_only_in_workers(self, env_spec: EnvSpec) -> bool:
        return self.make is not None and not self.needs_evaluation_env(env_spec)

    def check_workers(self, env_spec: EnvSpec) -> None:
        if self.make and self.get_conformance(env_spec).is_repeatable:
            self._create_subprocess_env(env_spec, env_count=2, worker_count=1, step_timeout=None).close()

    def _check_conformance(self, env_spec: EnvSpec, options: VectorEnvOptions, max_steps: int) -> Conformance:
        return check_single_env([self.instance], env_spec, options, max_steps)

    def _create_in_process_env(
        self, env_spec: EnvSpec, env_count: int, step_timeout: float | None, random_access: bool = False
    ) -> InProcessVectorEnv:
        """Return up to `env_count` copies: one, unless several give varied and undisturbed episodes."""
        conformance = self.get_conformance(env_spec)
        options = dataclasses.replace(conformance.get_options(step_timeout), random_access=random_access)
        can_copy = conformance.is_isolated and (
            conformance.is_repeatable or conformance.supports_random_access
        )
        copies = create_instances(self.make, env_count - 1) if self.make and can_copy else []
        vector_env = InProcessVectorEnv([self.instance, *copies], env_spec, options, owned=copies)
        if options.period and not random_access:
            for index in range(vector_env.env_count):  # in pairs, which may use common random numbers
                vector_env.skip_episodes(index, index // 2 * 2 * options.period // vector_env.env_count)
        return vector_env

    def _create_subprocess_env(
        self, env_spec: EnvSpec, env_count: int, worker_count: int, step_timeout: float | None
    ) -> SubprocessVectorEnv:
        """Return copies in workers, or raise if the environment does not behave there as it does here.

        With a `step_timeout`, no copy runs in this process, where native code cannot be interrupted.
        """
        conformance, use_this_process = self.get_conformance(env_spec), step_timeout is None
        vector_env = SubprocessVectorEnv(
            self.instance,
            self.process_state,
            env_spec,
            conformance.get_options(step_timeout),
            env_count,
            worker_count + (not use_this_process),
            use_this_process,
        )
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(vector_env.close)
            if conformance.reference:
                vector_env.require_reference_behavior(conformance.reference)
            cleanup.pop_all()
        return vector_env


def _count_useful_workers(request: PlacementRequest, shares_process: bool) -> int:
    seconds, busy_fraction = request.timing
    process_step_seconds = seconds * (request.env_count if shares_process else 1)
    if process_step_seconds < _MIN_PROCESS_STEP_SECONDS or seconds * request.total_steps < _MIN_RUN_SECONDS:
        return 0
    # An environment that mostly waits, as for another program, leaves its core free for more.
    return round(loky.cpu_count() / max(busy_fraction, 1 / _MAX_PROCESSES_PER_CORE)) - 1
