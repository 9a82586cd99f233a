"""What an environment requires of an evaluation for its episodes to be valid evidence."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class SamplingRequirements:
    """The defaults describe independent, identically distributed episodes in every copy.

    Attributes:
        is_sequence: An episode may depend on how many preceded it, so a prefix is not a random sample.
        period: The number of episodes after which such a sequence repeats, if one was found.
        independent_copies: False if copies may share random numbers. Each round of episodes then supplies
            one sample, from a copy that is chosen at random.
        first_episodes_only: Only the episode after a seeded reset of all copies is a valid sample.
        min_horizon: For a continuing task, the step after a reset that an evaluation must reach.
        invalid_reason: Why no episodes of this environment can show that a limit is met.
    """

    is_sequence: bool = False
    period: int | None = None
    independent_copies: bool = True
    first_episodes_only: bool = False
    min_horizon: int = 0
    invalid_reason: str | None = None
