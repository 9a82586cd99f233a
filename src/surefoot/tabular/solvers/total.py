"""The total criterion: the expected undiscounted sum, over the proper policies.

A policy is proper if it reaches the absorbing set with probability 1. That set consists of the terminal
states and, unless `must_terminate`, the end components of idle choices.
"""

from collections.abc import Iterator

import numpy as np

from surefoot.core.errors import Unbounded
from surefoot.tabular.base import (
    ChoiceMask,
    ChoiceMixture,
    ChoicePolicy,
    ChoiceProbabilities,
    IndexArray,
    Real,
    RealArray,
)
from surefoot.tabular.chain_evaluation import ZERO_GAIN_TOLERANCE, ChainEvaluator
from surefoot.tabular.end_components import EndComponents, Quotient, find_end_components, find_proper_choices
from surefoot.tabular.markov_chain import RecurrentClasses
from surefoot.tabular.model import FiniteCMDP
from surefoot.tabular.precision import Precision, PrecisionError
from surefoot.tabular.solvers.planner import Column, Planner, Response, WeightedColumns
from surefoot.tabular.solvers.policy_iteration import (
    ImproperPolicyError,
    prove_upper_bound,
    run_policy_iteration,
)
from surefoot.tabular.solvers.problem import Problem
from surefoot.tabular.sparse_mdp import StartDistribution

#: Once a cycle with zero gain is met, the rewards within end components are lowered by this fraction.
ZERO_GAIN_PENALTY = 10 * ZERO_GAIN_TOLERANCE
#: The part of the target gap and of each limit's tolerance that reaching an unvisited cycle may use.
DETOUR_ALLOWANCE = 1 / 8
#: The totals of a ray are shifted by this power of epsilon times their error bounds.
RAY_SHIFT_EXPONENT = -0.25
ADVICE = "Use a discount below 1, a horizon, or the average criterion."


class NoProperPolicy(Unbounded):
    """From some start state, every policy may accumulate rewards or costs for ever."""


