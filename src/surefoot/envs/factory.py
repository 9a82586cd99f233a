"""`EnvFactory`: the interface of the adapters, which hide the form of an environment from all other code."""

import abc
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import gymnasium as gym

from surefoot.core.errors import BadInput
from surefoot.core.sampling_requirements import SamplingRequirements
from surefoot.envs.base import EnvSpec, HostVectorEnv, ResettableVectorEnv
from surefoot.envs.conformance.cost_wrappers import get_declared_ranges
from surefoot.envs.conformance.result import Conformance
from surefoot.envs.conformance.traces import SHORT_TRACE_STEPS, create_trace_spec
from surefoot.envs.instance import EnvInstance, get_layers
from surefoot.envs.labels import EnvLabels, read_labels
from surefoot.envs.loading import FileReference
from surefoot.envs.processes import ProcessState
from surefoot.envs.sync_vector import StepFunction, VectorEnvOptions

ENV_ATTRIBUTES = ("reset", "step", "observation_space", "action_space")
MAX_TRACE_STEPS = 2000
_TRACE_FRACTION = 0.01  # of the run's steps


class BatchingTraits(NamedTuple):
    """What the choice of a batch's shape needs to know of an environment."""

    max_env_count: int
    has_call_overhead: bool = False  # whether a step has a fixed cost that only many copies outweigh
    is_on_accelerator: bool = False
    allows_staggering: bool = False


class StepTiming(NamedTuple):
    seconds: float = 0.0  # of one step of one copy
    busy_fraction: float = 1.0  # of those seconds, the part spent computing


@dataclass(frozen=True, kw_only=True)
class PlacementRequest:
    """How many copies a run would like, and what decides where they run.

    Attributes:
        env_count: The number of copies. It may get fewer, where so many would give a wrong result.
        total_steps: The steps that all the copies will take.
        timing: As measured by the probe.
        workers: The user's number of worker processes, or None to choose it.
        step_timeout: Seconds after which a step or a reset is a failure, or None for the default.
    """

    env_count: int
    total_steps: int = 0
    timing: StepTiming = field(default_factory=StepTiming)
    workers: int | None = 0
    step_timeout: float | None = None


class OpenScenario(NamedTuple):
    factory: EnvFactory
    env_kwargs: dict[str, object]  # the run's, updated with the scenario's


