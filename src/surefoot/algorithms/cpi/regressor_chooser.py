"""The chooser for a user's regressor: fit the advantages, and distill the greedy policy into a network."""

import copy
import functools
from typing import Protocol

import numpy as np
from jaxtyping import ArrayLike, Float

from surefoot.algorithms import imitation
from surefoot.algorithms.cpi.chooser import (
    Chooser,
    CostTargets,
    add_exploration,
    compute_increments,
    remove_exploration,
)
from surefoot.algorithms.cpi.restart_sampler import RestartSampler, Transitions
from surefoot.constraints.limit import Limits
from surefoot.core.config import AlgorithmConfig
from surefoot.core.errors import BadInput
from surefoot.inference.policy_file import PolicySpec
from surefoot.optimization.minibatch_sgd import Regression
from surefoot.policies.mixture import Component, Mixture
from surefoot.policies.neural import Actor, NetworkPolicy
from surefoot.policies.normalization import ObservationMoments, compute_features
from surefoot.policies.parameters import PolicyParameters

EXPLORATION_RATE = 0.3
GAE_LAMBDA = 0.8
#: The most steps that one fit collects.
MAX_DATASET_ROWS = 50_000
#: Dual ascent changes a multiplier ν by ±step_size·max(ν, MIN_MULTIPLIER_SCALE).
DUAL_STEP_SIZES, MIN_MULTIPLIER_SCALE = np.geomspace(0.7, 0.007, 60), 0.2


class Regressor(Protocol):
    """A regressor with the interface of scikit-learn."""

    def fit(self, features: Float[np.ndarray, "N F"], targets: Float[np.ndarray, " N"], /) -> object: ...

    def predict(self, features: Float[np.ndarray, "N F"], /) -> ArrayLike: ...


class RegressorChooser(Chooser):
    """Fits f ≈ A. It is ε-greedy if E_{s∼d} max_a |A − f| ≤ ε/2, which is not verified.

    Only the distilled network is tested and stored, so nothing is pickled. `template` is any policy for the
    environment's spaces.
    """

    budget_fraction = 0.4

    def __init__(
        self,
        regressor: Regressor,
        sampler: RestartSampler,
        template: Mixture,
        limits: Limits,
        rng: np.random.Generator,
    ) -> None:
        self._regressor, self._sampler, self._template, self._limits = regressor, sampler, template, limits
        spec = PolicySpec(template.observations, template.actions, AlgorithmConfig.hidden_sizes, 1.0, seed=0)
        self._actor = Actor(spec)
        self._regression = Regression(functools.partial(imitation.compute_imitation_loss, self._actor), rng)

    def collect_and_fit(self, policy: Mixture, steps: int) -> None:
        """Fit the advantages of the exploration policy, with one regressor per signal and action."""
        spec = policy.observations
        self._transitions = transitions = self._sampler.collect_transitions(
            add_exploration(policy, EXPLORATION_RATE), min(steps, MAX_DATASET_ROWS)
        )
        self._normalizer = ObservationMoments.empty(spec).update(transitions.obs).to_normalizer(spec)
        features = np.asarray(compute_features(spec, self._normalizer, transitions.obs))
        signals, discount = compute_increments(transitions, self._limits), self._sampler.discount
        returns = _sum_future_values(signals, transitions, discount)
        values = np.transpose([self._fit_and_predict(features, x, features) for x in returns.T])
        next_values = np.where(transitions.rollout_ended[:, None], 0, np.roll(values, -1, axis=0))
        errors = signals + discount * next_values - values
        errors[transitions.rollout_ended & ~transitions.episode_ended] = 0  # the next value is unknown
        advantages = _sum_future_values(errors, transitions, discount * GAE_LAMBDA)
        self._advantages = np.zeros((*signals.shape, policy.noise_size))
        for signal, action in np.ndindex(self._advantages.shape[1:]):
            if (is_taken := transitions.actions == action).any():
                self._advantages[:, signal, action] = self._fit_and_predict(
                    features[is_taken], advantages[is_taken, signal], features
                )

    def propose_candidates(self, policy: Mixture, targets: CostTargets) -> dict[str, Mixture]:
        """Return the network that imitates the greedy policy of the Lagrangian f_reward − ν·f_costs."""
        labels = self._template.joint_actions[self._select_greedy_actions(targets.bounds - targets.measured)]
        weights = self._regression.fit(
            self._actor.initial_parameters.weights,
            self._normalizer,
            (self._transitions.obs, None, labels),
            imitation.GRADIENT_STEPS_PER_ITERATION,
        )
        network = NetworkPolicy(self._actor, PolicyParameters(weights, self._normalizer))
        return {"greedy policy": policy.with_component(Component("network", network.to_deterministic()))}

    def _select_greedy_actions(self, cost_slack: Float[np.ndarray, " C"]) -> np.ndarray:
        """Find ν by sign-based dual ascent, so that each predicted cost change is at most its slack."""
        transitions, advantages = self._transitions, self._advantages
        probabilities = remove_exploration(transitions, EXPLORATION_RATE)
        advantages = advantages - (advantages * probabilities[:, None]).sum(axis=2, keepdims=True)
        scales = advantages.std(axis=(0, 2))
        scales[scales == 0] = 1
        weights = self._sampler.discount**transitions.time_steps / transitions.rollout_ended.sum()
        multipliers, rows = np.zeros(len(cost_slack)), np.arange(len(advantages))
        for step_size in DUAL_STEP_SIZES if len(cost_slack) else [0.0]:
            lagrangian = (np.append(1, -multipliers) / scales) @ advantages
            actions = np.where(transitions.action_masks, lagrangian, -np.inf).argmax(axis=1)
            direction = np.sign(weights @ advantages[rows, 1:, actions] - cost_slack)
            multipliers += step_size * direction * np.maximum(multipliers, MIN_MULTIPLIER_SCALE)
            multipliers = np.maximum(multipliers, 0)
        return actions

    def _fit_and_predict(
        self,
        features: Float[np.ndarray, "N F"],
        targets: Float[np.ndarray, " N"],
        query_features: Float[np.ndarray, "M F"],
    ) -> Float[np.ndarray, " M"]:
        model = copy.deepcopy(self._regressor)
        try:
            model.fit(features, targets)
            predictions = np.asarray(model.predict(query_features), float).reshape(len(query_features))
        except Exception as error:
            raise BadInput(
                f"The regressor given as chooser= raised {type(error).__name__}: {error}"
            ) from error
        if not np.isfinite(predictions).all():
            raise BadInput("The regressor given as chooser= predicted a value that is not finite.")
        return predictions


def _sum_future_values(
    values: Float[np.ndarray, "N K"], transitions: Transitions, discount: float
) -> Float[np.ndarray, "N K"]:
    """Return Σₖ discountᵏ·values[t + k] over the rest of each row's rollout."""
    sums = values.copy()
    for row in np.flatnonzero(~transitions.rollout_ended)[::-1]:
        sums[row] += discount * sums[row + 1]
    return sums
