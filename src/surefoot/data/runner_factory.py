"""From an environment in any form to a `RolloutRunner` whose batch shape suits the task."""

import contextlib
import dataclasses
import math
from collections.abc import Callable
from typing import Protocol

import numpy as np

from surefoot.constraints.limit import Limits, apply_known_ranges, get_constraints
from surefoot.constraints.scenarios import add_scenario_context, expand_limits
from surefoot.core.action_spec import ActionSpec
from surefoot.core.errors import BadInput
from surefoot.core.observation_spec import ObservationSpec
from surefoot.core.run_config import RunConfig
from surefoot.data.batch_shape import ACCELERATOR_BATCHING, BatchShape, plan_batches, plan_evaluation
from surefoot.data.collectors import Collector, HostCollector, create_jax_collector
from surefoot.data.env_profile import EnvProfile, profile_env
from surefoot.data.rollout_runner import RolloutRunner, refuse_episodic_limits
from surefoot.data.scenario_runner import ScenarioRunner
from surefoot.envs.base import EnvSpec
from surefoot.envs.conformance.scenarios import are_scenarios_isolated
from surefoot.envs.factory import EnvFactory, PlacementRequest
from surefoot.envs.reward_cost import SignalReader
from surefoot.jax_utils.arrays import is_on_accelerator
from surefoot.policies.neural import Actor
from surefoot.policies.protocol import StatefulPolicy

# A continuing task with a discounted limit is restarted when the discount has fallen to this.
_NEGLIGIBLE_DISCOUNT = 1e-4
_ONE_DAY_SECONDS = 86_400.0


class HasSpecs(Protocol):
    """A policy, or the description of one."""

    @property
    def observations(self) -> ObservationSpec: ...

    @property
    def actions(self) -> ActionSpec: ...


def build_env_spec(
    factory: EnvFactory, signals: SignalReader, run_config: RunConfig, policy: HasSpecs | None = None
) -> EnvSpec:
    """Run the conformance checks, and return `create_env_spec`'s result with large observations centred."""
    env_spec = create_env_spec(factory, signals, run_config, policy)
    _check_scenarios(factory, env_spec, run_config)
    example = factory.get_conformance(env_spec, run_config.steps, run_config.step_timeout).example_observation
    if policy is None and example:
        return dataclasses.replace(env_spec, observations=env_spec.observations.center_on(example))
    return env_spec


def _check_scenarios(factory: EnvFactory, env_spec: EnvSpec, run_config: RunConfig) -> None:
    """Require equal spaces in every scenario, and run each one's conformance checks."""
    for name, (part, _) in factory.scenarios.items():
        observation_space, action_space = part.spaces
        spaces = (
            ObservationSpec.from_space(observation_space).shapes,
            ActionSpec.from_space(action_space).domain,
        )
        if spaces != (env_spec.observations.shapes, env_spec.actions.domain):
            raise BadInput(
                f"One policy serves every scenario, but {name!r} has other spaces than the first: "
                f"{observation_space} and {action_space}."
            )
        with add_scenario_context(name):
            part.get_conformance(env_spec, run_config.steps, run_config.step_timeout)


def create_env_spec(
    factory: EnvFactory, signals: SignalReader, run_config: RunConfig, policy: HasSpecs | None = None
) -> EnvSpec:
    """Describe the environment. If a `policy` is given, observations and actions are encoded as it does."""
    observation_space, action_space = factory.spaces
    observations, actions = ObservationSpec.from_space(observation_space), ActionSpec.from_space(action_space)
    if run_config.use_action_mask and actions.is_continuous:
        raise BadInput("use_action_mask needs a discrete action space, not a Box.")
    if policy is not None:
        if (policy.observations.shapes, policy.actions.domain) != (observations.shapes, actions.domain):
            raise BadInput(
                f"The policy is for other observations or actions than those of {factory.name}, "
                f"which are {observation_space} and {action_space}."
            )
        observations, actions = policy.observations, policy.actions
    return EnvSpec(
        name=factory.name,
        observations=observations,
        actions=actions,
        signals=signals,
        uses_masks=run_config.use_action_mask,
        max_episode_steps=min(filter(None, (run_config.max_episode_steps, factory.time_limit)), default=None),
        labels=factory.labels,
    )


