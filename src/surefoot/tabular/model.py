"""The finite constrained Markov decision process (CMDP)."""

import copy
import functools
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from surefoot.core.errors import BadInput
from surefoot.core.text import normalize_name
from surefoot.core.validation import (
    SUM_TOLERANCE,
    PositiveInt,
    to_float_array,
    validate_distributions,
    validate_value,
)
from surefoot.tabular import validation
from surefoot.tabular.base import (
    ActionMask,
    ActionTable,
    ChoiceProbabilities,
    ChoiceSignals,
    FloatArray,
    IndexArray,
    MatrixLike,
    PolicyArray,
    PolicyMixture,
    Signals,
    StateLabel,
    StateVector,
    TabularPolicy,
)
from surefoot.tabular.formats.csv_writer import write_model
from surefoot.tabular.formats.dispatch import read_model_file
from surefoot.tabular.formats.mdptoolbox import ToolboxArray, convert_toolbox_arrays
from surefoot.tabular.formats.model_arguments import apply_overrides
from surefoot.tabular.formats.toy_text import ToyTextEnv, read_toy_text
from surefoot.tabular.policy_evaluation import Evaluation, evaluate_policy

if TYPE_CHECKING:
    from jaxtyping import Float

#: A policy is sparse if its dense form would exceed both this many entries and this many per transition.
MAX_SMALL_POLICY_ENTRIES = 2**22
MAX_DENSE_POLICY_RATIO = 32


