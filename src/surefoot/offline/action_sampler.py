"""Sampling one action at a time from any form of policy, together with its probability."""

import math
from typing import NamedTuple

import numpy as np

from surefoot.core.action_spec import ActionSpec
from surefoot.core.errors import BadInput
from surefoot.core.observation_spec import ObservationSpec
from surefoot.core.validation import validate_distributions
from surefoot.offline.action_models import get_affine_map, to_mixture_policy
from surefoot.offline.dither import Dither
from surefoot.offline.log_spaces import count_joint_actions
from surefoot.policies.base import Policy
from surefoot.policies.controllers import Controller, ControllerPool
from surefoot.policies.mixture import Mixture, create_uniform_policy, to_mixture
from surefoot.policies.neural import NetworkPolicy

_LOG_TWO_PI = math.log(2 * math.pi)


class SampledAction(NamedTuple):
    """An element of the action space, its flat value before clipping, and its probability or else NaN."""

    action: np.ndarray
    logged_action: np.ndarray
    probability: float


class ActionSampler:
    """Draws the actions of `policy` for the given spaces, with the random numbers of `rng`."""

    def __init__(
        self, policy: object, observations: ObservationSpec, actions: ActionSpec, rng: np.random.Generator
    ) -> None:
        if not callable(policy):
            policy = to_mixture("The policy", policy, create_uniform_policy(observations, actions))
        if isinstance(policy, Dither) and not actions.is_continuous:
            raise BadInput("Dither is for a Box action space.")
        if isinstance(policy, Policy) and not (actions.is_continuous or policy.memory_size):
            policy = to_mixture_policy(policy)
        self._policy, self._actions, self._rng = policy, actions, rng
        self._bounds = np.array(actions.low), np.array(actions.high)
        if isinstance(policy, Dither):
            self._dither_std = policy.get_std(actions.size)
        if not isinstance(policy, Policy):
            self._pool = ControllerPool(
                Controller(policy.controller if isinstance(policy, Dither) else policy)
            )

    def reset(self) -> None:
        if isinstance(self._policy, Policy):
            self._policy.reset()
        else:
            self._pool.start_episodes([0])

    def sample_action(self, obs: object) -> SampledAction:
        policy, spec = self._policy, self._actions
        if isinstance(policy, Policy):
            return self._sample_policy(policy, obs)
        output = self._pool.compute_actions([0], [obs])[0]
        if not spec.is_continuous and np.size(output) != spec.size:  # type: ignore[arg-type]
            shape = (count_joint_actions(spec),)
            return self._sample_categorical(
                validate_distributions("The policy's probabilities", output, shape)
            )
        action = spec.validate_actions([output])[0]
        if isinstance(policy, Dither):
            return self._sample_gaussian(action.ravel().astype(float), self._dither_std)
        return SampledAction(action, action.ravel(), math.nan)

    def _sample_policy(self, policy: Policy, obs: object) -> SampledAction:
        spec = self._actions
        if isinstance(policy, Mixture) and not spec.is_continuous:
            probabilities = policy.probabilities(obs)
            if policy.has_function_component:
                policy.act(obs)  # advances its controllers
            return self._sample_categorical(probabilities)
        if isinstance(policy, NetworkPolicy) and not (policy.deterministic or policy.memory_size):
            packed = policy.observations.pack(
                [np.asarray(x.extract(obs))[None] for x in policy.observations.leaves]
            )
            mean, log_std = np.split(np.asarray(policy.compute_distributions(packed, None)[0], float), 2)
            center, scale = get_affine_map(spec)
            return self._sample_gaussian(center + scale * mean, scale * np.exp(log_std))
        draw = self._rng.standard_normal if spec.is_continuous else self._rng.gumbel
        action = policy.act(obs, noise=None if policy.deterministic else draw(size=policy.noise_size))
        return SampledAction(action, np.ravel(action), math.nan)

    def _sample_categorical(self, probabilities: np.ndarray) -> SampledAction:
        index = (probabilities / self._rng.exponential(size=len(probabilities))).argmax()
        action = self._actions.decode(np.array([np.unravel_index(index, self._actions.category_counts)]))[0]
        return SampledAction(action, np.ravel(action), float(probabilities[index]))

    def _sample_gaussian(self, mean: np.ndarray, std: np.ndarray) -> SampledAction:
        noise, (low, high) = self._rng.standard_normal(len(mean)), self._bounds
        unclipped, spec = mean + std * noise, self._actions
        action = np.minimum(np.maximum(unclipped, low), high).astype(spec.dtype).reshape(spec.shape)
        density = np.exp(-0.5 * (noise @ noise + len(noise) * _LOG_TWO_PI) - np.log(std).sum())
        return SampledAction(action, unclipped, float(density))