def create_rollout_runner(
    factory: EnvFactory,
    env_spec: EnvSpec,
    policy: StatefulPolicy,
    limits: Limits,
    discount: float,
    run_config: RunConfig,
    rng: np.random.Generator,
    episodes: int | None = None,
) -> RolloutRunner:
    """Profile the environment, choose a batch shape, and make the copies. The caller closes the result.

    Args:
        factory: The open environment.
        env_spec: From `build_env_spec`.
        policy: What acts, in the probe and afterwards.
        limits: Their `bounds` are filled in from the environment's `cost_ranges`.
        discount: Of discounted limits.
        run_config: The budget of steps, and the user's choices of batch shape and workers.
        rng: For the probe.
        episodes: The size of an evaluation to shape the batches for, or None for training.
    """

    # These measure a cost on a subset of the environments, whose phases and lengths are not the batch's.
    allows_staggering = not (factory.scenarios or run_config.deterministic)

    def create_runner(factory: EnvFactory, env_spec: EnvSpec, run_config: RunConfig) -> RolloutRunner:
        return _create_single_runner(
            factory, env_spec, policy, limits, discount, run_config, rng, episodes, allows_staggering
        )

    if not factory.scenarios:
        return create_runner(factory, env_spec, run_config)
    expand_limits(limits, factory.scenarios)  # refuses too many columns before any copy is made
    if not episodes:
        run_config = _divide_run_config(run_config, len(factory.scenarios))
    return _create_scenario_runner(factory, env_spec, run_config, create_runner)


def _divide_run_config(run_config: RunConfig, scenario_count: int) -> RunConfig:
    """Return one scenario's share of the steps, the batch and the environments, each rounded up."""
    sizes = {
        name: size for name in ("steps", "batch_size", "num_envs") if (size := getattr(run_config, name))
    }
    return dataclasses.replace(
        run_config, **{name: math.ceil(size / scenario_count) for name, size in sizes.items()}
    )


def _create_scenario_runner(
    factory: EnvFactory,
    env_spec: EnvSpec,
    run_config: RunConfig,
    create_runner: Callable[[EnvFactory, EnvSpec, RunConfig], RolloutRunner],
) -> ScenarioRunner:
    """Scenarios whose instances affect each other in one process get worker processes of their own."""
    factories = {name: scenario.factory for name, scenario in factory.scenarios.items()}
    needs_workers = not are_scenarios_isolated(factories, env_spec, run_config)
    if needs_workers:  # with a timeout, no copy runs in this process
        run_config = dataclasses.replace(
            run_config,
            workers=run_config.workers or 1,
            step_timeout=run_config.step_timeout or _ONE_DAY_SECONDS,
        )
    runners: dict[str, RolloutRunner] = {}
    with contextlib.ExitStack() as cleanup:
        for name, part in factories.items():
            if needs_workers:
                part.rebuild()  # so that the checks see this scenario's values of the shared state
            with add_scenario_context(name):
                runners[name] = create_runner(part, env_spec, run_config)
            cleanup.callback(runners[name].close)
            if needs_workers and not part.runs_only_in_workers(env_spec):
                raise BadInput(
                    f"The instances of {factory.name} share state, so one scenario would change another. "
                    "Store the constructor's arguments on the instance, not in a global or a class attribute."
                )
        runner = ScenarioRunner(runners)
        cleanup.pop_all()
    return runner


