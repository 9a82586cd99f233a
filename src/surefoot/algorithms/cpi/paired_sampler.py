"""Episodes of several policies under common random numbers."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from surefoot.algorithms.cpi.criterion import Criterion
from surefoot.algorithms.cpi.simulator import MeteredSimulator
from surefoot.constraints.limit import Limits, get_constraints, get_signs, to_upper_form
from surefoot.core.trajectory import EpisodeStatistics
from surefoot.envs.base import ObservationBatch
from surefoot.policies.controllers import ControllerPool
from surefoot.policies.mixture import ControllerStates, Mixture

#: From the observations, the indices of their environments and the action noise to the actions.
type _ActionSelector = Callable[[ObservationBatch, list[int], np.ndarray], np.ndarray]


class PairedSampler:
    """Samples episodes that are indexed by a stream and a position in it.

    The environment's seed and the action noise of an episode depend only on that index, so the i-th episodes
    of two policies in one stream are a pair. Every episode has its own seeded reset, so the pairs are
    independent of each other.

    Args:
        simulator: Steps the environments.
        criterion: Defines the return.
        limits: Define the other columns of the statistics, in their upper form.
        seed: With the index, determines every episode.
        shares_seeds: If False, each call draws new seeds. That is for an environment in which equal seeds
            would make different pairs dependent.
    """

    def __init__(
        self,
        simulator: MeteredSimulator,
        criterion: Criterion,
        limits: Limits,
        *,
        seed: int,
        shares_seeds: bool,
    ) -> None:
        self.simulator, self.criterion, self.limits = simulator, criterion, limits
        self._seed, self._shares_seeds = seed, shares_seeds
        self._batch_size, self.truncation_count = simulator.env_count, 0
        self._constraints = get_constraints(limits)
        limit_discounts = [x.get_step_discount(criterion.limit_discount) for x in self._constraints]
        self._discounts = np.array([criterion.step_discount, *limit_discounts])

    def sample_episodes(self, policy: Mixture, stream: int, start: int, stop: int) -> EpisodeStatistics:
        """Return the episodes at the positions from `start` to `stop`. Pairs need equal arguments.

        `truncated` marks those that had not ended after `max_rollout_steps`. A discounted cost includes the
        worst case of the steps after that.

        Raises:
            BudgetExhausted: If they would exceed `max_samples` or `max_steps`.
        """
        simulator = self.simulator
        simulator.require_samples(stop - start)
        if not ControllerStates([policy]).supports_interleaving():
            self._batch_size = 1  # from now on, as the policies of a pair must have the same batches
        batch_size = self._batch_size
        batches = []
        for first in range(start, stop, batch_size):
            nonce = 0 if self._shares_seeds else simulator.sample_count + 1
            rng = np.random.default_rng([self._seed, stream, first, nonce, 1])
            batches.append(self._run_episodes(policy, min(batch_size, stop - first), rng))
        episodes = EpisodeStatistics.concatenate(batches)
        self.truncation_count += int(episodes.truncated.sum())
        values = episodes.values
        for column, constraint in enumerate(self._constraints, start=1):
            if constraint.is_indicator:
                values[:, column] = values[:, column] > constraint.exceedance_threshold
        values = to_upper_form(self.limits, values, first_column=1)
        max_costs = (get_signs(self.limits) * [simulator.low[1:], simulator.high[1:]]).max(axis=0)
        tail_weights = [*map(self.criterion.get_tail_weight, self._discounts[1:])]
        values[episodes.truncated, 1:] += max_costs * tail_weights
        return episodes._replace(values=values)

    def _run_episodes(self, policy: Mixture, count: int, rng: np.random.Generator) -> EpisodeStatistics:
        """Run one episode in each of `count` environments. One that has ended takes no more steps."""
        simulator, select_actions = self.simulator, _create_action_selector(policy)
        episodes = EpisodeStatistics(
            values=np.zeros((count, len(self._discounts))),
            lengths=np.zeros(count, int),
            env_indices=np.arange(count),
            truncated=np.zeros(count, bool),
            failed=np.zeros(count, bool),
        )
        simulator.start_episodes(count, rng)
        active = np.arange(count)
        for time_step in range(self.criterion.max_rollout_steps):
            noise = policy.draw_noise(rng, count)[active] * (not policy.deterministic)
            actions = select_actions(simulator.get_observations(active), active.tolist(), noise)
            signals, episode_ended, failed_rows = simulator.step_envs(active, actions)
            episodes.values[active] += self._discounts**time_step * signals
            episodes.lengths[active] += 1
            episodes.failed[active[failed_rows]] = True
            if not len(active := active[~episode_ended]):
                break
        episodes.truncated[active] = True
        return episodes


def _create_action_selector(policy: Mixture) -> _ActionSelector:
    """A lone controller's Box actions are not clipped, so that it is compared as it runs in service."""
    if policy.actions.is_continuous and [component.kind for component in policy.components] == ["function"]:
        pool = ControllerPool(policy.controllers[0])
        return lambda batch, indices, _: policy.actions.validate_actions(
            pool.compute_actions(indices, batch.raw or [])
        )
    states = ControllerStates([policy])
    return lambda batch, indices, noise: policy.actions.decode(
        policy.select_actions(states.advance(batch, indices), noise)
    )


class EpisodeStream(NamedTuple):
    """One policy's episodes in one stream, in blocks that are sampled on demand."""

    sampler: PairedSampler
    policy: Mixture
    stream: int
    blocks: list[EpisodeStatistics]

    @property
    def episode_count(self) -> int:
        return sum(len(block.lengths) for block in self.blocks)

    @property
    def episodes(self) -> EpisodeStatistics:
        return EpisodeStatistics.concatenate(self.blocks)

    def extend_to(self, count: int) -> EpisodeStatistics:
        """Return the first `count` episodes. Paired streams must be extended to the same counts in turn."""
        if count > self.episode_count:
            self.blocks.append(
                self.sampler.sample_episodes(self.policy, self.stream, self.episode_count, count)
            )
        return self.episodes.select(slice(count))
