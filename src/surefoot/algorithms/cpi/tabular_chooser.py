"""The chooser for discrete observations: certainty-equivalence planning in the empirical model."""

from collections.abc import Iterable

import numpy as np
from jaxtyping import Float, Shaped
from scipy import sparse

from surefoot.algorithms.cpi.chooser import (
    Chooser,
    CostTargets,
    add_exploration,
    compute_increments,
    remove_exploration,
)
from surefoot.algorithms.cpi.restart_sampler import RestartSampler, Transitions
from surefoot.constraints.limit import Limits
from surefoot.core.errors import Infeasible
from surefoot.envs.base import ObservationBatch
from surefoot.policies.mixture import Component, Mixture
from surefoot.tabular.advantages import PolicyEvaluator
from surefoot.tabular.model import FiniteCMDP
from surefoot.tabular.policy_evaluation import compute_state_values
from surefoot.tabular.solvers.solve import solve

#: The batches per round: the first follows the current policy, and the others follow optimistic plans.
EXPLORATION_BATCH_COUNT = 4
#: The probability of a uniformly random action during exploration.
EXPLORATION_RATE = 0.2
#: Added to the probability of each valid action, so that every row of a policy can be normalised.
PROBABILITY_FLOOR = 1e-12
#: The weight of the reward against the costs in the plan of least cost, relative to their ranges.
TIE_BREAKING_WEIGHT = 1e-4


