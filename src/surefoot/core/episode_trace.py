"""The time series of single episodes, which reports plot. They have no part in a verdict."""

from typing import Literal

import msgspec

type SignalRole = Literal["reward", "cost", "action", "observation"]


class SignalTrace(msgspec.Struct, frozen=True):
    """One scalar signal, in the environment's units. A long one keeps the extremes of each block of steps.

    Attributes:
        name: The user's name for it, or else one such as `observation[2]`.
        role: What it is.
        steps: The step of each value, from 1.
        values: The values.
    """

    name: str = msgspec.field(name="name")
    role: SignalRole = msgspec.field(name="role")
    steps: list[int] = msgspec.field(name="steps")
    values: list[float] = msgspec.field(name="values")


class EpisodeTrace(msgspec.Struct, frozen=True):
    """One episode or, in a continuing task, the steps after one reset."""

    total_reward: float = msgspec.field(name="total_reward")
    length: int = msgspec.field(name="length")
    signals: list[SignalTrace] = msgspec.field(name="signals")


class Traces(msgspec.Struct, frozen=True):
    """Two episodes of an evaluation.

    Attributes:
        typical: One whose return is near the median.
        worst: The one with the worst value of `worst_limit`. Among equals it has the lowest return.
        worst_limit: The limit that an episode is furthest beyond, or None if there are no limits.
        episode_count: The number of episodes from which they were chosen.
    """

    typical: EpisodeTrace = msgspec.field(name="typical")
    worst: EpisodeTrace = msgspec.field(name="worst")
    worst_limit: str | None = msgspec.field(name="worst_limit")
    episode_count: int = msgspec.field(name="episode_count")