class TotalPlanner(Planner):
    """Policy iteration on the quotient by the idle end components, where every remaining cycle counts.

    Attributes:
        allowed: The choices of the proper policies.
        can_stop: The absorbing set.
        default_policy: Proper from every state where any policy is.

    Raises:
        Unbounded: No policy is proper, or an improper one has a positive gain within the limits.
    """

    _node_policy: ChoicePolicy

    def __init__(self, problem: Problem, precision: Precision) -> None:
        super().__init__(problem, precision)
        self._penalty, self._ray_keys = 0.0, set[bytes]()
        # A limit of 0 on a non-negative cost excludes choices, which no multiplier does within a cycle.
        is_forbidden = (problem.signals[1:][(problem.limits == 0) & (problem.tolerances == 0)] > 0).any(
            axis=0
        )
        permitted = self.mdp.remove_dead_ends(~is_forbidden) if is_forbidden.any() else ~is_forbidden
        improper = self._analyze_graph(permitted)
        if not problem.model.must_terminate and (traps := self._cycles.choices & ~self.allowed).any():
            reachable = self.mdp.find_reachable_states(self.start.mask, permitted)[self.mdp.owners]
            self._check_traps(traps & reachable & (problem.signals[1:] <= 0).all(axis=0))
        if len(improper) and is_forbidden.any():  # column generation then proves the infeasibility
            improper = self._analyze_graph(np.ones_like(permitted))
        if len(improper):
            raise NoProperPolicy(
                f"The total is unbounded: from state {problem.model.get_state_name(improper[0])}, no policy "
                f"reaches a terminal state with probability 1. {ADVICE}"
            )
        if not len(problem.limits):
            self._check_positive_cycles()
        self._set_quotient()

    @property
    def default_policy(self) -> ChoicePolicy:
        return self._quotient.lift_policy(self._quotient.find_proper_policy(), self._stay_policy)

    def maximize(self, rewards: RealArray, tolerance: float | None) -> Response | Column:
        quotient = self._quotient
        node_rewards = quotient.project_rewards(self._penalize_cycles(rewards))
        try:
            policy, values = run_policy_iteration(quotient.mdp, node_rewards, self._node_policy)
        except ImproperPolicyError as error:
            return self._handle_cycle(error, quotient, rewards) or self.maximize(rewards, tolerance)
        self._node_policy = policy

        def prove_bound() -> Real:
            proof_quotient = self._collapse_free_cycles(rewards)
            try:
                node_rewards = proof_quotient.project_rewards(self._penalize_cycles(rewards))
                solution = policy, values
                if proof_quotient is not quotient or self._penalty:
                    solution = run_policy_iteration(
                        proof_quotient.mdp, node_rewards, proof_quotient.find_proper_policy()
                    )
                return prove_upper_bound(
                    proof_quotient.mdp, proof_quotient.project_start(self.start), node_rewards, *solution
                )
            except ImproperPolicyError as error:
                if self._handle_cycle(error, proof_quotient, rewards):
                    raise
            return prove_bound()

        lifted = quotient.lift_policy(policy, self._stay_policy)
        return Response(
            lifted, self._node_start.compute_mean(values), prove_bound, guess=values[quotient.nodes]
        )

    def count_visits(self, policy: ChoicePolicy) -> RealArray:
        return RecurrentClasses(self.mdp.select_rows(policy)).count_transient_visits(self.start)

    def combine(self, columns: WeightedColumns) -> Iterator[ChoiceMixture]:
        """A stationary policy cannot stop in an end component with a probability between 0 and 1.

        If the columns disagree on that, they are mixed, and the first takes up the rays.
        """
        vertices = [(weight, column) for weight, column in columns if column.cycle_state is None]
        terms = [(weight, x.policy, self.count_visits(x.policy)) for weight, x in vertices]
        rays = [
            (weight, x.policy, self._count_cycle_visits(x.policy, x.cycle_state))
            for weight, x in columns
            if x.cycle_state is not None
        ]
        yield [(1.0, self._merge_rays(terms, rays))]
        if len(vertices) > 1 and (self.can_stop & ~self.problem.model.terminal).any():
            mixture = self.to_mixture(vertices)
            for index in range(len(vertices) if rays else 1):
                merged = (mixture[index][0], self._merge_rays([terms[index]], rays))
                yield [*mixture[:index], merged, *mixture[index + 1 :]]

    def _analyze_graph(self, permitted: ChoiceMask) -> IndexArray:
        """Find the absorbing set and the proper choices. Return the start states that have none."""
        mdp, model = self.mdp, self.problem.model
        self._cycles = self._idle = find_end_components(mdp, permitted)
        if (self._cycles.choices & ~self.problem.idle).any():
            self._idle = find_end_components(mdp, self._cycles.choices & self.problem.idle)
        self.can_stop, self.allowed = model.terminal if model.must_terminate else self._idle.states, permitted
        idle_choices, self._stay_policy = np.flatnonzero(self._idle.choices), mdp.offsets[:-1].copy()
        self._stay_policy[mdp.owners[idle_choices[::-1]]] = idle_choices[::-1]
        if (self._cycles.states & ~self.can_stop).any():
            self.allowed = find_proper_choices(mdp, permitted, self.can_stop)
        return np.flatnonzero(self.start.mask & ~mdp.find_owner_states(self.allowed))

    def _set_quotient(self) -> None:
        self._quotient = Quotient(self.mdp, self._idle, self.allowed, self.can_stop)
        self._node_start = self._quotient.project_start(self.start)
        self._node_policy = self._quotient.find_proper_policy()

    def _collapse_free_cycles(self, rewards: RealArray) -> Quotient:
        """Return the quotient by the end components with no `rewards`, on which no proof can be strict.

        They are more than the idle ones where a cost's multiplier is 0.
        """
        free = self.allowed & self._cycles.choices & (rewards == 0)
        if not (free & ~self.problem.idle).any():
            return self._quotient
        return Quotient(
            self.mdp, find_end_components(self.mdp, free | self._idle.choices), self.allowed, self.can_stop
        )

    def _penalize_cycles(self, rewards: RealArray) -> RealArray:
        if not self._penalty:
            return rewards
        return np.where(
            self._cycles.choices, rewards - self.precision.to_number(self._penalty) * abs(rewards), rewards
        )

    def _handle_cycle(
        self, error: ImproperPolicyError, quotient: Quotient, rewards: RealArray
    ) -> Column | None:
        """Return the cycle as a ray, or None after changing the problem so that the cycle does not recur."""
        mdp = self.mdp
        reachable = self.allowed & mdp.find_reachable_states(self.start.mask, self.allowed)[mdp.owners]
        state = int(np.flatnonzero(quotient.nodes == error.state)[0])
        if not reachable[mdp.offsets[state] : mdp.offsets[state + 1]].any():
            self.allowed = reachable
            self._set_quotient()
            return None
        policy = quotient.lift_policy(error.policy, self._stay_policy)
        state = int(mdp.owners[quotient.rows[error.policy[error.state]]])
        sign, ray = self._evaluate_cycle(policy, state, rewards)
        if sign > 0 and (key := ray.totals.astype(float).tobytes()) not in self._ray_keys:
            self._ray_keys.add(key)
            return ray
        if sign or self._penalty:
            raise error
        self._penalty = ZERO_GAIN_PENALTY
        return None

    def _evaluate_cycle(self, policy: ChoicePolicy, state: int, rewards: RealArray) -> tuple[float, Column]:
        """Return the sign of the gain of the class of `state`, and its ray.

        The ray's totals are rounded in its favour, so that the next multipliers make its gain negative.
        """
        chain = self.mdp.select_rows(policy)
        chain = chain.stop_at(chain.components != chain.components[state])
        evaluator, zeros = ChainEvaluator(chain, self.start), self.precision.create_zeros(chain.state_count)
        (sign,), totals = evaluator.compute_gain_signs(rewards[policy], zeros), []
        for index, signal in enumerate(self.signals[:, policy]):
            (gain,), (error,) = evaluator.bound_class_gains(signal, zeros)
            totals.append(
                gain
                + (-1 if index else 1)
                * self.precision.epsilon ** self.precision.to_number(RAY_SHIFT_EXPONENT)
                * error
            )
        return sign, Column(policy, np.array(totals), state)

    def _check_positive_cycles(self) -> None:
        """Raise `Unbounded` if a reachable end component has only positive rewards.

        This needs no arithmetic. Policy iteration can instead meet a cycle that mixes too slowly to evaluate.
        """
        if (choices := self.allowed & self._cycles.choices & (self.problem.signals[0] > 0)).any():
            states = find_end_components(self.mdp, choices).states
            if (states := states & self.mdp.find_reachable_states(self.start.mask, self.allowed)).any():
                raise make_unbounded_error(self.problem.model, int(states.argmax()))

    def _check_traps(self, choices: ChoiceMask) -> None:
        """Raise `Unbounded` if `choices`, which belong to no proper policy, have a cycle of positive gain."""
        mdp, rewards = self.mdp, self.signals[0]
        if not (rewards[choices] > 0).any():
            return
        singletons = EndComponents(np.zeros_like(choices), np.zeros(mdp.state_count, bool), mdp.states)
        quotient = Quotient(mdp, singletons, choices, can_stop=~singletons.states)
        penalized = rewards - self.precision.to_number(ZERO_GAIN_PENALTY) * abs(rewards)
        try:
            run_policy_iteration(
                quotient.mdp, quotient.project_rewards(penalized), quotient.find_proper_policy()
            )
        except ImproperPolicyError as error:
            state = int(np.flatnonzero(quotient.nodes == error.state)[0])
            policy = quotient.lift_policy(error.policy, self._stay_policy)
            if self._evaluate_cycle(policy, state, rewards)[0] > 0:
                raise make_unbounded_error(self.problem.model, state) from None
            raise

    def _count_cycle_visits(self, policy: ChoicePolicy, state: int) -> RealArray:
        start = StartDistribution(self.precision.to_array(self.mdp.states == state), self.precision)
        return RecurrentClasses(self.mdp.select_rows(policy)).compute_limiting_distribution(start)

    def _merge_rays(
        self,
        terms: list[tuple[Real, ChoicePolicy, RealArray]],
        rays: list[tuple[Real, ChoicePolicy, RealArray]],
    ) -> ChoiceProbabilities:
        """Return the stationary policy with the occupancy of `terms` and `rays`.

        If no term enters a ray's cycle, the optimum is a supremum. A rare detour then comes within tolerance.
        """
        occupancy, default = self.mix_occupancies(terms + rays), self.mdp.encode_policy(terms[0][1])
        is_visited = np.sum([visits for *_, visits in terms], axis=0) > 0
        if all(is_visited[visits > 0].any() for *_, visits in rays):
            return self.to_probabilities(occupancy, default)
        mdp, problem = self.mdp, self.problem
        stops = RecurrentClasses(mdp.select_rows(terms[0][1])).mask[mdp.owners]
        uniform = self.to_probabilities(self.precision.to_array(self.allowed & ~stops), default)
        chain = mdp.induce_chain(uniform, self.signals)[0]
        visits = RecurrentClasses(chain).count_transient_visits(self.start)
        detour = visits[mdp.owners] * mdp.normalize_policy(uniform)
        totals, detour_totals = ((self.signals @ x).astype(float) for x in (occupancy, detour))
        allowances = np.append(problem.get_target_gap(totals[0]), problem.tolerances) * DETOUR_ALLOWANCE
        weight = np.nanmin([DETOUR_ALLOWANCE, *(allowances / (abs(detour_totals) + abs(totals)))])
        if not weight:
            raise PrecisionError("the optimum is a supremum that no policy within the limits approaches")
        return self.to_probabilities(occupancy + self.precision.to_number(weight) * detour, default)


def make_unbounded_error(model: FiniteCMDP, cycle_state: int) -> Unbounded:
    name = model.get_state_name(cycle_state)
    return Unbounded(f"The total is unbounded: a cycle through state {name} has positive gain. {ADVICE}")
