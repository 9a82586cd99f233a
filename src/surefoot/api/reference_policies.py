"""The policies that a run evaluates beside its own: `baseline` and `start_policy`."""

import contextlib
import dataclasses
import inspect
import os
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from surefoot.api.run import Run, StartPolicy
from surefoot.core.errors import BadInput
from surefoot.data.rollout_runner import RolloutRunner
from surefoot.data.runner_factory import build_env_spec, create_rollout_runner
from surefoot.envs.base import ObservationBatch
from surefoot.envs.factory import EnvFactory
from surefoot.envs.loading import FileReference
from surefoot.envs.reward_cost import SignalReader
from surefoot.policies.base import Policy
from surefoot.policies.controller_policy import unwrap_controller
from surefoot.policies.neural import NetworkFactory, NetworkPolicy
from surefoot.policies.parameters import PolicyParameters
from surefoot.policies.protocol import PolicyOutput, StatefulPolicy
from surefoot.storage.config_file import RunDefinition, get_file_path
from surefoot.storage.policy_loader import load

_TIMING_ROLLOUT_LENGTH = 8
_JAX_PROBE_EPISODES = 512  # gives a compiled environment's probe about as many copies as a run has


def resolve_policy(value: StartPolicy | None, network: NetworkFactory | None = None) -> StartPolicy | None:
    """Return the policy, controller or table that a run, a path or `file.py:name` stands for.

    `network` is used only for a stored policy that has no built-in network.
    """
    if isinstance(value, str) and get_file_path(value):
        controller = FileReference(value).load()
        return _create_controller(value, controller) if inspect.isclass(controller) else controller
    if isinstance(value, str | os.PathLike):
        if network is not None:
            with contextlib.suppress(BadInput):
                return load(value)
        return load(value, network=network)
    return unwrap_controller(value.policy if isinstance(value, Run) else value)


def _create_controller(reference: str, controller_class: type) -> object:
    try:
        return controller_class()
    except TypeError as error:
        raise BadInput(f"{reference} is a class that cannot be called without arguments: {error}") from None


class ReferencePolicy(NamedTuple):
    """A policy, with what its probe measured.

    Attributes:
        policy: The policy.
        episode_length: The mean length of its episodes, or 0 if none ended.
        setup_seconds: The time to create its runner.
        extra_seconds_per_step: The time that its steps take beyond those of a network.
    """

    policy: Policy
    episode_length: float
    setup_seconds: float
    extra_seconds_per_step: float


class ReferencePolicies(NamedTuple):
    start_policy: ReferencePolicy | None = None
    baseline: ReferencePolicy | None = None  # None also where the start policy is the baseline

    def to_list(self) -> list[ReferencePolicy]:
        return [reference for reference in self if reference]


class RunnerLayout(NamedTuple):
    """Policies that are sampled with one layout and one seed get the same episodes."""

    env_count: int | None  # of each scenario
    rollout_length: int | None
    steps_on_host: bool = False  # whether a compiled environment is stepped from Python, also for a network

    @staticmethod
    def from_runner(runner: RolloutRunner, steps_on_host: bool = False) -> RunnerLayout:
        env_count = runner.collector.env_count // max(len(runner.scenarios), 1)
        return RunnerLayout(env_count, runner.rollout_length, steps_on_host)


@dataclass(frozen=True)
class PolicyRunnerFactory:
    """Creates runners of a run's environment for other policies than the one in training."""

    factory: EnvFactory
    definition: RunDefinition
    signals: SignalReader

    def can_compile(self, policy: Policy) -> bool:
        return self.factory.jax_env is not None and isinstance(policy, NetworkPolicy)

    @contextlib.contextmanager
    def open_runner(
        self, policy: Policy, layout: RunnerLayout, episode_count: int
    ) -> Iterator[tuple[RolloutRunner, PolicyParameters | None]]:
        """Yield a runner of `policy` for about `episode_count` episodes, and the parameters to run."""
        definition, stateful_policy = self.definition, policy.to_stateful_policy()
        if layout.steps_on_host and self.can_compile(policy):
            stateful_policy = _HostPolicy(stateful_policy)
        num_envs = None if self.factory.fixed_env_count else layout.env_count
        run_config = dataclasses.replace(definition.run_config, num_envs=num_envs)
        runner = create_rollout_runner(
            self.factory,
            build_env_spec(self.factory, self.signals, run_config, policy),
            stateful_policy,
            definition.limits,
            definition.algorithm.limit_discount,
            run_config,
            np.random.default_rng([run_config.seed, 0, 3]),
            episode_count,
        )
        runner.rollout_length = layout.rollout_length or runner.rollout_length
        with contextlib.closing(runner):
            yield runner, stateful_policy.initial_parameters

    def probe_policy(self, policy: Policy) -> ReferencePolicy:
        """Run `policy` briefly, so that one that does not fit the environment fails before training."""
        start_time, rng = time.perf_counter(), np.random.default_rng(0)
        episode_count = 1 if self.factory.jax_env is None else _JAX_PROBE_EPISODES
        layout, extra_seconds = RunnerLayout(env_count=None, rollout_length=_TIMING_ROLLOUT_LENGTH), 0.0
        with self.open_runner(policy, layout, episode_count) as (runner, parameters):
            profile = next(iter(runner.scenarios.values()), runner).profile
            assert profile is not None
            if self.definition.run_config.time_limit and not isinstance(policy, NetworkPolicy):
                runner.restart(rng)
                runner.collect(parameters, rng)  # compiles
                collection_start = time.perf_counter()
                step_count = runner.collect(parameters, rng).steps
                seconds_per_step = (time.perf_counter() - collection_start) / max(step_count, 1)
                extra_seconds = max(seconds_per_step - profile.timing.seconds, 0.0)
        episode_length = statistics.fmean(profile.lengths or [runner.max_observed_length])
        return ReferencePolicy(policy, episode_length, time.perf_counter() - start_time, extra_seconds)


class _HostPolicy[State](StatefulPolicy[State]):
    """Hides that `policy` is a network, so that its collector does not compile it with the environment."""

    def __init__(self, policy: StatefulPolicy[State]) -> None:
        self._policy = policy

    @property
    def initial_parameters(self) -> PolicyParameters | None:
        return self._policy.initial_parameters

    def initial_state(self, env_count: int) -> State:
        return self._policy.initial_state(env_count)

    def step(
        self,
        parameters: PolicyParameters | None,
        state: State,
        observations: ObservationBatch,
        rng: np.random.Generator,
    ) -> tuple[PolicyOutput, State]:
        return self._policy.step(parameters, state, observations, rng)

    def reset_state(self, state: State, indices: Sequence[int]) -> State:
        return self._policy.reset_state(state, indices)
