"""Whether a run learns with replay, and the shape of its rollouts if it does. Timing plays no part."""

import dataclasses
import math
from collections.abc import Collection

from surefoot.algorithms.defaults import REPLAY_RATIO
from surefoot.core.config import CPO, AlgorithmConfig, ReplayConfig
from surefoot.core.errors import BadInput
from surefoot.core.run_config import RunConfig
from surefoot.envs.factory import EnvFactory
from surefoot.policies.neural import Actor

# With more steps, on-policy updates catch up and take less time.
MAX_REPLAY_STEPS = 1_000_000
# Replay passes over each step about 64 times, which is slow for a larger policy or more discrete actions.
MAX_POLICY_WEIGHTS, MAX_ACTION_OUTPUTS = 30_000, 128
# The settings of `CPO` that replay reads. A change of any other selects on-policy updates.
REPLAY_SETTINGS = frozenset(
    {
        "backtrack_ratio", "backtracks", "caution", "cg_iterations", "critic_hidden_sizes",
        "critic_learning_rate", "damping", "discount", "exploration", "hidden_sizes", "initial_noise",
        "max_kl", "recovery_share", "replay", "replay_ratio",
    }
)  # fmt: skip

BATCH_SIZE, ENV_COUNT = 256, 4
# A plant with few inputs and outputs gains nothing from more gradient steps than this for each of them.
GRADIENT_STEPS_PER_DIMENSION = 7500
MAX_BATCH_MULTIPLIER = 16


def select_learner(
    config: AlgorithmConfig,
    run_config: RunConfig,
    factory: EnvFactory,
    actor: Actor,
    stored_replay: bool | None = None,
) -> tuple[AlgorithmConfig, RunConfig]:
    """Resolve `replay=None`, and give a learner with replay its short rollouts and its `replay_ratio`.

    Args:
        config: The algorithm's settings.
        run_config: The budget, and the user's choices of batch shape.
        factory: The open environment.
        actor: The policy's architecture.
        stored_replay: The choice that a resumed run made at its start, which it keeps.

    Raises:
        BadInput: Replay is requested for a recurrent policy or for mixed actions.
    """
    if isinstance(config, CPO) and config.replay is None:
        if stored_replay is None:
            stored_replay = should_use_replay(config, run_config, actor, factory.jax_env is not None)
        config = dataclasses.replace(config, replay=stored_replay)
    if not config.uses_replay:
        return config, run_config
    assert isinstance(config, ReplayConfig)
    if reason := _find_unsupported_feature(actor):
        raise BadInput(f"Replay does not support {reason}. Use CPO(replay=False).")
    # A long run on a small plant collects more steps for the same gradient steps per update.
    max_gradient_steps = GRADIENT_STEPS_PER_DIMENSION * (
        actor.observations.feature_count + actor.actions.noise_size
    )
    multiplier = min(math.ceil(REPLAY_RATIO * run_config.steps / max_gradient_steps), MAX_BATCH_MULTIPLIER)
    if config.replay_ratio or run_config.time_limit is not None:  # there `steps` is an estimate from timing
        multiplier = 1
    num_envs = (
        run_config.num_envs
        or factory.fixed_env_count
        or min(multiplier * ENV_COUNT, factory.batching.max_env_count)
    )
    batch_size = run_config.batch_size or max(multiplier * BATCH_SIZE, num_envs)
    return (
        dataclasses.replace(
            config, twins=False, replay_ratio=config.replay_ratio or REPLAY_RATIO / multiplier
        ),
        dataclasses.replace(run_config, num_envs=num_envs, batch_size=batch_size),
    )


def should_use_replay(config: CPO, run_config: RunConfig, actor: Actor, is_compiled: bool) -> bool:
    """Return the choice for `replay=None`: replay where steps are scarce and the networks are small."""
    changed_settings = {name for name, value in vars(config).items() if value != getattr(CPO(), name)}
    # Under a time limit `steps` is an estimate from timing, so it must not decide.
    return (
        not is_compiled
        and (run_config.steps <= MAX_REPLAY_STEPS or run_config.time_limit is not None)
        and changed_settings <= REPLAY_SETTINGS
        and run_config.batch_size is None
        and not _find_unsupported_feature(actor)
        and all(leaf.kind != "image" for leaf in actor.observations.leaves)
        and actor.initial_parameters.weights.size <= MAX_POLICY_WEIGHTS
        and actor.actions.noise_size <= MAX_ACTION_OUTPUTS
    )


def select_sweep_learner(config: AlgorithmConfig, varied_names: Collection[str]) -> AlgorithmConfig:
    """Select on-policy updates for every run of a sweep that varies a setting which replay does not read.

    Otherwise the run with that setting's default value alone would learn with replay.
    """
    if isinstance(config, CPO) and config.replay is None:
        on_policy_names = {*vars(config), "batch_size"} - REPLAY_SETTINGS
        if not on_policy_names.isdisjoint(varied_names):
            return dataclasses.replace(config, replay=False)
    return config


def _find_unsupported_feature(actor: Actor) -> str | None:
    if actor.spec.recurrent_size:
        return "recurrent=True (history= gives the policy a memory too)"
    return (
        "an action space with both continuous and discrete parts" if actor.actions.space == "hybrid" else None
    )
