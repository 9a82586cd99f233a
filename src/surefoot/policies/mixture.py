"""Mixture policies π(a|s) = Σᵢ wᵢ·πᵢ(a|s), which sampled CPI builds. A table is a mixture of one component.

Shapes: N observations, S discrete states, and J joint actions, one for each combination of the values of a
discrete action's A elements.
"""

import copy
import functools
import math
from collections.abc import Iterable, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike, DTypeLike

from surefoot.core.action_spec import ActionSpec
from surefoot.core.errors import BadInput
from surefoot.core.observation_spec import ObservationSpec
from surefoot.core.trajectory import Array
from surefoot.core.validation import to_float_array, validate_distributions
from surefoot.envs.base import ObservationBatch
from surefoot.inference.arrays import get_namespace
from surefoot.inference.policy_file import (
    ComponentKind,
    MixtureSpec,
    StoredComponent,
    StoredMixture,
    StoredNetwork,
)
from surefoot.policies.base import Policy, to_row_indices
from surefoot.policies.box_mixture import normal_to_uniform, sample_box_mixture
from surefoot.policies.controller_policy import unwrap_controller
from surefoot.policies.controllers import Controller, ControllerPool, PolicyFunction
from surefoot.policies.neural import NetworkFactory, NetworkPolicy
from surefoot.policies.parameters import PolicyParameters
from surefoot.policies.protocol import PolicyOutput, StatefulPolicy

if TYPE_CHECKING:
    from jaxtyping import Bool, Float, Int, Shaped

MAX_JOINT_ACTIONS = 4096


class Component(NamedTuple):
    """One policy πᵢ of a mixture.

    | `kind`     | `content`             | πᵢ                                                     |
    |------------|-----------------------|--------------------------------------------------------|
    | "uniform"  | None                  | uniform over the valid actions                         |
    | "table"    | (S, J) probabilities  | the row of the state                                   |
    | "network"  | `NetworkPolicy`       | the network's distribution                             |
    | "greedy"   | `NetworkPolicy`       | the argmax of its J outputs, one for each joint action |
    | "function" | `Controller`          | the action that the user's function returns            |
    """

    kind: ComponentKind
    content: Any = None


class MixtureInputs(NamedTuple):
    """The observations of one step, and each controller's encoded actions for them.

    Computing probabilities from it advances no controller's memory.
    """

    obs: Shaped[np.ndarray, "N D"]
    masks: Bool[np.ndarray, "N C"] | None
    controller_actions: dict[Controller, Int[np.ndarray, "N A"]]

    def select(self, rows: np.ndarray) -> MixtureInputs:
        actions = {controller: x[rows] for controller, x in self.controller_actions.items()}
        return MixtureInputs(self.obs[rows], None if self.masks is None else self.masks[rows], actions)


class ControllerStates:
    """The memory of every controller in `mixtures`, in each of several environments.

    A controller receives every observation of its episode once, whichever component selects the action.
    """

    def __init__(self, mixtures: Sequence[Mixture]) -> None:
        controllers = dict.fromkeys(x for mixture in mixtures for x in mixture.controllers)
        self._pools, self._actions = [*map(ControllerPool, controllers)], mixtures[0].actions

    def copy(self) -> ControllerStates:
        duplicate = copy.copy(self)
        duplicate._pools = [pool.copy() for pool in self._pools]
        return duplicate

    def start_episodes(self, indices: Sequence[int]) -> None:
        for pool in self._pools:
            pool.start_episodes(indices)

    def supports_interleaving(self) -> bool:
        """See `StatefulPolicy.supports_interleaving`."""
        for pool in self._pools:
            pool.controller.finish_probe()
        return all(pool.controller.supports_interleaving() for pool in self._pools)

    def advance(self, observations: ObservationBatch, indices: Iterable[int]) -> MixtureInputs:
        """Step the controllers of the environments `indices`, one for each row of `observations`."""
        actions = {}
        for pool in self._pools:
            returned = pool.compute_actions(indices, observations.raw or [])
            actions[pool.controller] = self._actions.encode(self._actions.validate_actions(returned))
        return MixtureInputs(observations.obs, observations.masks, actions)


