"""`Controller` analyzes a user's callable, and creates and advances the state of each episode."""

import copy
import functools
import inspect
import pickle
import random
import threading
import time
from collections.abc import Sequence

import gymnasium as gym
import numpy as np

from surefoot.core.errors import BadInput
from surefoot.policies.controllers.change_detector import ChangeDetector
from surefoot.policies.controllers.introspection import SharedByCopies, get_package
from surefoot.policies.controllers.invocation import (
    EpisodeState,
    PolicyFunction,
    call_reset,
    call_with_states,
    compute_action,
    has_reset,
)
from surefoot.policies.controllers.state_copier import StateCopier, find_large_nodes
from surefoot.policies.controllers.state_graph import StateGraph
from surefoot.policies.controllers.variables import Variable

#: The largest fraction of the run time that is spent checking that shared data is unchanged.
_MAX_CHECK_TIME_FRACTION = 0.05
#: The number of observations that are replayed to detect memory in code that is not traversed.
_MAX_REPLAY_LENGTH = 64
#: Sources of randomness whose state cannot be inspected.
_ENTROPY_NAMES = frozenset({
    "default_rng", "Random", "RandomState", "SystemRandom", "urandom", "secrets", "uuid4", "time", "now",
    "perf_counter", "monotonic", "rand", "randn", "randint", "multinomial", "bernoulli", "sample",
})  # fmt: skip
# Variables are process-wide, so only one thread at a time may hold an episode's values in them.
_VARIABLE_LOCK = threading.RLock()


