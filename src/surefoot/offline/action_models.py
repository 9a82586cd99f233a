"""Conversion of the forms in which users pass a policy to its distribution at each logged step."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import numpy as np
from gymnasium import spaces

from surefoot.core.action_spec import ActionSpec
from surefoot.core.errors import BadInput
from surefoot.core.observation_spec import ObservationSpec
from surefoot.core.validation import to_float_array, validate_distributions
from surefoot.envs.base import ObservationBatch
from surefoot.offline.dataset import Batch, Dataset
from surefoot.offline.distributions import ActionModel, CategoricalSteps, GaussianSteps
from surefoot.offline.dither import Dither
from surefoot.offline.log_spaces import count_joint_actions, nest_leaves, to_joint_indices
from surefoot.policies.base import Policy
from surefoot.policies.controllers import Controller, ControllerPool, PolicyFunction
from surefoot.policies.mixture import Component, ControllerStates, Mixture
from surefoot.policies.neural import NetworkPolicy

if TYPE_CHECKING:
    from jaxtyping import Float

#: A larger table is replaced by a network.
MAX_TABLE_ENTRIES = 2_000_000
#: A function's probabilities at every row are kept up to this many entries, and otherwise recomputed.
MAX_CACHED_ENTRIES = 2**24
_ROWS_PER_BLOCK = 4096

#: Calls a user's function at each step of a batch.
type OutputSource = Callable[[Batch], Float[np.ndarray, "N X"]]


def is_tabular(data: Dataset) -> bool:
    state_count, actions = data.observation_spec.state_count, data.action_spec
    return bool(
        state_count
        and not actions.is_continuous
        and state_count * count_joint_actions(actions) <= MAX_TABLE_ENTRIES
    )


def adopt_policy_spaces(data: Dataset, policy: object) -> Dataset:
    """Return `data` in the spaces of `policy`, which can have states and actions that were never logged."""
    if isinstance(policy, Policy):
        return data.with_specs(policy.observations, policy.actions)
    if isinstance(policy, Dither) and not (data.action_spec.is_continuous or data.has_action_space):
        raise BadInput("Dither is for continuous actions, but the log's are integers. Give its action_space.")
    if policy is None or callable(policy):
        return data
    table = to_float_array("A policy that is not a function", policy)
    observations, actions = data.observation_spec, data.action_spec
    if table.ndim not in (1, 2) or not table.size:
        raise BadInput(f"A table must have the shape (states,) or (states, actions), not {table.shape}.")
    if observations.size == 1 and not observations.leaves[0].origin:
        observations = ObservationSpec.from_space(spaces.Discrete(len(table)))
    if actions.size == 1 and not data.has_action_space and (actions.is_continuous or not actions.low[0]):
        highest = np.nan_to_num(max(table.max(), data.actions.max()))
        actions = ActionSpec.from_space(
            spaces.Discrete(table.shape[1] if table.ndim == 2 else int(highest) + 1)
        )
    return data.with_specs(observations, actions)


def create_action_model(
    name: str, policy: object, data: Dataset, deterministic: bool = False
) -> ActionModel | None:
    """Return the model of `policy`, or None if its actions are continuous and have no known density.

    Args:
        name: The argument's name, for error messages.
        policy: A `Policy`, a `Dither`, a table, or a function that returns an action or, for discrete
            actions, the probability of each. A function may be random, and may have memory.
        data: The log, in the policy's spaces.
        deterministic: Whether a `Policy` or a table selects its mode.
    """
    if isinstance(policy, Policy):
        return _create_policy_model(name, policy.to_deterministic() if deterministic else policy, data)
    if not callable(policy):
        table = to_policy_table(name, policy, data)
        return create_table_model(np.eye(table.shape[1])[table.argmax(1)] if deterministic else table, data)
    if deterministic:
        raise BadInput("deterministic=True is for a policy. A function is certified as it acts.")
    if not data.action_spec.is_continuous:
        return _create_discrete_function_model(policy, data)
    if not isinstance(policy, Dither):
        return None
    return create_dither_model(
        compute_function_outputs(policy.controller, data), policy.get_std(data.action_spec.size)
    )


def find_table(policy: object, data: Dataset) -> Float[np.ndarray, "S J"] | None:
    """Return the probabilities of `policy` in every state, logged or not, unless it calls a function."""
    if not callable(policy):
        return None if policy is None else to_policy_table("The policy", policy, data)
    if not isinstance(policy, Policy) or policy.has_function_component:
        return None
    return _compute_probabilities(to_mixture_policy(policy), data.observation_spec.list_states())


def to_policy_table(name: str, value: object, data: Dataset) -> Float[np.ndarray, "S J"]:
    if data.action_spec.is_continuous or not (state_count := data.observation_spec.state_count):
        raise BadInput(f"{name} is a table, but the log's observations or actions are not discrete.")
    table, action_count = to_float_array(name, value), count_joint_actions(data.action_spec)
    if table.shape == (state_count,):
        table = table[:, None] == np.arange(action_count)
    return validate_distributions(name, table, (state_count, action_count))


def create_table_model(table: Float[np.ndarray, "S J"], data: Dataset) -> ActionModel:
    return lambda batch: CategoricalSteps(table[data.get_state_indices(batch.rows)])


def create_dither_model(means: Float[np.ndarray, "N A"], std: Float[np.ndarray, " A"]) -> ActionModel:
    return lambda batch: GaussianSteps(means[batch.rows], np.broadcast_to(std, (len(batch.rows), len(std))))


def create_epsilon_greedy_model(greedy: np.ndarray, epsilon: float, action_count: int) -> ActionModel:
    """`greedy` is the index of the controller's action at each of the dataset's rows."""

    def compute_distribution(batch: Batch) -> CategoricalSteps:
        is_greedy = greedy[batch.rows, None] == np.arange(action_count)
        return CategoricalSteps((1 - epsilon) * is_greedy + epsilon / action_count)

    return compute_distribution


def compute_function_outputs(function: PolicyFunction, data: Dataset) -> Float[np.ndarray, "N A"]:
    """Return the continuous action that `function` returns at each step of the log."""
    return _tabulate_outputs(_create_output_source(function, data), data, data.action_spec.size)


def _create_output_source(function: PolicyFunction, data: Dataset) -> OutputSource:
    """The outputs are the actions, or the J probabilities, that `function` returns."""
    pool, spec = ControllerPool(Controller(function)), data.action_spec

    def compute_outputs(batch: Batch) -> Float[np.ndarray, "N X"]:
        returned: list[np.ndarray] = []
        for rows in _iterate_episodes(batch):
            pool.start_episodes([0])
            for obs in _list_raw_observations(data, rows):
                returned.append(np.array(pool.compute_actions([0], [obs])[0]))  # it may reuse its array
            pool.controller.finish_probe()
        if spec.is_continuous or np.size(returned[0]) == spec.size:
            return spec.validate_actions(returned).reshape(len(returned), -1).astype(float)
        shape = (len(returned), count_joint_actions(spec))
        return validate_distributions("The policy's action probabilities", returned, shape)

    return compute_outputs


def _tabulate_outputs(source: OutputSource, data: Dataset, width: int) -> Float[np.ndarray, "N X"]:
    outputs = np.empty((len(data), width))
    for batch in data.iterate_batches(np.arange(data.episode_count), _ROWS_PER_BLOCK):
        if (block := source(batch)).shape[1] != width:
            raise BadInput("The policy must return an action at every step, or probabilities at every step.")
        outputs[batch.rows] = block
    return outputs


def _create_probability_model(source: OutputSource, data: Dataset) -> ActionModel:
    """`source` returns the probability of each discrete action."""
    if len(data) * (action_count := count_joint_actions(data.action_spec)) > MAX_CACHED_ENTRIES:
        return lambda batch: CategoricalSteps(source(batch))
    probabilities = _tabulate_outputs(source, data, action_count)
    return lambda batch: CategoricalSteps(probabilities[batch.rows])


def get_affine_map(spec: ActionSpec) -> tuple[Float[np.ndarray, " A"], Float[np.ndarray, " A"]]:
    """Return (center, scale), such that an action is center + scale · encoded action before clipping."""
    if spec.placeholder_low_indices or spec.placeholder_high_indices or not spec.dtype.startswith("float"):
        raise BadInput(
            "A network's actions have a density only in a Box of floats whose bounds are real or infinite, "
            f"but this one has the dtype {spec.dtype} and the bounds {spec.low} to {spec.high}."
        )
    at_zero, at_one = spec.encode(np.array([np.zeros(spec.size), np.ones(spec.size)]))
    scale = 1 / (at_one - at_zero)
    return -at_zero * scale, scale


def _create_discrete_function_model(function: PolicyFunction, data: Dataset) -> ActionModel:
    source, spec = _create_output_source(function, data), data.action_spec
    if source(data.select_batch(np.arange(1))).shape[1] != spec.size:
        return _create_probability_model(source, data)
    greedy = to_joint_indices(spec, _tabulate_outputs(source, data, spec.size))
    return create_epsilon_greedy_model(greedy, 0.0, count_joint_actions(spec))


def _create_policy_model(name: str, policy: Policy, data: Dataset) -> ActionModel | None:
    if policy.memory_size:
        raise BadInput(f"{name} has a history or a recurrent state, which is not supported with logged data.")
    if policy.observations != data.observation_spec:  # two policies can pack observations differently
        data = data.with_specs(policy.observations, data.action_spec)
    if policy.actions.is_continuous:
        if isinstance(policy, NetworkPolicy) and not policy.deterministic:
            return _create_gaussian_model(policy, data)
        return None
    return _create_mixture_model(to_mixture_policy(policy), data)


def to_mixture_policy(policy: Policy) -> Mixture:
    if isinstance(policy, Mixture):
        return policy
    return Mixture(policy.observations, policy.actions, [Component("network", policy)])


def _compute_probabilities(mixture: Mixture, packed: np.ndarray) -> Float[np.ndarray, "N J"]:
    return np.asarray(mixture.compute_probabilities(ObservationBatch(packed, None)), float)


def _create_gaussian_model(policy: NetworkPolicy, data: Dataset) -> ActionModel:
    center, scale = get_affine_map(policy.actions)

    def compute_distribution(batch: Batch) -> GaussianSteps:
        parameters = policy.compute_distributions(data.pack_observations(batch.rows), None)
        mean, log_std = np.split(np.asarray(parameters, float), 2, axis=1)
        return GaussianSteps(center + scale * mean, scale * np.exp(log_std))

    return compute_distribution


def _create_mixture_model(mixture: Mixture, data: Dataset) -> ActionModel:
    if not mixture.has_function_component:
        if is_tabular(data):
            return create_table_model(
                _compute_probabilities(mixture, data.observation_spec.list_states()), data
            )
        return lambda batch: CategoricalSteps(
            _compute_probabilities(mixture, data.pack_observations(batch.rows))
        )
    states = ControllerStates([mixture])

    def compute_probabilities(batch: Batch) -> Float[np.ndarray, "N J"]:
        probabilities = []
        for rows in _iterate_episodes(batch):
            states.start_episodes([0])
            for packed, raw in zip(
                data.pack_observations(rows), _list_raw_observations(data, rows), strict=True
            ):
                inputs = states.advance(ObservationBatch(packed[None], None, [raw]), [0])
                probabilities.append(mixture.compute_probabilities(inputs)[0])
        return np.array(probabilities, float)

    return _create_probability_model(compute_probabilities, data)


def _iterate_episodes(batch: Batch) -> Iterator[slice]:
    """Yield the dataset's rows of each episode."""
    return map(slice, batch.rows[batch.offsets[:-1]], batch.rows[batch.last_steps] + 1, strict=True)


def _list_raw_observations(data: Dataset, rows: slice) -> list[object]:
    """Return copies of the observations as an environment returns them."""
    spec, flat = data.observation_spec, data.observations[rows]
    leaves = [
        flat[:, columns].astype(leaf.dtype).reshape(-1, *leaf.shape)
        for leaf, columns in zip(spec.leaves, spec.columns, strict=True)
    ]
    paths = [leaf.path for leaf in spec.leaves]
    create_tuple: Callable[[list], object] = tuple
    return [nest_leaves(paths, values, dict, create_tuple) for values in zip(*leaves, strict=True)]