class FiniteCMDP:
    """A constrained MDP with S states, A actions, a reward and any number of costs.

    The arguments select one of four optimality criteria: "discounted" (`discount` below 1), "total"
    (`discount=1` and `terminal`), "horizon" (`horizon`) or "average" (`average=True`).

    Args:
        transitions: Probabilities, dense (S, A, S) or SciPy sparse (S·A, S) with row s·A + a. Each row must
            sum to 1 within 1e-4, and is then normalised.
        rewards: Of shape (S, A), or the shape of `transitions`. An action whose reward is −inf (+inf if it
            is minimised) is unavailable.
        costs: Maps each cost's name to an array in either shape of `rewards`.
        discount: The discount factor, from 0 to 1.
        start: The initial state (name or index) or an (S,) distribution. Uniform by default.
        terminal: Absorbing states (names or indices) with no reward or cost. Their rows may be empty.
        horizon: The number of steps of a finite-horizon problem.
        average: Whether the criterion is the long-run average per step.
        available: A dense or sparse (S, A) mask of the available actions. All by default.
        state_names: S distinct names.
        action_names: A distinct names.
        minimise: Whether the reward is minimised.
        must_terminate: Under the total criterion, whether a policy must reach a terminal state. Otherwise it
            may also remain in an end component with no reward and no limited cost.

    Attributes:
        states: The number of states, S.
        actions: The number of actions, A.
        criterion: The optimality criterion.
        cost_names: The names of the costs.
        start: The (S,) initial distribution.
        terminal: The (S,) mask of terminal states.
        choice_states: The state of each of the C choices, ascending. A choice is an available action of a
            non-terminal state, or the self-loop of a terminal one. Only the choices are stored; the tables
            over all state-action pairs are built on first use.
        choice_actions: The action of each choice.
        choice_offsets: The index of each state's first choice, followed by C.
        choice_transitions: The (C, S) CSR matrix.
        choice_signals: The expected reward, then each expected cost, (1 + costs, C).

    Raises:
        BadInput: An argument is invalid. The message names the row, where there is one.
    """

    def __init__(
        self,
        transitions: MatrixLike,
        rewards: MatrixLike,
        costs: Mapping[str, MatrixLike] | None = None,
        discount: float | None = None,
        start: StateLabel | ArrayLike | None = None,
        *,
        terminal: Sequence[StateLabel] | None = None,
        horizon: int | None = None,
        average: bool = False,
        available: MatrixLike | None = None,
        state_names: Sequence[object] | None = None,
        action_names: Sequence[object] | None = None,
        minimise: bool = False,
        must_terminate: bool = False,
    ) -> None:
        rows = validation.parse_transitions(transitions)
        self.states, self.actions = rows.shape
        self.state_names = validation.validate_names("state", state_names, self.states)
        self.action_names = validation.validate_names("action", action_names, self.actions)
        self.horizon: int | None = validate_value("horizon", horizon, PositiveInt | None)
        self.criterion, self.discount = validation.resolve_criterion(
            discount, has_terminal=terminal is not None, horizon=self.horizon, average=average
        )
        self.minimise, self.must_terminate = bool(minimise), bool(must_terminate)
        self.start = self.to_state_distribution("start", start)
        self.terminal = np.zeros(self.states, bool)
        self.terminal[self._resolve_states([] if terminal is None else np.ravel(terminal).tolist())] = True

        validation.normalize_rows(rows, self._format_row)

        costs = costs or {}
        if not isinstance(costs, Mapping) or not all(isinstance(name, str) for name in costs):
            raise BadInput("costs must map names to arrays.")
        self.cost_names = tuple(costs)
        tables = {"rewards": rewards} | {f"the cost {name!r}": cost for name, cost in costs.items()}
        pairs = validation.parse_available(available, rows.shape)
        pairs = pairs[~self.terminal[pairs // self.actions]]
        parsed = [validation.parse_signal(name, table, rows, pairs) for name, table in tables.items()]
        is_available = parsed[0][0] != (np.inf if self.minimise else -np.inf)
        pairs, signals = pairs[is_available], np.array([expected[is_available] for expected, _ in parsed])
        if len(invalid := np.argwhere(~np.isfinite(signals))):
            index, choice = invalid[0]
            raise BadInput(
                f"{self._format_row(pairs[choice])} has {signals[index, choice]} in {[*tables][index]}."
            )
        self._set_choices(rows, pairs, signals, [values for _, values in parsed])

    @classmethod
    def read(
        cls,
        path: str | os.PathLike[str],
        *,
        discount: float | None = None,
        start: StateLabel | ArrayLike | None = None,
        terminal: Sequence[StateLabel] | None = None,
        horizon: int | None = None,
        average: bool | None = None,
        minimise: bool | None = None,
        must_terminate: bool | None = None,
        reward: str | None = None,
        goal: str | None = None,
    ) -> FiniteCMDP:
        """Read a model from a file.

        An argument that is not None overrides the file. Any of `discount`, `horizon` and `average`
        overrides the file's whole criterion.

        Args:
            path: An NPZ (.npz), PRISM or Storm explicit (.tra, .pexp) or DRN (.drn) file; otherwise CSV. A
                text file may be compressed (.gz).
            discount: The discount factor, from 0 to 1.
            start: The initial state (name or index) or distribution.
            terminal: The terminal states (names or indices).
            horizon: The number of steps of a finite-horizon problem.
            average: Whether the criterion is the long-run average per step.
            minimise: Whether the reward is minimised.
            must_terminate: Under the total criterion, whether a policy must reach a terminal state.
            reward: For PRISM and Storm, the name of the reward structure; the others become costs. "reach"
                selects the probability of reaching `goal`.
            goal: For PRISM and Storm, the label of the terminal states.

        Raises:
            BadInput: The file is unreadable or invalid. The message names the line, where there is one.
        """
        overrides = {
            "discount": discount,
            "start": start,
            "terminal": terminal,
            "horizon": horizon,
            "average": average,
            "minimise": minimise,
            "must_terminate": must_terminate,
        }
        try:
            arguments = read_model_file(path, start=start, terminal=terminal, reward=reward, goal=goal)
            return cls(**apply_overrides(arguments, overrides))
        except BadInput as error:
            raise BadInput(f"{path}: {error}") from None

    @classmethod
    def from_gymnasium(
        cls,
        env: str | ToyTextEnv,
        env_kwargs: Mapping[str, object] | None = None,
        *,
        rewards: MatrixLike | None = None,
        costs: Mapping[str, MatrixLike] | None = None,
        discount: float | None = None,
        start: StateLabel | ArrayLike | None = None,
        terminal: Sequence[StateLabel] | None = None,
        horizon: int | None = None,
        average: bool = False,
        available: MatrixLike | None = None,
        state_names: Sequence[object] | None = None,
        action_names: Sequence[object] | None = None,
        minimise: bool = False,
        must_terminate: bool = False,
    ) -> FiniteCMDP:
        """Build a model from the transition table of a toy-text environment, without its time limit.

        Args:
            env: A Gymnasium environment with a table `P`, or its id.
            env_kwargs: Keyword arguments of `gymnasium.make`, if `env` is an id.
            rewards: Replaces the environment's rewards.
            costs: Maps each cost's name to an array of shape (S, A) or (S, A, S).
            discount: The discount factor, from 0 to 1.
            start: Replaces the environment's initial distribution.
            terminal: Replaces the environment's terminal states.
            horizon: The number of steps of a finite-horizon problem.
            average: Whether the criterion is the long-run average per step.
            available: An (S, A) mask that replaces the environment's available actions.
            state_names: S distinct names.
            action_names: A distinct names.
            minimise: Whether the reward is minimised.
            must_terminate: Under the total criterion, whether a policy must reach a terminal state.
        """
        overrides = {
            "rewards": rewards,
            "costs": costs,
            "discount": discount,
            "start": start,
            "terminal": terminal,
            "horizon": horizon,
            "average": average,
            "available": available,
            "state_names": state_names,
            "action_names": action_names,
            "minimise": minimise,
            "must_terminate": must_terminate,
        }
        return cls(**apply_overrides(read_toy_text(env, env_kwargs or {}), overrides))

    @classmethod
    def from_mdptoolbox(
        cls,
        transitions: ToolboxArray,
        rewards: ToolboxArray,
        costs: Mapping[str, ToolboxArray] | None = None,
        discount: float | None = None,
        start: StateLabel | ArrayLike | None = None,
        *,
        terminal: Sequence[StateLabel] | None = None,
        horizon: int | None = None,
        average: bool = False,
        available: MatrixLike | None = None,
        state_names: Sequence[object] | None = None,
        action_names: Sequence[object] | None = None,
        minimise: bool = False,
        must_terminate: bool = False,
    ) -> FiniteCMDP:
        """Build a model from arrays in pymdptoolbox's layout, which has the action first.

        Args:
            transitions: An (A, S, S) array, or a sequence of A dense or sparse (S, S) matrices.
            rewards: Of shape (S,) or (S, A), or in the form of `transitions`.
            costs: Maps each cost's name to an array in any form of `rewards`.
            discount: The discount factor, from 0 to 1.
            start: The initial state (name or index) or distribution. Uniform by default.
            terminal: The terminal states (names or indices).
            horizon: The number of steps of a finite-horizon problem.
            average: Whether the criterion is the long-run average per step.
            available: An (S, A) mask of the available actions.
            state_names: S distinct names.
            action_names: A distinct names.
            minimise: Whether the reward is minimised.
            must_terminate: Under the total criterion, whether a policy must reach a terminal state.
        """
        return cls(
            *convert_toolbox_arrays(transitions, rewards, costs or {}),
            discount,
            start,
            terminal=terminal,
            horizon=horizon,
            average=average,
            available=available,
            state_names=state_names,
            action_names=action_names,
            minimise=minimise,
            must_terminate=must_terminate,
        )

    @functools.cached_property
    def pair_choices(self) -> IndexArray:
        """The choice of each pair s·A + a, or −1. Every action of a terminal state has its one choice."""
        validation.validate_dense_size(self.states, self.actions)
        choices = np.full((self.states, self.actions), -1, np.int32)
        choices[self.choice_states, self.choice_actions] = np.arange(len(self.choice_states))
        choices[self.terminal] = choices[self.terminal, :1]
        return choices.ravel()

    @functools.cached_property
    def available(self) -> ActionMask:
        """The action mask, true for every action of a terminal state."""
        return (self.pair_choices >= 0).reshape(self.states, self.actions)

    @functools.cached_property
    def transitions(self) -> sparse.csr_array:
        """The (S·A, S) CSR matrix. The row of an unavailable action is empty."""
        if self._has_every_pair:
            return self.choice_transitions
        return sparse.vstack([self.choice_transitions, sparse.csr_array((1, self.states))], "csr")[
            self.pair_choices
        ]

    @functools.cached_property
    def signals(self) -> Signals:
        """The expected reward, then each expected cost, of each pair; 0 where it is unavailable."""
        if self._has_every_pair:
            return self.choice_signals
        return np.pad(self.choice_signals, [(0, 0), (0, 1)]).take(self.pair_choices, axis=1)

    @property
    def has_sparse_policy(self) -> bool:
        """Whether a dense policy would be both large and far larger than the model."""
        pair_count = self.states * self.actions
        return pair_count > max(
            MAX_SMALL_POLICY_ENTRIES, MAX_DENSE_POLICY_RATIO * self.choice_transitions.nnz
        )

    @property
    def rewards(self) -> ActionTable:
        """The expected reward of each state-action pair."""
        return self.signals[0].reshape(self.states, self.actions)

    @property
    def costs(self) -> dict[str, ActionTable]:
        """The expected costs of each state-action pair, by name."""
        return dict(
            zip(self.cost_names, self.signals[1:].reshape(-1, self.states, self.actions), strict=True)
        )

    def evaluate(self, policy: MatrixLike | PolicyMixture) -> Evaluation:
        """Return the exact value, costs and state values of a policy.

        Args:
            policy: Dense or sparse (S, A) probabilities, (S,) action indices or a `PolicyMixture`; with a
                horizon, also (T, S, A) probabilities.

        Raises:
            RunFailed: The policy's chain is too ill-conditioned for its value to be verified.
        """
        if not isinstance(policy, PolicyMixture):
            return evaluate_policy(self, [(1.0, self.to_choice_probabilities(policy))])
        weights = validate_distributions("The weights", policy.weights, (len(policy.policies),))
        components = zip(weights.tolist(), map(self.to_choice_probabilities, policy.policies), strict=True)
        return evaluate_policy(self, [(weight, x) for weight, x in components if weight])

    def with_objective(self, rewards: ActionTable, *, minimise: bool) -> FiniteCMDP:
        """Return a shallow copy with other finite (S, A) `rewards`."""
        model, states = copy.copy(self), self.choice_states
        objective = np.where(self.terminal[states], 0, rewards[states, self.choice_actions])
        model.choice_signals, model.minimise = np.vstack([objective, self.choice_signals[1:]]), minimise
        model._per_transition = [None, *self._per_transition[1:]]
        vars(model).pop("signals", None)
        return model

    def with_start(self, start: StateLabel | ArrayLike | None) -> FiniteCMDP:
        """Return a shallow copy with another initial state or distribution."""
        model = copy.copy(self)
        model.start = self.to_state_distribution("start", start)
        return model

    def match_cost_name_case(self, names: Sequence[str]) -> FiniteCMDP:
        """Return a shallow copy whose cost names take the case and spacing of `names`, where unambiguous."""
        model, folded_names = copy.copy(self), [_fold_name(name) for name in self.cost_names]
        spellings = {
            _fold_name(name): name
            for name in names
            if name not in self.cost_names and folded_names.count(_fold_name(name)) == 1
        }
        model.cost_names = tuple(
            name if name in names else spellings.get(_fold_name(name), name) for name in self.cost_names
        )
        return model

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        """Write the transitions, rewards and costs to `path`. The criterion and the start are not stored."""
        write_model(self, path)

    def validate_policy(self, policy: MatrixLike) -> TabularPolicy:
        """Validate a policy in any form of an array that `evaluate` accepts, and return it in dense form."""
        validation.validate_dense_size(self.states, self.actions)
        array = (
            sparse.coo_array(policy).toarray()
            if sparse.issparse(policy)
            else to_float_array("The policy", policy)
        )
        if array.shape == (self.states,):
            array = array[:, None] == np.arange(self.actions)
        array = validate_distributions("The policy", array, self._get_policy_shape(array.ndim))
        if len(invalid := np.argwhere((array > 0) & ~self.available)):
            *_, state, action = invalid[0]
            raise BadInput(f"{self._format_row(state * self.actions + action)} is chosen but not available.")
        return array

    def to_choice_probabilities(self, policy: MatrixLike) -> ChoiceProbabilities:
        """Validate a policy in any form of an array that `evaluate` accepts, and convert it."""
        states = self.choice_states
        if not self.has_sparse_policy:
            probabilities = self.validate_policy(policy)[..., states, self.choice_actions]
            return np.where(self.terminal[states], 1, probabilities)
        if np.shape(policy) == (self.states,):
            policy = self.to_policy_array(np.asarray(policy)[states] == self.choice_actions)
        if np.shape(policy) != (shape := self._get_policy_shape(len(np.shape(policy)))):
            raise BadInput(f"The policy must have the shape {shape}, not {np.shape(policy)}.")
        entries, pairs = (
            sparse.coo_array(policy, dtype=float),
            states.astype(np.int64) * self.actions + self.choice_actions,
        )
        *steps, entry_states, entry_actions = entries.coords
        entry_pairs = entry_states.astype(np.int64) * self.actions + entry_actions
        choices = np.searchsorted(pairs, entry_pairs, side="right") - 1
        is_invalid = (pairs[choices] != entry_pairs) & ~self.terminal[entry_states] & (entries.data != 0)
        if is_invalid.any():
            raise BadInput(f"{self._format_row(entry_pairs[is_invalid][0])} is chosen but not available.")
        probabilities = np.zeros((*shape[:-2], len(pairs)))
        np.add.at(probabilities, (*steps, choices), entries.data)
        probabilities[..., self.terminal[states]] = 1
        sums = np.add.reduceat(probabilities, self.choice_offsets[:-1], axis=-1)[..., states]
        if len(invalid := np.argwhere(~(np.abs(sums - 1) <= SUM_TOLERANCE) | (probabilities < 0))):
            name = self.get_state_name(states[invalid[0][-1]])
            raise BadInput(
                f"The policy must have probabilities that are not negative and sum to 1 in state {name}."
            )
        return probabilities / sums

    def to_policy_array(self, probabilities: ChoiceProbabilities) -> PolicyArray:
        """Invert `to_choice_probabilities`. The result is sparse if `has_sparse_policy`."""
        shape = self._get_policy_shape(probabilities.ndim + 1)
        if self._has_every_pair:
            return probabilities.reshape(shape)
        if not self.has_sparse_policy:
            table = np.zeros((*shape[:-2], self.states * self.actions))
            table.T[self.choice_states * np.int64(self.actions) + self.choice_actions] = probabilities.T
            return table.reshape(shape)
        *steps, choices = np.nonzero(probabilities)
        coordinates = (*steps, self.choice_states[choices], self.choice_actions[choices])
        entries = sparse.coo_array((probabilities[probabilities != 0], coordinates), shape, float)
        return entries if steps else entries.tocsr()

    def to_state_distribution(self, name: str, value: StateLabel | ArrayLike | None) -> StateVector:
        """Convert the argument `name` to a distribution, from a state, a distribution or None (uniform)."""
        if value is None:
            return np.full(self.states, 1 / self.states)
        if np.ndim(value) == 0:
            return np.bincount(self._resolve_states([value]), minlength=self.states).astype(float)
        return validate_distributions(name, value, (self.states,))

    def get_transition_signals(self) -> Float[np.ndarray, "K transitions"]:
        """Return the reward and the costs of each stored entry of `choice_transitions`."""
        choices = validation.get_entry_rows(self.choice_transitions)
        signals = zip(self.choice_signals, self._per_transition, strict=True)
        return np.array([expected[choices] if values is None else values for expected, values in signals])

    def get_state_name(self, state: int) -> str:
        return self.state_names[state] if self.state_names else str(state)

    def get_action_name(self, action: int) -> str:
        return self.action_names[action] if self.action_names else str(action)

    def __repr__(self) -> str:
        size = f"{self.states} states, {self.actions} actions"
        return f"FiniteCMDP({size}, {self.criterion}, costs {list(self.cost_names)})"

    @property
    def _has_every_pair(self) -> bool:
        return len(self.choice_states) == self.states * self.actions

    def _get_policy_shape(self, ndim: int) -> tuple[int, ...]:
        return (
            (self.horizon, self.states, self.actions)
            if self.horizon and ndim == 3
            else (self.states, self.actions)
        )

    def _set_choices(
        self,
        rows: validation.CompressedRows,
        pairs: IndexArray,
        signals: ChoiceSignals,
        per_transition: list[FloatArray | None],
    ) -> None:
        """Store the available `pairs` with their `signals`, and a self-loop for each terminal state."""
        matrix, indices, terminals = rows.matrix, rows.find_rows(pairs), np.flatnonzero(self.terminal)
        counts = np.bincount(pairs // self.actions, minlength=self.states) + self.terminal
        if not counts.all():
            raise BadInput(
                f"State {self.get_state_name(int(counts.argmin()))} has no action. Give it one, or make it "
                "terminal."
            )
        if (indices < 0).any():
            raise BadInput(
                f"{self._format_row(pairs[indices.argmin()])} has probabilities that sum to 0, not 1. Mark "
                "the action in `available` or the state in `terminal`."
            )
        if len(terminals) or len(pairs) < matrix.shape[0]:
            order = np.argsort(pairs := np.append(pairs, terminals * self.actions), kind="stable")
            pairs, signals = pairs[order], np.pad(signals, [(0, 0), (0, len(terminals))]).take(order, axis=1)
            indices = np.append(indices, matrix.shape[0] + np.arange(len(terminals)))[order]
            indptr = np.append(matrix.indptr, matrix.nnz + 1 + np.arange(len(terminals))).astype(np.int32)
            successors = np.append(matrix.indices, terminals).astype(np.int32)

            def select_rows(values: FloatArray, terminal_value: float) -> sparse.csr_array:
                data = np.append(values, np.full(len(terminals), terminal_value))
                return sparse.csr_array((data, successors, indptr), (len(indptr) - 1, self.states))[indices]

            per_transition = [None if x is None else select_rows(x, 0).data for x in per_transition]
            matrix = select_rows(matrix.data, 1)
        self.choice_offsets: IndexArray = np.append(0, np.cumsum(counts)).astype(np.int32)
        self.choice_states: IndexArray = (pairs // self.actions).astype(np.int32)
        self.choice_actions: IndexArray = (pairs % self.actions).astype(np.int32)
        self.choice_transitions, self.choice_signals, self._per_transition = matrix, signals, per_transition

    def _resolve_states(self, labels: Sequence[object]) -> IndexArray:
        return validation.resolve_indices("state", labels, self.state_names, self.states)

    def _format_row(self, row: int) -> str:
        state, action = divmod(int(row), self.actions)
        return f"Row {row} (state {self.get_state_name(state)}, action {self.get_action_name(action)})"


def _fold_name(name: str) -> str:
    return normalize_name(name).casefold()
