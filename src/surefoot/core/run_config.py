"""The config of a run. A default of `None` is resolved from the task."""

from dataclasses import dataclass
from typing import Annotated

import msgspec

from surefoot.core.validation import (
    NonNegativeInt,
    OpenUnitFloat,
    PositiveFloat,
    PositiveInt,
    ValidatedConfig,
)


@dataclass(frozen=True, kw_only=True)
class RunConfig(ValidatedConfig):
    """The settings of a run, besides its environment, limits and algorithm.

    Attributes:
        steps: Environment steps of training, rounded up to a whole update.
        time_limit: Seconds within which a call of `train` or `resume` ends, with its evaluation.
        deterministic: Whether the limits are held for, and the result is, the policy without action noise.
        seed: Determines the whole run on one machine.
        batch_size: Steps per update, rounded down to a multiple of `num_envs`.
        num_envs: Copies of the environment.
        workers: Worker processes for Python environments.
        step_timeout: Seconds after which a step of a Python environment counts as failed.
        max_episode_steps: Truncates episodes at this length.
        history: The number of recent observations and actions that the policy receives.
        use_action_mask: Whether `info["action_mask"]` restricts the actions.
        evaluation_steps: Environment steps of the final evaluation.
        confidence: The confidence level of the certificate.
        log_info: Keys of `info` whose totals are logged.
        log_all_episodes: Whether `episodes.csv` gets every episode, and not a sample once it has 10 MB.
        tensorboard: Whether TensorBoard event files are written.
        devices: The number of devices over which the run is sharded.
    """

    steps: PositiveInt = 10_000_000
    time_limit: PositiveFloat | None = None
    deterministic: bool = False
    seed: Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)] = 0
    batch_size: PositiveInt | None = None
    num_envs: Annotated[int, msgspec.Meta(ge=1, le=2**20)] | None = None
    workers: NonNegativeInt | None = None
    step_timeout: PositiveFloat | None = None
    max_episode_steps: PositiveInt | None = None
    history: Annotated[int, msgspec.Meta(ge=1, le=256)] | None = None
    use_action_mask: bool = False
    evaluation_steps: PositiveInt | None = None
    confidence: OpenUnitFloat = 0.95
    log_info: tuple[str, ...] = ()
    log_all_episodes: bool = False
    tensorboard: bool = False
    devices: PositiveInt | None = None