class Controller(SharedByCopies):
    """Creates the state of each episode from `function` as it was given, and calls it with that state.

    Objects are deep-copied. Closure cells and the variables of modules, classes and functions are swapped:
    they hold an episode's values during its call and the user's values at all other times.

    Calls before `finish_probe` must not count as evaluation samples. They detect state that other code writes
    (the environment, if the function reads it) and large data that the function writes.

    Attributes:
        function: The user's callable.
        version: Incremented whenever a new analysis invalidates the existing episode states.
    """

    def __init__(self, function: PolicyFunction) -> None:
        self.function, self._is_probing = function, True
        # Objects and variables that other code modifies, or that cannot be copied. All episodes share them.
        self._external_ids: set[int] = set()
        self._external_variables: list[Variable] = []
        self._written_ids: set[int] = set()  # large objects that the callable modifies, so they are copied
        self._has_hidden_state = False  # memory that the analysis cannot find or copy
        self._observations: list[object] = []
        self._call_count, self._next_check_time = 0, 0.0
        self.version = 0
        with _VARIABLE_LOCK:
            self._analyze()

    def __reduce__(self) -> tuple[type[Controller], tuple[PolicyFunction]]:
        """The analysis refers to objects by id, so another process repeats it."""
        return Controller, (self.function,)

    def finish_probe(self) -> None:
        """End the probe: check the state once more, and test for memory in code that was not traversed."""
        if not self._is_probing:
            return
        with _VARIABLE_LOCK:
            self._check_state()
            if self._graph.skipped_packages and self._is_affected_by_other_episodes(self._observations):
                self._has_hidden_state = True
        self._is_probing = False

    @property
    def is_stateless(self) -> bool:
        """Whether there is nothing to copy, to reset or to probe."""
        return not (self._has_state or (self._is_probing and self._graph.skipped_packages))

    def supports_interleaving(self) -> bool:
        """Return True if episodes share no state. Otherwise they must run sequentially."""
        is_external = self._external_ids or self._external_variables
        return not (self._graph.handles or is_external or self._has_hidden_state)

    def record_observation(self, observation: object) -> None:
        """Store the first observations of the probe, for `finish_probe` to replay."""
        if self._is_probing and len(self._observations) < _MAX_REPLAY_LENGTH:
            self._observations.append(copy.deepcopy(observation))

    def create_episode_state(self) -> EpisodeState:
        """Return a copy of the initial state, after the callable's `reset()` if it has one."""
        state = [self.function] if self._uses_original else self._copier.create_copy()
        if self._has_reset:
            with _VARIABLE_LOCK:
                call_with_states(call_reset, self._variables, [state], [None])
        return state

    def copy_state(self, state: EpisodeState) -> EpisodeState:
        if self._uses_original:
            return state
        return StateCopier(state, self._shared_ids, copy_on_write=False, fold_keys=False).create_copy()

    def check_before_call(self) -> None:
        """Check the state at calls 1, 2, 4, ... of the probe, and afterwards within a time budget."""
        self._call_count += 1
        if self._is_probing:
            is_due = self._call_count.bit_count() == 1
        else:
            is_due = bool(self._large_nodes) and time.perf_counter() > self._next_check_time
        if is_due:
            with _VARIABLE_LOCK:
                start = time.perf_counter()
                self._check_state()
                self._next_check_time = start + (time.perf_counter() - start) / _MAX_CHECK_TIME_FRACTION

    def compute_actions(self, states: Sequence[EpisodeState], observations: Sequence[object]) -> list[object]:
        """Return the action for each observation, and advance the corresponding state in place."""
        with _VARIABLE_LOCK:
            return call_with_states(compute_action, self._variables, states, observations)

    def is_deterministic_and_memoryless(self, observations: Sequence[object]) -> bool:
        """Return True if the action at each of `observations` depends on that observation alone.

        That requires that no call changes any state or draws a random number, and that the actions are the
        same in reverse order. The user's callable is left unchanged.
        """
        if not self.supports_interleaving() or self._graph.names.mentioned & _ENTROPY_NAMES:
            return False
        state, random_state = self.create_episode_state(), self._get_random_state()
        values, detector = list(state), ChangeDetector(StateGraph(state, follow_code=False))
        actions = []
        for observation in observations:
            actions += self.compute_actions([state], [observation])
            if any(a is not b for a, b in zip(state, values, strict=True)):
                return False
            # A full comparison after each call would be quadratic for a table with one entry per state.
            if not self._large_nodes and detector.find_changed_nodes():
                return False
        repeated = self.compute_actions([state] * len(observations), observations[::-1])[::-1]
        return (
            not detector.find_changed_nodes()
            and random_state == self._get_random_state()
            and _are_actions_equal(actions, repeated)
        )

    def leaks_state_between_episodes(self, observations: Sequence[object]) -> bool:
        """Return True if state that can be neither copied nor reset affects the actions at `observations`."""
        if self._has_reset or not (self._graph.handles or self._has_hidden_state):
            return False
        first, second = (
            self.compute_actions([self.create_episode_state()] * len(observations), observations)
            for _ in range(2)
        )
        return not _are_actions_equal(first, second)

    def _get_random_state(self) -> list[bytes]:
        generators = [np.random.get_state(), random.getstate(), *self._graph.generators]
        return [pickle.dumps(x) for x in generators if not isinstance(x, random.SystemRandom)]

    def _analyze(self) -> None:
        """Find the callable's state and prepare its copies. State that cannot be copied becomes external."""
        self.version += 1
        self._graph = graph = StateGraph(
            [self.function], self._external_ids, own_package=_get_own_package(self.function)
        )
        self._detector, self._has_reset = ChangeDetector(graph), has_reset(self.function)
        external = {(id(owner), name) for owner, name in self._external_variables}
        self._variables = [x for x in graph.variables if (id(x.owner), x.name) not in external]
        self._large_nodes: list[tuple[object, ChangeDetector]] = []
        self._has_state = bool(self._variables or self._has_reset or graph.is_mutable(self.function))
        # reset() may release and replace a handle, which would leave other copies with a dangling one.
        self._uses_original = bool(graph.handles) and self._has_reset
        if self._uses_original:
            self._variables = []
            return
        state = [self.function, *(x.get_value() for x in self._variables)]
        try:
            self._prepare_copies(state)
        except Exception:  # a user's __deepcopy__ or __setstate__ may raise anything
            uncopyable = {id(x) for x in state if not _is_copyable(x, self._external_ids)}
            uncopyable = uncopyable or {*map(id, state)}
            if uncopyable <= self._external_ids:
                raise
            self._external_ids |= uncopyable
            self._has_hidden_state = True
            self._analyze()

    def _is_affected_by_other_episodes(self, observations: Sequence[object]) -> bool:
        """Compare an episode that runs alone with a second one that is interleaved with a third."""
        random_state = self._get_random_state()
        alone = self.compute_actions([self.create_episode_state()] * len(observations), observations)
        states = [self.create_episode_state(), self.create_episode_state()] * len(observations)
        interleaved = self.compute_actions(states, [x for x in observations for _ in range(2)])
        is_random = random_state != self._get_random_state() or self._graph.names.mentioned & _ENTROPY_NAMES
        return not is_random and not _are_actions_equal(alone, interleaved[::2])

    def _prepare_copies(self, state: EpisodeState) -> None:
        """Take a snapshot of `state`, so that later changes to the user's objects have no effect."""
        large = [x for x in find_large_nodes(self._graph, state) if id(x) not in self._written_ids]
        excluded = self._external_ids | {id(x) for x in large if isinstance(x, gym.utils.EzPickle)}
        copier = StateCopier(state, excluded, copy_on_write=False, fold_keys=False)
        snapshot, memo = copier.create_copy_with_memo()
        copies = [memo.get(id(node), node) for node in large]
        self._large_nodes = [
            (node, ChangeDetector(StateGraph([duplicate], excluded - {id(duplicate)}, follow_code=False)))
            for node, duplicate in zip(large, copies, strict=True)
        ]
        fold_keys = "split" in self._graph.names.mentioned
        self._shared_ids = excluded | {*map(id, copies)}
        self._copier = StateCopier(snapshot, self._shared_ids, copy_on_write=True, fold_keys=fold_keys)

    def _check_state(self) -> None:
        """Detect writes to shared data. During the probe they cause a new analysis, and after it an error."""
        written = [node for node, detector in self._large_nodes if detector.find_changed_nodes()]
        if not self._is_probing:
            if written:
                raise BadInput(
                    f"The policy modified a large {type(written[0]).__name__}, which its episodes share "
                    "because it was read-only at first, so they are not independent. Keep the controller's "
                    "memory in an attribute of its own, or create that object in reset()."
                )
        elif not self._uses_original:
            nodes, variables = self._detector.find_changed_nodes(), self._detector.find_changed_variables()
            variables = [x for x in variables if any(x is swapped for swapped in self._variables)]
            if written or nodes or variables:
                self._written_ids.update(map(id, written))
                self._external_ids.update(map(id, nodes))
                self._external_variables += variables
                self._analyze()


def _get_own_package(function: object) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    owner = getattr(function, "__self__", function)
    return get_package(owner if inspect.isfunction(owner) else type(owner))


def _is_copyable(value: object, excluded_ids: set[int]) -> bool:
    try:
        StateCopier([value], excluded_ids, copy_on_write=False, fold_keys=False).create_copy()
    except Exception:
        return False
    return True


def _are_actions_equal(first: list[object], second: list[object]) -> bool:
    return all(map(_is_same_action, first, second, strict=True))


def _is_same_action(first: object, second: object) -> bool:
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(
            _is_same_action(first[key], second[key]) for key in first
        )
    if isinstance(first, tuple | list) and isinstance(second, tuple | list):
        return len(first) == len(second) and _are_actions_equal(list(first), list(second))
    return np.array_equal(np.asarray(first), np.asarray(second))
