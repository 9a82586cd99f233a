"""From an environment and the arguments of `cpi` to a criterion and a `PairedSampler`."""

import contextlib
import dataclasses
import math
import statistics
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from surefoot.algorithms.cpi.criterion import Criterion, get_truncation_steps
from surefoot.algorithms.cpi.loop import CPIConfig
from surefoot.algorithms.cpi.paired_sampler import PairedSampler
from surefoot.algorithms.cpi.simulator import MeteredSimulator
from surefoot.constraints.limit import Limits, apply_known_ranges, get_constraints, get_cost_names
from surefoot.core.errors import BadInput, make_unknown_name_error
from surefoot.core.validation import validate_value
from surefoot.data.env_profile import EnvProfile, profile_env
from surefoot.data.rollout_runner import refuse_episodic_limits
from surefoot.envs.base import EnvSpec
from surefoot.envs.conformance.result import Conformance
from surefoot.envs.factory import EnvFactory, PlacementRequest
from surefoot.policies.mixture import Mixture
from surefoot.storage.config_file import RunDefinition
from surefoot.tabular.model import FiniteCMDP
from surefoot.tabular.solvers.solve import get_limited_signals


class SamplingDefaults(NamedTuple):
    max_steps: int
    max_env_count: int


HOST_DEFAULTS = SamplingDefaults(max_steps=10_000_000, max_env_count=64)
JAX_DEFAULTS = SamplingDefaults(max_steps=100_000_000, max_env_count=1024)
#: A run with a fixed ε ends at its stopping test, so its default budget is this many times larger.
FIXED_EPSILON_BUDGET_MULTIPLIER = 20
#: There is one environment for this many of the run's episodes, and at least the minimum count.
EPISODES_PER_ENV, MIN_ENV_COUNT = 100, 12
#: A discounted rollout is truncated at γᵀ = this. The bounds assume the worst case after that.
TAIL_WEIGHT = 1e-3
#: Without a time limit, a rollout is truncated at this multiple of the start policy's longest episode.
MAX_LENGTH_RATIO, MIN_MAX_ROLLOUT_STEPS = 10, 2000


class SamplingSetup(NamedTuple):
    sampler: PairedSampler
    planned_steps: int  # `max_steps`, or an estimate of the steps in `max_samples` restarts
    dependence_reason: str | None  # why the episodes are not independent and identically distributed


@contextlib.contextmanager
def open_sampling(
    factory: EnvFactory,
    env_spec: EnvSpec,
    start_policy: Mixture,
    definition: RunDefinition,
    config: CPIConfig,
    *,
    discount: float | None,
    declared_ranges: Float[np.ndarray, "2 K"],
) -> Iterator[SamplingSetup]:
    """Probe the environment with `start_policy`, choose the criterion, and make the copies.

    Args:
        factory: The open environment.
        env_spec: From `build_env_spec`.
        start_policy: What acts in the probe.
        definition: The limits, the workers and the other settings that `train` has too.
        config: The budgets and the seed.
        discount: γ, or None for the episode return if episodes end.
        declared_ranges: From `get_signal_ranges`.
    """
    conformance, run_config = factory.get_conformance(env_spec), definition.run_config
    conformance.require_usable()
    criterion, profile = _choose_criterion(factory, env_spec, start_policy, definition, discount)
    mean_length = min(statistics.fmean(profile.lengths or [math.inf]), criterion.max_rollout_steps)
    defaults = HOST_DEFAULTS if factory.jax_env is None else JAX_DEFAULTS
    max_samples, max_steps = _resolve_budgets(config, conformance, defaults.max_steps)
    planned_steps = int(
        min(max_steps, max_samples * mean_length) if config.max_samples is not None else max_steps
    )
    env_count = np.clip(planned_steps / mean_length / EPISODES_PER_ENV, MIN_ENV_COUNT, defaults.max_env_count)
    request = PlacementRequest(
        env_count=int(max(min(env_count, max_samples / MIN_ENV_COUNT), 1)),
        total_steps=planned_steps,
        timing=profile.timing,
        workers=run_config.workers if start_policy.to_stateful_policy().supports_interleaving() else 0,
        step_timeout=run_config.step_timeout,
    )
    limits = _apply_cost_ranges(definition.limits, conformance, env_spec, criterion, declared_ranges)
    with contextlib.closing(factory.create_resettable_env(env_spec, request)) as vector_env:
        simulator = MeteredSimulator(
            vector_env,
            env_spec,
            declared_ranges=declared_ranges,
            max_samples=max_samples,
            max_steps=max_steps if config.rule == "theorem" else planned_steps,
            seeds_episodes=conformance.seed_every_reset,
        )
        # Copies that draw from one global generator would share random numbers between different pairs.
        shares_generator = conformance.uses_global_generators and conformance.is_isolated
        yield SamplingSetup(
            PairedSampler(simulator, criterion, limits, seed=config.seed, shares_seeds=not shares_generator),
            planned_steps,
            dependence_reason=_find_env_dependence(conformance),
        )