@dataclass
class EnvFactory(abc.ABC):
    """An environment as the user gave it, with one open instance. A subclass adapts one form of environment.

    Attributes:
        name: For messages.
        instance: The open instance.
        time_limit: A registered time limit, which Surefoot applies itself.
        process_state: What a child process must inherit, from before `instance` was made.
        factory: The class, function or file reference that the user gave, or None for a ready-made instance.
        scenarios: With `scenarios=`, every scenario by name. This factory is the first, and closes them all.
    """

    name: str
    instance: EnvInstance
    time_limit: int | None = None
    process_state: ProcessState = field(default_factory=ProcessState)
    factory: Callable[..., Any] | None = None
    scenarios: dict[str, OpenScenario] = field(default_factory=dict, init=False, repr=False, compare=False)
    _conformance: Conformance | None = field(default=None, init=False)

    batching: ClassVar[BatchingTraits]
    can_truncate_episodes: ClassVar[bool] = True

    @classmethod
    @abc.abstractmethod
    def accepts(cls, env: Any) -> bool:
        """Return True if `env` is of the form that this class adapts."""

    @abc.abstractmethod
    def create_vector_env(self, env_spec: EnvSpec, request: PlacementRequest) -> HostVectorEnv:
        """Return copies that step together from Python."""

    @property
    def env(self) -> Any:
        return self.instance.env

    @property
    def make(self) -> Callable[[], Any] | None:
        """Makes another instance. None where the user gave the environment itself."""
        return self.instance.make

    @property
    def user_factory(self) -> Callable[..., Any] | None:
        return self.factory.load() if isinstance(self.factory, FileReference) else self.factory

    @property
    def labels(self) -> EnvLabels:
        return read_labels(self.env, self.name, self.user_factory)

    @property
    def jax_env(self) -> Any | None:
        """The pure JAX environment that can be compiled into a rollout, if there is one."""
        return None

    @property
    def spaces(self) -> tuple[gym.Space, gym.Space]:
        """The observation space and the action space of one copy."""
        return self.env.observation_space, self.env.action_space

    @property
    def declared_length(self) -> int | None:
        """The maximum length of an episode, where the environment declares one."""
        return min(filter(None, (self.time_limit, get_declared_length(self.env))), default=None)

    @property
    def fixed_env_count(self) -> int | None:
        """The number of copies, if no more can be made."""
        return None

    def resolve_for(self, env_spec: EnvSpec) -> EnvFactory:
        """Return the factory that can run `env_spec`'s functions: this one, or a slower form of it."""
        return self

    def get_conformance(
        self, env_spec: EnvSpec, steps: int = 0, step_timeout: float | None = None
    ) -> Conformance:
        """Run the conformance checks at the first call, in proportion to the run's `steps`."""
        if self._conformance is None:
            max_steps = min(max(int(_TRACE_FRACTION * steps), SHORT_TRACE_STEPS), MAX_TRACE_STEPS)
            options = VectorEnvOptions(step_timeout=step_timeout)
            self._conformance = self._check_conformance(create_trace_spec(env_spec), options, max_steps)
        return self._conformance

    def get_behavior_fingerprint(self, env_spec: EnvSpec) -> str | None:
        """Hash the first trace of a new instance, or return None if there is no reproducible one."""
        reference = self.get_conformance(env_spec).reference
        return reference.compute_digest() if reference else None

    def get_sampling_requirements(self, env_spec: EnvSpec) -> SamplingRequirements:
        """Return what an evaluation on this factory's vector environments must respect."""
        return self.get_conformance(env_spec).evaluation_requirements

    def create_probe_env(
        self, env_spec: EnvSpec, options: VectorEnvOptions, wrap_step: Callable[[StepFunction], StepFunction]
    ) -> HostVectorEnv:
        """Return few copies, with no workers. An adapter that can use workers times them by `wrap_step`."""
        return self.create_vector_env(
            env_spec, PlacementRequest(env_count=2, step_timeout=options.step_timeout)
        )

    def needs_evaluation_env(self, env_spec: EnvSpec) -> bool:
        """Return True if the episodes of `create_vector_env`'s copies would not be valid evidence."""
        return False

    def create_evaluation_env(self, env_spec: EnvSpec, step_timeout: float | None) -> HostVectorEnv:
        """Return the copies from which to draw evidence, if `needs_evaluation_env`."""
        raise NotImplementedError

    def create_resettable_env(self, env_spec: EnvSpec, request: PlacementRequest) -> ResettableVectorEnv:
        """Return copies that the caller steps and restarts one by one, as CPI does."""
        raise BadInput(
            "CPI restarts each environment when it chooses, which a ready-made vector environment does "
            "not allow. Pass an id, or a function that makes one environment."
        )

    def create_gymnasium_env(self) -> gym.Env:
        """Return one plain Gymnasium environment, for a replay."""
        raise BadInput("A replay needs one environment, not a vector of them.")

    def runs_only_in_workers(self, env_spec: EnvSpec) -> bool:
        """Return True if, given `workers` and a `step_timeout`, no episode runs in this process."""
        return False

    def check_workers(self, env_spec: EnvSpec) -> None:
        """Raise if the environment would be sent to worker processes and does not work in one."""
        return

    def rebuild(self) -> None:
        """Replace the instance, and discard what the conformance checks found on the old one."""
        self.instance.rebuild()
        self._conformance = None

    def close(self) -> None:
        self.instance.close()
        for scenario in [*self.scenarios.values()][1:]:
            scenario.factory.close()

    def _check_conformance(self, env_spec: EnvSpec, options: VectorEnvOptions, max_steps: int) -> Conformance:
        """By default the copies are independent by construction, as pure functions of a key are."""
        return Conformance(cost_ranges=get_declared_ranges(self.env)[0])


def has_env_attributes(env: object) -> bool:
    return all(hasattr(env, attribute) for attribute in ENV_ATTRIBUTES)


def get_declared_length(env: Any) -> int | None:
    """Return the least of the time limits that `env` declares by its spec, its wrappers or an attribute."""
    layers, spec = get_layers(env), getattr(env, "spec", None)
    base = layers[-1] if isinstance(env, gym.Wrapper | gym.vector.VectorWrapper) else env
    declared = [
        # The spec of `make_vec` keeps the registered limit, and has the one in force among its arguments.
        getattr(spec, "kwargs", {}).get("max_episode_steps") or getattr(spec, "max_episode_steps", None),
        *(layer._max_episode_steps for layer in layers if isinstance(layer, gym.wrappers.TimeLimit)),
        getattr(base, "max_episode_steps", None),
    ]
    return min((length for length in declared if isinstance(length, int) and length > 0), default=None)
