"""Builds the `Improvement` of a run from samples."""

from dataclasses import dataclass

from surefoot.algorithms.cpi import loop
from surefoot.algorithms.cpi.diagnosis import Diagnosis, diagnose_run
from surefoot.algorithms.cpi.final_comparison import compare_with_start
from surefoot.algorithms.cpi.guarantees import compute_sampled_guarantees, withhold_verdicts
from surefoot.algorithms.cpi.loop import CPIOutcome
from surefoot.algorithms.cpi.paired_bounds import unwrap_policy
from surefoot.algorithms.cpi.result import Improvement
from surefoot.algorithms.cpi.sampled import SampledCPIProblem
from surefoot.evaluation.certificate import Comparison
from surefoot.policies.mixture import Mixture


@dataclass(frozen=True)
class ResultBuilder:
    """`dependence_reason` says why the episodes are not independent, and is None if they are."""

    problem: SampledCPIProblem
    start_policy: Mixture
    max_episode_steps: int | None
    dependence_reason: str | None

    def build_provisional_result(
        self, outcome: CPIOutcome[Mixture]
    ) -> tuple[CPIOutcome[Mixture], Improvement]:
        """Return the outcome and the result that the run has if it is killed before its next update."""
        epsilon = outcome.history[-1]["epsilon"] if outcome.history else self.problem.initial_epsilon
        record = loop.create_history_record(
            self.problem, outcome, self.problem.config.epsilon or epsilon, None
        )
        outcome = CPIOutcome(
            outcome.policy, [*outcome.history, record], outcome.comparisons, ending="interrupted"
        )
        return outcome, self._build_result(outcome, self._compare(outcome, may_sample=False))

    def build_final_result(self, outcome: CPIOutcome[Mixture]) -> Improvement:
        """Run the final comparison. An exception in it is recorded in `outcome`, as one in the loop is."""
        comparison = None
        if outcome.ending in ("budget", "converged"):
            with loop.record_error(self.problem, outcome):
                comparison = self._compare(outcome, may_sample=True)
        outcome.history[-1].update(self.problem.compute_metrics(outcome.policy))
        return self._build_result(outcome, comparison or self._compare(outcome, may_sample=False))

    def _compare(self, outcome: CPIOutcome[Mixture], *, may_sample: bool) -> Comparison | None:
        comparison = compare_with_start(
            self.problem, self.start_policy, outcome.policy, outcome.comparisons, may_sample=may_sample
        )
        if comparison and self.dependence_reason:
            return withhold_verdicts(comparison, self.dependence_reason)
        return comparison

    def _build_result(self, outcome: CPIOutcome[Mixture], comparison: Comparison | None) -> Improvement:
        problem, last_record = self.problem, outcome.history[-1]
        guarantees = compute_sampled_guarantees(
            problem,
            outcome,
            comparison,
            max_episode_steps=self.max_episode_steps,
            dependence_reason=self.dependence_reason,
        )
        problem.state.update_counters()
        diagnosis = (
            self._diagnose(outcome) if not outcome.update_count or guarantees.feasible is False else None
        )
        return Improvement(
            policy=unwrap_policy(outcome.policy),
            updates=outcome.update_count,
            history=outcome.history,
            eta=last_record["eta"],
            value=last_record["eta"] and last_record["eta"] * problem.criterion.horizon,
            costs=last_record["costs"],
            epsilon=outcome.final_epsilon,
            ending=outcome.ending,
            guarantees=guarantees,
            samples=problem.simulator.sample_count,
            steps=problem.simulator.step_count,
            limits={name: limit.value for name, limit in problem.limits.items()},
            comparison=comparison,
            reason=diagnosis.reason if diagnosis else None,
            required_steps=diagnosis.required_steps if diagnosis else None,
            criterion=problem.criterion.description,
            has_caps=None in problem.search.evaluator.known_widths,
            uses_masks=problem.simulator.env_spec.uses_masks,
            attempts=[*problem.state.counters.attempts],
        )

    def _diagnose(self, outcome: CPIOutcome[Mixture]) -> Diagnosis:
        problem, simulator = self.problem, self.problem.simulator
        if self.dependence_reason and outcome.update_count:
            return Diagnosis(self.dependence_reason)
        episodes = problem.search.find_samples(outcome.policy)
        return diagnose_run(
            problem.state.counters.attempts,
            problem.limits,
            ending=outcome.ending,
            steps=max(problem.planned_steps, simulator.step_count),
            mean_length=episodes.lengths.mean() if episodes else problem.criterion.episode_length,
            has_seen_reward=bool(simulator.reward_width),
            is_budget_spent=outcome.ending == "budget" and outcome.update_count != problem.config.max_updates,
        )
