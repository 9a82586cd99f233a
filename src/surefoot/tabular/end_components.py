"""End components: the sets of choices within which a policy can remain for ever, visiting all of them."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import sparse

from surefoot.tabular.base import ChoiceMask, ChoicePolicy, IndexArray, RealArray, StateMask
from surefoot.tabular.sparse_mdp import STOP, SparseMDP, StartDistribution


class EndComponents(NamedTuple):
    """The maximal end components of some choices."""

    choices: ChoiceMask  # those within a component
    states: StateMask
    labels: IndexArray  # equal for the states of one component, and distinct otherwise


def find_end_components(mdp: SparseMDP, allowed: ChoiceMask) -> EndComponents:
    """Remove the choices that leave their strongly connected component, until none does."""
    labels = mdp.components if allowed.all() else mdp.search_components(mdp.states, allowed)[0]
    while True:
        internal = allowed & mdp.find_internal_choices(labels)
        if labels.max() + 1 == mdp.state_count or (internal == allowed).all():
            return EndComponents(internal, mdp.find_owner_states(internal), labels)
        allowed = mdp.remove_dead_ends(internal)
        labels = mdp.search_components(mdp.states, allowed)[0]


def find_proper_choices(mdp: SparseMDP, allowed: ChoiceMask, targets: StateMask) -> ChoiceMask:
    """Return the `allowed` choices after which some policy still reaches `targets` with probability 1.

    Each target must have an allowed choice that leads only to targets.
    """
    while True:
        proper = mdp.remove_dead_ends(allowed & (mdp.compute_distances(targets, allowed) >= 0)[mdp.owners])
        if (proper == allowed).all():
            return proper
        allowed = proper


class Quotient:
    """A model with each end component collapsed to one node, where stopping means remaining in it.

    Args:
        mdp: The model.
        components: The components to collapse.
        allowed: The choices to keep. Those within a component are dropped in any case.
        can_stop: The states whose node gets a stopping choice. So does a node that has no other choice.

    Attributes:
        mdp: The quotient. Its nodes are numbered with successors first, as far as cycles permit.
        nodes: The node of each state.
        rows: For each choice of the quotient, the original choice or `STOP`.
    """

    def __init__(
        self, mdp: SparseMDP, components: EndComponents, allowed: ChoiceMask, can_stop: StateMask
    ) -> None:
        self._original, self._components = mdp, components
        node_count = int(components.labels.max()) + 1
        representatives = np.empty(node_count, np.int32)
        representatives[components.labels] = mdp.states
        order = mdp.postorder[representatives[components.labels[mdp.postorder]] == mdp.postorder]
        ranks = np.empty(node_count, np.int32)
        ranks[components.labels[order]] = np.arange(node_count, dtype=np.int32)
        self.nodes = ranks[components.labels]
        kept = np.flatnonzero(allowed & ~components.choices).astype(np.int32)
        kept_nodes = self.nodes[mdp.owners[kept]]
        counts = np.bincount(kept_nodes, minlength=node_count)
        self.has_stop = counts == 0
        self.has_stop[self.nodes[can_stop]] = True
        keys = np.append(np.flatnonzero(self.has_stop), kept_nodes)
        rows = np.append(np.full(len(keys) - len(kept), STOP, np.int32), kept)
        # Transposing a matrix with one entry per column is a counting sort.
        grouped = sparse.csc_array((rows, keys, np.arange(len(keys) + 1)), (node_count, len(keys))).tocsr()
        self.rows, quotient = grouped.data, mdp.select_rows(grouped.data, grouped.indptr, self.nodes)
        is_acyclic = node_count == mdp.components.max() + 1 and bool((quotient.diagonal > 0).all())
        self.mdp = replace(quotient, is_ordered=True) if is_acyclic else quotient

    def project_rewards(self, rewards: RealArray, stop_rewards: RealArray | None = None) -> RealArray:
        """Map the rewards of the choices, and those of stopping in each state (0 by default)."""
        node_rewards = self.mdp.precision.create_zeros(self.mdp.state_count)
        if stop_rewards is not None:
            node_rewards[self.nodes] = stop_rewards
        projected = rewards[self.rows]
        projected[self.mdp.offsets[:-1][self.has_stop]] = node_rewards[self.has_stop]
        return projected

    def project_start(self, start: StartDistribution) -> StartDistribution:
        probabilities = self.mdp.sum_by_label(start.probabilities, self.nodes, self.mdp.state_count)
        return StartDistribution(probabilities, self.mdp.precision)

    def find_proper_policy(self) -> ChoicePolicy:
        """Return a policy of the quotient that stops with probability 1."""
        first_choices = self.mdp.offsets[:-1].copy()
        return first_choices if self.mdp.is_ordered else self.mdp.route_to(self.has_stop, first_choices)

    def lift_policy(self, node_policy: ChoicePolicy, stay_policy: ChoicePolicy) -> ChoicePolicy:
        """Return the equivalent original policy. Where `node_policy` stops, it follows `stay_policy`."""
        mdp, rows = self._original, self.rows[node_policy][self.nodes]
        policy = np.where(rows == STOP, stay_policy, rows)
        is_exit = mdp.owners[policy] == mdp.states
        return policy if is_exit.all() else mdp.route_to(is_exit, policy, self._components.choices)