class TabularChooser(Chooser):
    """Counts transitions. The model's last state is terminal, for an ended episode.

    `template` is any policy for the environment's spaces.
    """

    budget_fraction, converges_to_greedy = 0.3, True

    def __init__(self, sampler: RestartSampler, template: Mixture, limits: Limits) -> None:
        self._sampler, self._template, self._spec = sampler, template, template.observations
        self._shape = state_count, action_count = (self._spec.state_count or 0) + 1, template.noise_size
        self._transition_counts = sparse.csr_array((state_count * action_count, state_count))
        self._limits, self._signal_sums = limits, np.zeros((1 + len(limits), state_count * action_count))
        self._low, self._high = np.zeros((2, 1 + len(limits)))  # of the increments
        self._start_counts, self._values = np.zeros(state_count), np.zeros(state_count)
        self._action_masks = np.ones(self._shape, bool)
        self._observed_policy = np.full(self._shape, 1 / action_count)  # π, in the states that it visited
        self._cost_bounds = np.zeros(0)  # of the last plan
        self._all_obs = self._spec.list_states()

    def collect_and_fit(self, policy: Mixture, steps: int) -> None:
        """Follow `policy`, then policies that are optimal with the count-based bonus R/√(1 + n(s, a)).

        After the first optimistic batch, the bonus is divided by the effective horizon.
        """
        sampler = self._sampler
        for batch_index in range(EXPLORATION_BATCH_COUNT):
            behavior_policy = policy
            if batch_index:
                bonus = (sampler.simulator.reward_width or 1) / np.sqrt(1 + self._visit_counts)
                bonus /= 1 if batch_index == 1 else sampler.criterion.horizon
                untried_signals = np.append(sampler.simulator.high[0], self._low[1:])
                model = self._build_model(untried_signals, bonus)
                # The last batch explores the plan within the limits, which may be far from the others.
                bounds = self._cost_bounds if batch_index == EXPLORATION_BATCH_COUNT - 1 else np.zeros(0)
                behavior_policy = self._to_mixture(self._plan(model, bounds))
            behavior_policy = add_exploration(behavior_policy, EXPLORATION_RATE)
            transitions = sampler.collect_transitions(behavior_policy, steps / EXPLORATION_BATCH_COUNT)
            self._update_counts(transitions)
            if not batch_index:
                states = self._spec.get_state_indices(transitions.obs)
                self._observed_policy[states] = np.maximum(
                    remove_exploration(transitions, EXPLORATION_RATE), 0
                )

    def propose_candidates(self, policy: Mixture, targets: CostTargets) -> dict[str, Mixture]:
        """Plan pessimistically: an untried action has the lowest reward and the highest costs."""
        simulator, masks = self._sampler.simulator, self._action_masks
        model = self._build_model(np.append(simulator.low[0], self._high[1:]))
        current = self._observed_policy.copy()
        if not policy.has_function_component and not simulator.env_spec.uses_masks:
            current[:-1] = policy.compute_probabilities(ObservationBatch(self._all_obs, None))
        current = current * masks + PROBABILITY_FLOOR * masks
        current /= current.sum(axis=1, keepdims=True)
        totals, advantages, _ = PolicyEvaluator(model, model.signals)(current)
        self._values = (1 - model.discount) * compute_state_values(model, current, model.signals[:1])[0]
        self._cost_bounds = targets.bounds + targets.has_other_discount * (totals[1:] - targets.measured)
        plans = {"model's optimum": self._plan(model, self._cost_bounds)}
        if not self._limits:
            greedy_actions = np.where(masks, advantages[0], -np.inf).argmax(axis=1)
            plans = {"greedy policy": np.eye(self._shape[1])[greedy_actions]} | plans
        is_visited = self._visit_counts.reshape(self._shape).any(axis=1, keepdims=True)
        return {name: self._to_mixture(np.where(is_visited, plan, current)) for name, plan in plans.items()}

    def predict_values(self, obs: Shaped[np.ndarray, "N D"]) -> Float[np.ndarray, " N"]:
        return self._values[self._spec.get_state_indices(obs)]

    @property
    def _visit_counts(self) -> Float[np.ndarray, " S*A"]:
        return self._transition_counts.sum(axis=1)

    def _plan(self, model: FiniteCMDP, cost_bounds: Iterable[float]) -> Float[np.ndarray, "S A"]:
        """Return the optimal policy within `cost_bounds`, or else the one of least total scaled cost."""
        try:
            solution = solve(model, dict(zip(model.cost_names, cost_bounds, strict=False)))
        except Infeasible:
            scales = np.where(self._high > self._low, self._high - self._low, 1)
            weights = np.append(TIE_BREAKING_WEIGHT, -np.ones(len(self._limits))) / scales
            solution = solve(
                model.with_objective((weights @ model.signals).reshape(self._shape), minimise=False)
            )
        return model.validate_policy(solution.policy)

    def _update_counts(self, transitions: Transitions) -> None:
        (state_count, action_count), spec = self._shape, self._spec
        states = spec.get_state_indices(transitions.obs)
        is_valid = transitions.episode_ended | spec.is_valid(transitions.next_obs).all(axis=1)
        next_states = spec.get_state_indices(
            np.where(is_valid[:, None], transitions.next_obs, transitions.obs)
        )
        next_states = np.where(transitions.episode_ended, state_count - 1, next_states)
        pairs, shape = states * action_count + transitions.actions, self._transition_counts.shape
        self._transition_counts += sparse.csr_array((np.ones(len(pairs)), (pairs, next_states)), shape)
        increments = compute_increments(transitions, self._limits)
        self._signal_sums += [np.bincount(pairs, signal, shape[0]) for signal in increments.T]
        self._low = np.minimum(self._low, increments.min(axis=0))
        self._high = np.maximum(self._high, increments.max(axis=0))
        self._start_counts += np.bincount(states[transitions.time_steps == 0], minlength=state_count)
        self._action_masks[states] = transitions.action_masks

    def _build_model(
        self, untried_signals: Float[np.ndarray, " K"], reward_bonus: Float[np.ndarray, " S*A"] | float = 0.0
    ) -> FiniteCMDP:
        """Return the maximum-likelihood model. An untried action is a self-loop with `untried_signals`."""
        counts, (state_count, action_count) = self._visit_counts, self._shape
        untried = np.flatnonzero(counts == 0)
        self_loops = sparse.csr_array(
            (np.ones(len(untried)), (untried, untried // action_count)), self._transition_counts.shape
        )
        transitions = sparse.diags_array(1 / np.maximum(counts, 1)) @ self._transition_counts + self_loops
        signals = np.where(counts > 0, self._signal_sums / np.maximum(counts, 1), untried_signals[:, None])
        signals[0] += reward_bonus
        rewards, *costs = signals.reshape(-1, state_count, action_count)
        return FiniteCMDP(
            transitions,
            rewards,
            costs={str(index): cost for index, cost in enumerate(costs)},
            discount=self._sampler.discount,
            start=self._start_counts / self._start_counts.sum(),
            terminal=[state_count - 1],
            available=self._action_masks,
        )

    def _to_mixture(self, table: Float[np.ndarray, "S A"]) -> Mixture:
        return self._template.with_component(Component("table", table[:-1]))