class Mixture(Policy):
    """A policy that draws one of `components` at every step.

    Args:
        observations: The observation space.
        actions: The action space.
        components: The policies πᵢ.
        weights: The probability wᵢ of each component. None is [1.0].
        seed: The seed of the noise that `act` samples.

    Attributes:
        joint_actions: (J, A): each joint action, encoded. A Box has none.
    """

    def __init__(
        self,
        observations: ObservationSpec,
        actions: ActionSpec,
        components: list[Component],
        weights: list[float] | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(observations, actions, seed)
        self.components, self.weights = components, weights or [1.0]
        if not actions.is_continuous:
            self.joint_actions, self._mask_columns = _enumerate_joint_actions(actions)
        self.reset()

    @staticmethod
    def from_stored(
        stored: StoredMixture,
        seed: int | None = None,
        network: NetworkFactory | None = None,
        start_policy: PolicyFunction | None = None,
    ) -> Mixture:
        """Rebuild a mixture. `network` and `start_policy` supply the user's code, which is not stored."""
        spec, controller = stored.spec, None
        if "function" in spec.kinds:
            if not callable(start_policy):
                raise BadInput("Part of this policy is your own function. Pass the same start_policy= again.")
            controller = Controller(start_policy)
            controller.finish_probe()

        def load_component(kind: ComponentKind, content: StoredComponent) -> Component:
            if isinstance(content, StoredNetwork):
                policy = NetworkPolicy.from_stored(content, network=network if kind == "network" else None)
                return Component(kind, policy)
            return Component(kind, controller if kind == "function" else content)

        components = list(map(load_component, spec.kinds, stored.components, strict=True))
        mixture = Mixture(spec.observations, spec.actions, components, spec.weights, seed)
        return mixture.to_deterministic() if spec.deterministic else mixture

    def to_stored(self) -> StoredMixture:
        kinds = [component.kind for component in self.components]
        spec = MixtureSpec(
            self.observations, self.actions, kinds, [*map(float, self.weights)], self.deterministic
        )
        return StoredMixture(spec, list(map(_to_stored_component, self.components)))

    def to_stateful_policy(self, deterministic: bool = False) -> StatefulPolicy:
        return MixturePolicy(self, deterministic or self.deterministic)

    def reset(self, rows: Sequence[int] | np.ndarray | None = None) -> None:
        if rows is None:
            self._states = ControllerStates([self])
        else:
            self._states.start_episodes(to_row_indices(rows))

    @property
    def controllers(self) -> list[Controller]:
        return [component.content for component in self.components if component.kind == "function"]

    @property
    def has_function_component(self) -> bool:
        return bool(self.controllers)

    @property
    def noise_size(self) -> int:
        return self.actions.size + 1 if self.actions.is_continuous else len(self.joint_actions)

    def probabilities(self, obs: Any, mask: ArrayLike | None = None) -> Float[np.ndarray, "*N J"]:
        """Return π(·|obs) for one observation or a batch, without advancing any controller's memory.

        `obs` and `mask` are those of `act`.
        """
        if self.actions.is_continuous:
            raise BadInput("probabilities() needs discrete actions, not a Box.")
        observations, is_batched = self._parse_observations(obs, mask)
        inputs = self._states.copy().advance(observations, range(len(observations.obs)))
        probabilities = self.compute_probabilities(inputs)
        return probabilities if is_batched else probabilities[0]

    def compute_probabilities(
        self, inputs: ObservationBatch | MixtureInputs, xp: ModuleType = np
    ) -> Float[Array, "N J"]:
        """Return Σᵢ wᵢ·πᵢ, computed with `xp`, which is `numpy` or `jax.numpy`.

        A mixture with a controller requires the `MixtureInputs` that `ControllerStates.advance` returns.
        """
        joint_mask = self.get_joint_action_mask(inputs)
        probabilities = sum(
            weight * self._compute_component_probabilities(component, inputs, joint_mask, xp)
            for weight, component in zip(self.weights, self.components, strict=True)
        )
        return _to_one_hot_argmax(probabilities) if self.deterministic else probabilities

    def get_joint_action_mask(self, inputs: ObservationBatch | MixtureInputs) -> Bool[Array, "N J"]:
        """Return the mask of the joint actions: those whose elements are all valid."""
        if inputs.masks is None:
            return np.ones((len(inputs.obs), self.noise_size), bool)
        return inputs.masks[:, self._mask_columns].all(axis=-1)

    def trace_step(
        self,
        packed: Float[Array, "N D"],
        masks: Bool[Array, "N C"] | None,
        noise: Float[Array, "N Z"] | None,
        memory: None,
    ) -> tuple[Shaped[Array, "N A"], None]:
        noise = np.zeros((len(packed), self.noise_size), np.float32) if noise is None else noise
        return self.select_actions(MixtureInputs(packed, masks, {}), noise), None

    def with_component(self, component: Component) -> Mixture:
        """Return a mixture of `component` alone, for the same spaces."""
        return Mixture(self.observations, self.actions, [component], seed=self._seed)

    def mix_with(self, other: Mixture, alpha: float, masked: bool) -> Mixture:
        """Return (1 − alpha)·self + alpha·other, the update of CPI.

        Tables are merged into one unless `masked`, as a mask renormalizes each table separately.
        """
        if self.deterministic or other.deterministic:
            raise BadInput("CPI cannot update the mode of a mixture. Start from the mixture that samples.")
        weights = [(1 - alpha) * x for x in self.weights] + [alpha * x for x in other.weights]
        pairs = [pair for pair in zip(weights, self.components + other.components, strict=True) if pair[0]]
        tables = [(weight, component.content) for weight, component in pairs if component.kind == "table"]
        if len(tables) > 1 and not masked:
            total = sum(weight for weight, _ in tables)
            merged = Component("table", sum(weight / total * table for weight, table in tables))
            pairs = [(total, merged), *(pair for pair in pairs if pair[1].kind != "table")]
        weights, components = [weight for weight, _ in pairs], [component for _, component in pairs]
        return Mixture(self.observations, self.actions, components, weights, self._seed)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Float[np.ndarray, "S J"]:
        """Return the table of action probabilities, for a Discrete observation space."""
        if (states := self.list_discrete_observations()) is None:
            raise BadInput("Only a policy for a Discrete observation space is a table.")
        return self.probabilities(states)

    def list_discrete_observations(self) -> Int[np.ndarray, " S"] | None:
        """Return every observation of a Discrete space, or None for any other space."""
        leaf = self.observations.leaves[0]
        if self.observations.state_count is None or leaf.path or leaf.shape:
            return None
        return np.arange(self.observations.state_count) + int(sum(leaf.origin))

    def _sample_actions(
        self, observations: ObservationBatch, noise: Float[np.ndarray, "N J"]
    ) -> Int[np.ndarray, "N A"]:
        return self.select_actions(self._states.advance(observations, range(len(observations.obs))), noise)

    def select_actions(self, inputs: MixtureInputs, noise: Float[Array, "N Z"]) -> Shaped[Array, "N A"]:
        """Return encoded actions. Discrete ones use the Gumbel-max trick: argmax(log π + noise)."""
        xp = get_namespace(inputs.obs)
        if self.actions.is_continuous:
            return self._sample_box_actions(inputs, noise, xp)
        with np.errstate(divide="ignore"):
            logits = xp.log(self.compute_probabilities(inputs, xp))
        return _take_rows(self.joint_actions, (logits + noise).argmax(axis=1), xp)

    def _draw_noise(self, row_count: int) -> Float[np.ndarray, "N J"]:
        return self.draw_noise(self._rng, row_count)

    def draw_noise(self, rng: np.random.Generator, row_count: int) -> Float[np.ndarray, "N Z"]:
        """Return the noise of `select_actions`."""
        draw = rng.standard_normal if self.actions.is_continuous else rng.gumbel
        return draw(size=(row_count, self.noise_size))

    def _sample_box_actions(self, inputs: MixtureInputs, noise: Array, xp: ModuleType) -> Array:
        def sample_component(index: int, noise: Array) -> Array:
            kind, content = self.components[index]
            if kind == "uniform":
                return normal_to_uniform(noise, xp)
            if kind == "function":
                return inputs.controller_actions[content]
            distributions = content.compute_distributions(inputs.obs, None)
            return content.actor.distribution.sample(distributions, noise * (not content.deterministic))

        return sample_box_mixture(self.weights, sample_component, noise, xp)

    def _compute_component_probabilities(
        self,
        component: Component,
        inputs: ObservationBatch | MixtureInputs,
        joint_mask: Bool[Array, "N J"],
        xp: ModuleType,
    ) -> Float[Array, "N J"]:
        """Return πᵢ renormalized over `joint_mask`, or uniform over it where πᵢ has no valid action."""
        kind, content = component
        if kind == "uniform":
            probabilities = joint_mask.astype(float)
        elif kind == "table":
            probabilities = _take_rows(content, self.observations.get_state_indices(inputs.obs), xp)
            if inputs.masks is None:
                return probabilities
        elif kind == "function":
            assert isinstance(inputs, MixtureInputs)
            actions = inputs.controller_actions[content]
            probabilities = (actions[:, None] == self.joint_actions).all(axis=-1).astype(float)
        elif kind == "greedy":
            logits = content.compute_distributions(inputs.obs, None)
            return _to_one_hot_argmax(xp.where(joint_mask, logits, -np.inf))
        else:
            logits = content.compute_distributions(inputs.obs, inputs.masks)
            probabilities = xp.exp(logits[:, self._mask_columns].sum(axis=-1).astype(float))
            if content.deterministic:
                return _to_one_hot_argmax(probabilities)
        probabilities = probabilities * joint_mask
        probabilities = xp.where(probabilities.sum(axis=1, keepdims=True) > 0, probabilities, joint_mask)
        return probabilities / probabilities.sum(axis=1, keepdims=True)


class MixturePolicy(StatefulPolicy[ControllerStates]):
    """Runs `mixture` in a collector. If `deterministic`, it selects the most probable action."""

    def __init__(self, mixture: Mixture, deterministic: bool) -> None:
        self._mixture, self.deterministic = mixture, deterministic
        self.needs_raw_obs, self.sha256 = mixture.has_function_component, mixture.sha256

    def initial_state(self, env_count: int) -> ControllerStates:
        return ControllerStates([self._mixture])

    def step(
        self,
        parameters: PolicyParameters | None,
        state: ControllerStates,
        observations: ObservationBatch,
        rng: np.random.Generator,
    ) -> tuple[PolicyOutput, ControllerStates]:
        """Sample argmax(π / E) with E ~ Exp(1), which is the Gumbel-max trick without logarithms."""
        mixture, obs = self._mixture, observations.obs
        # During a next-step autoreset the observation is the final one, which may be outside the space.
        observations = observations._replace(obs=np.where(mixture.observations.is_valid(obs), obs, 0))
        inputs = state.advance(observations, range(len(obs)))
        if mixture.actions.is_continuous:
            encoded = mixture.select_actions(
                inputs, mixture.draw_noise(rng, len(obs)) * (not self.deterministic)
            )
            return PolicyOutput(mixture.actions.decode(encoded)), state
        probabilities = mixture.compute_probabilities(inputs)
        noise = 1.0 if self.deterministic else rng.exponential(size=probabilities.shape)
        encoded = mixture.joint_actions[(probabilities / noise).argmax(axis=1)]
        return PolicyOutput(mixture.actions.decode(encoded)), state

    def reset_state(self, state: ControllerStates, indices: Sequence[int]) -> ControllerStates:
        state.start_episodes(indices)
        return state

    def supports_interleaving(self) -> bool:
        return ControllerStates([self._mixture]).supports_interleaving()


def to_mixture(name: str, value: object, template: Mixture) -> Mixture:
    """Return `value` as a mixture for the spaces of `template`.

    Args:
        name: The argument's name, for error messages.
        value: A `Policy`, a function, a table of actions (S,) or a table of probabilities (S, J).
        template: Supplies the spaces and the seed.
    """
    value = unwrap_controller(value)
    if isinstance(value, Policy):
        if (value.observations, value.actions) != (template.observations, template.actions):
            raise BadInput(f"{name} is a policy for other observations or actions than this environment's.")
        if isinstance(value, Mixture):
            return value
        if not value.has_memory:  # one with memory is a controller
            return template.with_component(Component("network", value))
    if callable(value):
        return template.with_component(Component("function", Controller(value)))
    if template.actions.is_continuous or not (state_count := template.observations.state_count):
        raise BadInput(f"{name} must be a policy or a function from an observation to an action.")
    table, action_count = to_float_array(name, value), len(template.joint_actions)
    if table.shape == (state_count,):
        table = table[:, None] == np.arange(action_count)
    table = validate_distributions(name, table, (state_count, action_count))
    return template.with_component(Component("table", table))


def create_uniform_policy(observations: ObservationSpec, actions: ActionSpec) -> Mixture:
    return Mixture(observations, actions, [Component("uniform")])


def create_table_policy(table: Float[np.ndarray, "S J"]) -> Mixture:
    """Return the policy of a finite model that has the action probabilities `table`."""
    if table.ndim != 2:
        raise BadInput(
            f"A table of shape {table.shape} is not one row of action probabilities for each state."
        )
    observations = ObservationSpec.from_space(spaces.Discrete(len(table)))
    actions = ActionSpec.from_space(spaces.Discrete(table.shape[1]))
    return Mixture(observations, actions, [Component("table", table)])


def _to_stored_component(component: Component) -> StoredComponent:
    if component.kind in ("uniform", "function"):
        return None
    return component.content if component.kind == "table" else component.content.to_stored()


def _to_one_hot_argmax(scores: Float[Array, "N J"]) -> Float[Array, "N J"]:
    return (scores.argmax(axis=1)[:, None] == np.arange(scores.shape[1])).astype(float)


def _take_rows(table: np.ndarray, indices: Int[Array, " N"], xp: ModuleType) -> Array:
    """Return `table[indices]`. In JAX it is a one-hot product, as the exporter has no dynamic gather."""
    if xp is np:
        return table[indices]
    return (indices[:, None] == np.arange(len(table))).astype(float) @ table.astype(float)


@functools.cache
def _enumerate_joint_actions(actions: ActionSpec) -> tuple[Int[np.ndarray, "J A"], Int[np.ndarray, "J A"]]:
    """Return each joint action, encoded, and the mask column of each of its elements."""
    if actions.continuous_size:
        raise BadInput("CPI takes continuous or discrete actions, but not a space with both. `train` does.")
    if (count := math.prod(actions.category_counts)) > MAX_JOINT_ACTIONS:
        raise BadInput(f"The actions have {count:,} combinations, and CPI takes up to {MAX_JOINT_ACTIONS:,}.")
    joint_actions = np.transpose(np.unravel_index(np.arange(count), actions.category_counts))
    return joint_actions, joint_actions + actions.mask_offsets