def _choose_criterion(
    factory: EnvFactory, env_spec: EnvSpec, policy: Mixture, definition: RunDefinition, discount: float | None
) -> tuple[Criterion, EnvProfile]:
    """A task whose episodes never end has no episode return, so it gets the default discount."""
    limits, limit_discount = (
        definition.limits,
        definition.algorithm.limit_discount if discount is None else discount,
    )
    time_limit = min(filter(None, (env_spec.max_episode_steps, factory.declared_length)), default=None)
    discounted_steps = get_truncation_steps(limit_discount, TAIL_WEIGHT)
    is_all_discounted = discount is not None and all(x.is_discounted for x in get_constraints(limits))
    probe_length = time_limit
    if is_all_discounted:
        probe_length = min(time_limit or discounted_steps, discounted_steps)
        env_spec = dataclasses.replace(env_spec, max_episode_steps=probe_length)
    rng = np.random.default_rng([definition.run_config.seed, 0, 2])
    profile = profile_env(
        factory,
        env_spec,
        policy.to_stateful_policy(),
        limits,
        probe_length,
        definition.run_config,
        rng,
        is_evaluation=False,
    )
    if probe_length:
        episode_length = max_rollout_steps = probe_length
    elif profile.lengths:
        episode_length = max(profile.lengths)
        max_rollout_steps = max(MAX_LENGTH_RATIO * episode_length, MIN_MAX_ROLLOUT_STEPS)
    else:
        refuse_episodic_limits(factory.name, limits, profile.steps, can_restart=True)
        discount, episode_length, max_rollout_steps = limit_discount, discounted_steps, discounted_steps
    criterion = Criterion(
        discount=discount,
        limit_discount=limit_discount,
        episode_length=episode_length,
        max_rollout_steps=max_rollout_steps,
        has_time_limit=max_rollout_steps == time_limit,
    )
    return criterion, profile


def _apply_cost_ranges(
    limits: Limits,
    conformance: Conformance,
    env_spec: EnvSpec,
    criterion: Criterion,
    declared_ranges: Float[np.ndarray, "2 K"],
) -> Limits:
    """Fill in each limit's `bounds` from `cost_range`, or else from the environment's `cost_ranges`."""
    computed_names = env_spec.signals.computed_names
    ranges = {name: x for name, x in conformance.cost_ranges.items() if name not in computed_names}
    for name, (low, high) in zip(get_cost_names(limits), declared_ranges.T[1:].tolist(), strict=True):
        ranges |= {} if math.isnan(low) else {name: (low, high)}
    filled: Limits = {}
    for name, limit in limits.items():
        # A discounted sum includes the worst case of the steps after a truncation.
        has_tail = limit.constraint.is_discounted and not criterion.has_time_limit
        max_length = None if has_tail else criterion.max_rollout_steps
        filled |= apply_known_ranges({name: limit}, ranges, max_length, criterion.limit_discount)
    return filled


def _resolve_budgets(config: CPIConfig, conformance: Conformance, default_steps: int) -> tuple[float, float]:
    """Return the maximum numbers of restarts and of steps."""
    if config.max_samples is not None:
        return config.max_samples, config.max_steps or math.inf
    if config.max_steps:
        return math.inf, config.max_steps
    steps = default_steps * (FIXED_EPSILON_BUDGET_MULTIPLIER if config.epsilon else 1)
    if conformance.supports_random_access and (period := conformance.requirements.period):
        return 2 * steps // period, steps  # a restart skips half a period of resets on average
    return math.inf, steps


def _find_env_dependence(conformance: Conformance) -> str | None:
    if conformance.has_stateful_reward:
        return "A wrapper's rewards depend on earlier episodes. Remove that wrapper."
    requirements = conformance.requirements
    is_ordered = requirements.is_sequence and (
        conformance.instances_differ or not conformance.supports_random_access
    )
    if not requirements.invalid_reason and (is_ordered or requirements.first_episodes_only):
        return (
            "An episode depends on those before it, and resets alone do not reach a random one. Draw each "
            "episode's conditions from `self.np_random` in `reset`."
        )
    return requirements.invalid_reason


def get_signal_ranges(
    env: object, limits: Limits, config: CPIConfig, cost_range: Mapping[str, tuple[float, float]] | None
) -> Float[np.ndarray, "2 K"]:
    """Return each signal's minimum and maximum at one step, or NaN where they are not declared."""
    cost_names = get_cost_names(limits)
    if isinstance(env, FiniteCMDP):
        get_limited_signals(env, limits)  # validates the limits' names
        signals = env.get_transition_signals()[[0, *(1 + env.cost_names.index(name) for name in cost_names)]]
        config.validate_rewards(signals[0])
        signals[0] *= -1 if env.minimise else 1
        return np.array([signals.min(axis=1), signals.max(axis=1)])
    cost_ranges = validate_value("cost_range", cost_range or {}, dict[str, tuple[float, float]])
    for name, (low, high) in cost_ranges.items():
        if name not in cost_names:
            raise make_unknown_name_error("limited cost in cost_range", name, cost_names)
        if low > high:
            raise BadInput(f"cost_range[{name!r}]=({low:g}, {high:g}) must be (lowest, highest).")
    ranges = [config.reward_range, *map(cost_ranges.get, cost_names)]
    return np.transpose([bounds or (math.nan, math.nan) for bounds in ranges]).astype(float)