def _create_single_runner(
    factory: EnvFactory,
    env_spec: EnvSpec,
    policy: StatefulPolicy,
    limits: Limits,
    discount: float,
    run_config: RunConfig,
    rng: np.random.Generator,
    episodes: int | None,
    allows_staggering: bool,
) -> RolloutRunner:
    env_spec = dataclasses.replace(env_spec, exposes_raw_obs=policy.needs_raw_obs)
    max_length = min(filter(None, (env_spec.max_episode_steps, factory.declared_length)), default=None)
    factory = factory.resolve_for(env_spec)
    conformance = factory.get_conformance(env_spec, run_config.steps, run_config.step_timeout)
    conformance.require_usable()
    is_compiled = factory.jax_env is not None and isinstance(policy, Actor)
    if is_compiled and max_length:
        profile = EnvProfile([max_length], steps=0)  # a probe would cost a second compilation
    else:
        profile = profile_env(
            factory, env_spec, policy, limits, max_length, run_config, rng, is_evaluation=bool(episodes)
        )
    ranges = {
        name: x for name, x in conformance.cost_ranges.items() if name not in env_spec.signals.computed_names
    }
    limits = apply_known_ranges(limits, ranges, max_length, discount)

    is_continuing = not (profile.lengths or max_length)
    if is_continuing and (max_length := _get_restart_interval(factory, limits, discount, profile.steps)):
        env_spec = dataclasses.replace(env_spec, max_episode_steps=max_length)
    episode_length = max_length or max(profile.lengths, default=None)
    batching = ACCELERATOR_BATCHING if is_compiled and is_on_accelerator() else factory.batching
    batching = batching._replace(allows_staggering=is_compiled and allows_staggering)

    def plan_shape(env_count: int | None) -> BatchShape:
        observations = policy.memory_layout.inputs if policy.memory_layout else env_spec.observations
        if episodes:
            return plan_evaluation(
                episodes, run_config.steps, observations, episode_length, env_count, batching
            )
        has_fixed_length = episode_length is not None and set(profile.lengths) <= {episode_length}
        return plan_batches(run_config, observations, episode_length, has_fixed_length, env_count, batching)

    def create_evaluation_collector() -> Collector:
        return HostCollector(
            factory.create_evaluation_env(env_spec, run_config.step_timeout), env_spec, policy
        )

    request = PlacementRequest(
        env_count=plan_shape(_get_fixed_env_count(factory, run_config.num_envs)).num_envs,
        total_steps=episodes * episode_length if episodes and episode_length else run_config.steps,
        timing=profile.timing,
        workers=run_config.workers,
        step_timeout=run_config.step_timeout,
    )
    requirements = dataclasses.replace(
        factory.get_sampling_requirements(env_spec),
        min_horizon=profile.steps if profile.has_rising_cost else 0,
    )
    is_sequential = not policy.supports_interleaving()
    if is_sequential:
        request = dataclasses.replace(request, env_count=1, workers=0)
        requirements = dataclasses.replace(requirements, is_sequence=True)
    needs_evaluation_env = factory.needs_evaluation_env(env_spec)
    if factory.jax_env is not None:
        collector = create_jax_collector(factory.jax_env, env_spec, policy, request.env_count)
    elif episodes and needs_evaluation_env:
        collector = create_evaluation_collector()
    else:
        collector = HostCollector(factory.create_vector_env(env_spec, request), env_spec, policy)
    if is_sequential and collector.env_count > 1:
        collector.close()
        raise BadInput(
            "The controller has memory that cannot be copied, so it cannot serve the rows of a vector "
            "environment. Pass a function that makes one environment."
        )
    runner = RolloutRunner(
        collector,
        env_spec,
        limits,
        discount,
        rollout_length=plan_shape(collector.env_count).rollout_length,
        max_observed_length=episode_length or 0,
        max_episode_steps=max_length,
        is_continuing=is_continuing,
        requirements=requirements,
        create_evaluation_collector=create_evaluation_collector
        if needs_evaluation_env and not episodes
        else None,
    )
    runner.profile, runner.allows_staggering = profile, batching.allows_staggering
    return runner


def _get_restart_interval(
    factory: EnvFactory, limits: Limits, discount: float, probe_steps: int
) -> int | None:
    """Check the limits of a continuing task, and return the steps between restarts if one needs them."""
    refuse_episodic_limits(factory.name, limits, probe_steps, can_restart=True)
    constraints = get_constraints(limits)
    if not any(constraint.needs_fresh_starts for constraint in constraints):
        return None
    if not factory.can_truncate_episodes:
        raise BadInput(
            "A discounted limit needs fresh starts, which Surefoot cannot give a ready-made vector "
            "environment whose episodes never end. Pass a function that makes one environment."
        )
    if any(constraint.is_per_step for constraint in constraints):
        raise BadInput(
            f"The episodes of {factory.name} never end. A discounted limit needs fresh starts, and "
            "a limit per step the long run, so one run cannot measure both. Keep one, or end the "
            "episodes with max_episode_steps."
        )
    return math.ceil(math.log(_NEGLIGIBLE_DISCOUNT) / math.log(discount))


def _get_fixed_env_count(factory: EnvFactory, requested: int | None) -> int | None:
    if (count := factory.fixed_env_count) and requested not in (None, count):
        raise BadInput(
            f"num_envs={requested} needs a class or function that makes environments; "
            f"this is {count} ready-made."
        )
    return count or requested
