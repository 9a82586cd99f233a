"""The data that collectors pass to learners and certifiers.

Shapes: T steps, N environments, E episodes, D packed observation entries, C mask entries, A action elements,
I network inputs, and K = 1 + limits signals: the reward, then the cost of each limit.
"""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from jaxtyping import Bool, Float, Int, Shaped

#: A NumPy or a JAX array, for code that accepts both.
Array = Any


class RolloutBatch(NamedTuple):
    """T consecutive steps of N environments. Episodes continue from one batch into the next.

    Attributes:
        obs: The packed observation before the step.
        masks: The valid actions, or None if the environment has no action mask.
        actions: The sampled actions, encoded.
        signals: The reward and the costs.
        terminated: Whether the step reached a terminal state.
        truncated: Whether the episode was truncated at the step.
        valid: False where a vector environment used the step for a reset (next-step autoreset).
        final_obs: The observation after the step. It is set where an episode ends, and in the last row.
        inputs: The network's inputs for `obs`, if the policy has memory.
        final_inputs: The same for `final_obs`.
    """

    obs: Shaped[Array, "T N D"]
    masks: Bool[Array, "T N C"] | None
    actions: Shaped[Array, "T N A"]
    signals: Float[Array, "T N K"]
    terminated: Bool[Array, "T N"]
    truncated: Bool[Array, "T N"]
    valid: Bool[Array, "T N"]
    final_obs: Shaped[Array, "T N D"]
    inputs: Float[Array, "T N I"] | None = None
    final_inputs: Float[Array, "T N I"] | None = None

    def with_inputs_as_observations(self) -> RolloutBatch:
        """Return the batch as a learner observes it: `Actor.observations` describes its `obs`."""
        if self.inputs is None:
            return self
        return self._replace(obs=self.inputs, final_obs=self.final_inputs, inputs=None, final_inputs=None)


class StepAnnotations(NamedTuple):
    """The position of each step of a batch in its episode, and its contribution to each limited quantity.

    Attributes:
        elapsed: The number of earlier steps in the episode.
        totals_before: The episode's undiscounted totals before the step.
        totals_after: The same totals after the step.
        increments: The signals. For a probability limit, the change in the indicator of exceedance.
    """

    elapsed: Int[Array, "T N"]
    totals_before: Float[Array, "T N K"]
    totals_after: Float[Array, "T N K"]
    increments: Float[Array, "T N K"]


class EpisodeStatistics(NamedTuple):
    """Completed episodes or, in a continuing task, segments of consecutive steps.

    Under a trace no shape can depend on a value, so there is padding, whose values and lengths are 0.

    Attributes:
        values: The return, then each limit's total, discounted sum or indicator of exceedance.
        lengths: The number of steps.
        env_indices: The environment that ran the episode.
        truncated: Whether the episode was truncated.
        failed: Whether the simulator raised or timed out, so that `values` covers only part of the episode.
    """

    values: Float[Array, "E K"]
    lengths: Int[Array, " E"]
    env_indices: Int[Array, " E"]
    truncated: Bool[Array, " E"]
    failed: Bool[Array, " E"]

    def select(self, index: np.ndarray | slice) -> EpisodeStatistics:
        return EpisodeStatistics(*(field[index] for field in self))

    def drop_failed(self) -> EpisodeStatistics:
        """`failed` is a NumPy array also under a trace, as a compiled environment has no failures."""
        return self.select(~self.failed) if self.failed.any() else self

    @staticmethod
    def concatenate(batches: list[EpisodeStatistics]) -> EpisodeStatistics:
        return EpisodeStatistics(*map(np.concatenate, zip(*batches, strict=True)))
