"""Rollouts from restarts of a simulator, within a budget. After an episode ends, every signal is 0."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from surefoot.algorithms.cpi.criterion import Criterion, get_truncation_steps
from surefoot.algorithms.cpi.simulator import MeteredSimulator
from surefoot.policies.mixture import ControllerStates, Mixture, MixtureInputs

#: From sampled states, the policy's probabilities there and the rollout indices, to the distribution q.
type ActionProposal = Callable[
    [MixtureInputs, Float[np.ndarray, "N A"], Int[np.ndarray, " N"]], Float[np.ndarray, "N A"]
]

#: The γᵀ at which exploration and probe rollouts are truncated.
EXPLORATION_TAIL_WEIGHT = 0.05
#: One call of `collect_transitions` may use the remaining budget divided by this.
EXPLORATION_BUDGET_DIVISOR = 3
MIN_EXPLORATION_ROLLOUT_COUNT = 8


class Rollouts(NamedTuple):
    returns: Float[np.ndarray, "N K"]  # (1 − γ)·Σγᵗ·signal, from the start or from the proposed action
    failed: Bool[np.ndarray, " N"]  # whether the simulator raised or timed out
    actions: Int[np.ndarray, " N"]  # the proposed action, or -1 if the episode ended before it


class Transitions(NamedTuple):
    """One row per step."""

    obs: Shaped[np.ndarray, "N D"]
    action_masks: Bool[np.ndarray, "N A"]
    probabilities: Float[np.ndarray, "N A"]  # of the behaviour policy
    actions: Int[np.ndarray, " N"]
    signals: Float[np.ndarray, "N K"]
    next_obs: Shaped[np.ndarray, "N D"]
    time_steps: Int[np.ndarray, " N"]
    episode_ended: Bool[np.ndarray, " N"]
    rollout_ended: Bool[np.ndarray, " N"]  # the episode ended, or the horizon was reached

    @classmethod
    def concatenate(cls, batches: Sequence[Transitions]) -> Transitions:
        return cls(*map(np.concatenate, zip(*batches, strict=True)))


class RestartSampler:
    """The restart oracle of CPI, for discrete actions: it resets environments to μ and runs policies.

    Args:
        simulator: Steps the environments.
        criterion: Gives γ, which is its planning discount.
        rng: The source of environment seeds and of actions.

    Attributes:
        mean_rollout_length: The steps per rollout in the latest call of `sample_rollouts`.
    """

    def __init__(self, simulator: MeteredSimulator, criterion: Criterion, rng: np.random.Generator) -> None:
        self.simulator, self.criterion, self._rng = simulator, criterion, rng
        self.discount, self.mean_rollout_length = criterion.planning_discount, criterion.horizon

    def get_horizon(self, tail_weight: float) -> int:
        """Return the smallest T ≥ 1 with γᵀ ≤ `tail_weight`."""
        return get_truncation_steps(self.discount, tail_weight)

    def collect_transitions(self, policy: Mixture, steps: float) -> Transitions:
        """Return whole rollouts of about `steps` steps in all, ordered by rollout and then by time."""
        simulator = self.simulator
        batches: list[Transitions] = []
        horizon = min(self.get_horizon(EXPLORATION_TAIL_WEIGHT), self.criterion.max_rollout_steps)
        last_step = simulator.step_count + min(steps, simulator.remaining_steps / EXPLORATION_BUDGET_DIVISOR)
        last_sample = simulator.sample_count + simulator.remaining_samples / EXPLORATION_BUDGET_DIVISOR
        # The first rollouts measure the length from which the others are counted.
        count = max(int((last_step - simulator.step_count) / (2 * horizon)), MIN_EXPLORATION_ROLLOUT_COUNT)
        for _ in range(2):
            count = int(min(count, last_sample - simulator.sample_count))
            if count < 1 and batches:
                break
            log: list[tuple[Int[np.ndarray, " N"], Transitions]] = []
            self.sample_rollouts(policy, max(count, 1), horizon, transition_log=log)
            rollout_indices, steps_taken = zip(*log, strict=True)
            order = np.argsort(np.concatenate(rollout_indices), kind="stable")
            batches.append(Transitions(*(column[order] for column in Transitions.concatenate(steps_taken))))
            count = int((last_step - simulator.step_count) / self.mean_rollout_length)
        return Transitions.concatenate(batches)

    def sample_rollouts(
        self,
        policy: Mixture,
        count: int,
        horizon: int,
        *,
        action_proposal: ActionProposal | None = None,
        candidate: Mixture | None = None,
        transition_log: list[tuple[Int[np.ndarray, " N"], Transitions]] | None = None,
    ) -> Rollouts:
        """Run `count` rollouts. Each one that starts is completed, as the shortest are a biased sample.

        Args:
            policy: π.
            count: The number of rollouts.
            horizon: The maximum number of steps that a return includes.
            action_proposal: If given, a rollout first rolls in with π for Geometric(1 − γ) − 1 steps, which
                samples s ∼ d. It takes one action from this distribution there, so its return estimates Q.
            candidate: A policy that `action_proposal` evaluates. Its controllers must observe every step.
            transition_log: Receives the rollout indices and the transitions of each vector step.

        Raises:
            BudgetExhausted: If the rollouts would exceed `max_samples` or `max_steps`.
        """
        simulator, discount = self.simulator, self.discount
        simulator.require_samples(count)
        initial_step_count = simulator.step_count
        roll_ins = self._rng.geometric(1 - discount, count) - 1 if action_proposal else np.zeros(count, int)
        rollouts = Rollouts(
            returns=np.zeros((count, simulator.signal_count)),
            failed=np.zeros(count, bool),
            actions=np.full(count, -1),
        )
        # Time steps are negative during the roll-in, so they index the zeros at the end.
        weights = np.append((1 - discount) * discount ** np.arange(horizon), np.zeros(roll_ins.max()))
        env_actions = policy.actions.decode(policy.joint_actions)
        controllers = ControllerStates([policy, candidate or policy])
        started_count = min(count, simulator.env_count if controllers.supports_interleaving() else 1)
        # These three arrays have one row per active environment.
        env_indices, rollout_indices = np.arange(started_count), np.arange(started_count)
        time_steps = -roll_ins[:started_count]
        simulator.start_episodes(started_count, self._rng)
        while len(env_indices):
            inputs = controllers.advance(simulator.get_observations(env_indices), env_indices.tolist())
            probabilities = policy.compute_probabilities(inputs)
            proposal_rows = np.flatnonzero(time_steps == 0) if action_proposal else env_indices[:0]
            if action_proposal and len(proposal_rows):
                probabilities[proposal_rows] = action_proposal(
                    inputs.select(proposal_rows), probabilities[proposal_rows], rollout_indices[proposal_rows]
                )
            actions = self._sample_actions(probabilities)
            rollouts.actions[rollout_indices[proposal_rows]] = actions[proposal_rows]
            signals, episode_ended, failed_rows = simulator.step_envs(env_indices, env_actions[actions])
            rollouts.returns[rollout_indices] += weights[time_steps, None] * signals
            rollout_ended = episode_ended | (time_steps + 1 >= horizon)
            if transition_log is not None:
                transitions = Transitions(
                    obs=inputs.obs,
                    action_masks=policy.get_joint_action_mask(inputs),
                    probabilities=probabilities,
                    actions=actions,
                    signals=signals,
                    next_obs=np.where(
                        episode_ended[:, None], inputs.obs, simulator.get_next_observations(env_indices)
                    ),
                    time_steps=time_steps,
                    episode_ended=episode_ended,
                    rollout_ended=rollout_ended,
                )
                transition_log.append((rollout_indices.copy(), transitions))
            time_steps = time_steps + 1
            if not rollout_ended.any():
                continue
            is_active = ~rollout_ended
            rollouts.failed[rollout_indices[failed_rows]] = True
            reused_rows = np.flatnonzero(rollout_ended)[: count - started_count]
            rollout_indices[reused_rows] = started_count + np.arange(len(reused_rows))
            started_count += len(reused_rows)
            time_steps[reused_rows], is_active[reused_rows] = -roll_ins[rollout_indices[reused_rows]], True
            simulator.restart_envs(env_indices[reused_rows])
            controllers.start_episodes(env_indices[reused_rows].tolist())
            env_indices, rollout_indices = env_indices[is_active], rollout_indices[is_active]
            time_steps = time_steps[is_active]
        self.mean_rollout_length = (simulator.step_count - initial_step_count) / count
        return rollouts

    def _sample_actions(self, probabilities: Float[np.ndarray, "N A"]) -> Int[np.ndarray, " N"]:
        """Inverse transform sampling."""
        cumulative = probabilities.cumsum(axis=1)
        return (cumulative <= self._rng.random((len(cumulative), 1)) * cumulative[:, -1:]).sum(axis=1)
