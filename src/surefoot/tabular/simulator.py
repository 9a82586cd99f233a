"""A finite model as a JAX environment whose expected episode sums equal the model's values."""

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from surefoot.tabular.model import FiniteCMDP

#: The state index and the number of elapsed steps.
type SimulatorState = tuple[Int[Array, ""], Int[Array, ""]]
#: The state index; with a horizon, the state index and the number of elapsed steps.
type Observation = Int[Array, ""] | Int[Array, " 2"]
#: The action mask and, after a step, each cost.
type Info = dict[str, Array]


def get_spaces(model: FiniteCMDP) -> tuple[spaces.Space, spaces.Space]:
    """Return the observation space and the action space of the model's simulator."""
    if model.horizon:
        return spaces.MultiDiscrete([model.states, model.horizon + 1]), spaces.Discrete(model.actions)
    return spaces.Discrete(model.states), spaces.Discrete(model.actions)


class Simulator:
    """Samples a model. An episode terminates in a terminal state or at the horizon.

    Args:
        model: The model. Its reward is negated if it is minimised.
        discounting: Whether each step also terminates with probability 1 − discount (geometric
            termination). Otherwise the caller applies the discount.
    """

    def __init__(self, model: FiniteCMDP, discounting: bool = True) -> None:
        self._continuation_probability = model.discount if discounting else 1.0
        self._model, matrix = model, model.choice_transitions
        self.observation_space, self.action_space = get_spaces(model)
        if model.horizon and model.discount == 1 and not model.terminal.any():
            self.max_episode_steps = model.horizon
        prefix_sums, row_lengths = np.append(0, np.cumsum(matrix.data)), np.diff(matrix.indptr)
        self._row_cdf = prefix_sums[1:] - np.repeat(prefix_sums[matrix.indptr[:-1]], row_lengths)
        self._bisection_steps = int(row_lengths.max() - 1).bit_length()
        self._signals = model.get_transition_signals().T
        self._signals[:, 0] *= -1 if model.minimise else 1
        self.cost_ranges = {
            name: (float(costs.min()), float(costs.max()))
            for name, costs in zip(model.cost_names, self._signals.T[1:], strict=True)
        }

    def reset(self, key: PRNGKeyArray) -> tuple[SimulatorState, Observation, Info]:
        support = np.flatnonzero(self._model.start)
        start_cdf = np.cumsum(self._model.start[support])[:-1]
        index = jnp.searchsorted(start_cdf, jax.random.uniform(key), side="right")
        state = jnp.asarray(support)[index], jnp.array(0)
        return state, self._get_observation(state), self._get_mask_info(state)

    def step(
        self, state: SimulatorState, action: Int[Array, ""], key: PRNGKeyArray
    ) -> tuple[SimulatorState, Observation, Float[Array, ""], Bool[Array, ""], bool, Info]:
        """Sample a transition by inverting its row's CDF, with a binary search of fixed length."""
        model, (transition_sample, termination_sample) = self._model, jax.random.uniform(key, (2,))
        row = jnp.asarray(model.pair_choices)[state[0] * model.actions + action]
        indptr = jnp.asarray(model.choice_transitions.indptr)
        low, high = indptr[row], indptr[row + 1] - 1
        for _ in range(self._bisection_steps):
            middle = (low + high) // 2
            is_above = (transition_sample >= jnp.asarray(self._row_cdf)[middle]) & (low < high)
            low, high = jnp.where(is_above, middle + 1, low), jnp.where(is_above, high, middle)
        state = jnp.asarray(model.choice_transitions.indices)[low], state[1] + 1
        reward, *costs = jnp.asarray(self._signals)[low]
        terminated = jnp.asarray(model.terminal)[state[0]] & (model.criterion != "average")
        terminated |= termination_sample >= self._continuation_probability
        terminated |= state[1] == (model.horizon or -1)
        info = dict(zip(model.cost_names, costs, strict=True)) | self._get_mask_info(state)
        return state, self._get_observation(state), reward, terminated, False, info

    def _get_observation(self, state: SimulatorState) -> Observation:
        return jnp.stack(state) if self._model.horizon else state[0]

    def _get_mask_info(self, state: SimulatorState) -> Info:
        return {"action_mask": jnp.asarray(self._model.available)[state[0]]}
