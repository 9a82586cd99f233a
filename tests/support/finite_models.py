"""Families of finite models, as (transitions, rewards, costs). The benchmarks use them too."""

import numpy as np
from scipy import sparse

import surefoot as sf


def build_model(successors, rewards, **options):
    """`successors[s][a]` is the next state, or a dict from next states to probabilities."""
    transitions = np.zeros((len(successors), len(successors[0]), len(successors)))
    for state, action in np.ndindex(transitions.shape[:2]):
        successor = successors[state][action]
        for next_state, probability in (successor if isinstance(successor, dict) else {successor: 1}).items():
            transitions[state, action, next_state] = probability
    return sf.FiniteCMDP(transitions, rewards, **{"start": 0} | options)


def _build_arguments(successors, probabilities, rewards, costs):
    """`successors` and `probabilities` are (S, A, k)."""
    states, actions, successor_count = successors.shape
    indptr = np.arange(0, successors.size + 1, successor_count, dtype=np.int32)
    data = np.broadcast_to(probabilities, successors.shape).ravel().copy()
    matrix = sparse.csr_array((data, successors.ravel().astype(np.int32), indptr), (states * actions, states))
    matrix.sum_duplicates()
    return matrix, rewards, dict(zip("ab", costs, strict=True))


def build_garnet(states, seed=0, actions=4, successors=5):
    """A Garnet model: each state-action pair has random successors. Mixes fast."""
    rng, shape = np.random.default_rng(seed), (states, actions)
    next_states = rng.integers(states, size=(*shape, successors), dtype=np.int32)
    return _build_arguments(
        next_states, rng.dirichlet(np.ones(successors), shape), rng.random(shape), rng.random((2, *shape))
    )


def build_grid_world(states, seed=0):
    """A stochastic grid world with sparse rewards. Mixes slowly."""
    rng, side = np.random.default_rng(seed), round(states**0.5)
    x, y = np.divmod(np.arange(side * side), side)
    neighbors = [
        np.clip(x + dx, 0, side - 1) * side + np.clip(y + dy, 0, side - 1)
        for dx, dy in [(1, 0), (0, 1), (-1, 0), (0, -1)]
    ]
    next_states = np.transpose(
        [[neighbors[(action + slip) % 4] for slip in (0, 1, -1)] for action in range(4)], (2, 0, 1)
    )
    rewards = rng.random((side * side, 1)) ** 200 - 0.01 * rng.random((side * side, 4))
    return _build_arguments(next_states, np.array([0.8, 0.1, 0.1]), rewards, rng.random((2, side * side, 4)))


def build_queue(states, seed=0):
    """A birth-death chain with four service rates. Mixes slowly."""
    rng, queue_lengths, service_rates = (
        np.random.default_rng(seed),
        np.arange(states)[:, None],
        np.array([0.1, 0.25, 0.4, 0.55]),
    )
    next_states = np.clip(queue_lengths[..., None] + np.tile([-1, 1, 0], (4, 1)), 0, states - 1)
    probabilities = np.column_stack([service_rates, np.full(4, 0.35), 0.65 - service_rates])
    rewards = np.cos(queue_lengths / 40) - service_rates**2
    return _build_arguments(
        next_states, probabilities, rewards, [np.tile(service_rates, (states, 1)), rng.random((states, 4))]
    )


def build_chain(states):
    """A chain with reward 0.3 in its first state and 1 in its last. Actions succeed with probability 0.9."""
    next_states = np.clip(np.arange(states)[:, None, None] + np.array([[-1, 1], [1, -1]]), 0, states - 1)
    rewards = np.zeros((states, 2))
    rewards[0], rewards[-1] = 0.3, 1
    return _build_arguments(next_states, np.array([0.9, 0.1]), rewards, np.zeros((2, states, 2)))


class DenseReference:
    """A dense reference implementation of Kakade and Langford's quantities, normalised by 1 − γ."""

    def __init__(self, model, cost=None):
        self.transitions = model.transitions.toarray().reshape(model.states, model.actions, -1)
        self.rewards = model.costs[cost] if cost else model.rewards
        self.discount, self.start = model.discount, model.start

    def _resolvent(self, policy):
        induced_chain = np.einsum("sa,sat->st", np.asarray(policy), self.transitions)
        return (1 - self.discount) * np.linalg.inv(np.eye(len(induced_chain)) - self.discount * induced_chain)

    def states(self, policy):
        return self.start @ self._resolvent(policy)

    def eta(self, policy):
        return self.states(policy) @ (np.asarray(policy) * self.rewards).sum(axis=1)

    def total(self, policy):
        return self.eta(policy) / (1 - self.discount)

    def advantages(self, policy):
        values = self._resolvent(policy) @ (np.asarray(policy) * self.rewards).sum(axis=1)
        return (
            (1 - self.discount) * self.rewards + self.discount * self.transitions @ values - values[:, None]
        )

    def advantage(self, policy, new_policy):
        return self.states(policy) @ (self.advantages(policy) * np.asarray(new_policy)).sum(axis=1)

    def opt(self, policy):
        return self.states(policy) @ self.advantages(policy).max(axis=1)
