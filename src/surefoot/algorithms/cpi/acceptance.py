"""The search for an update among a chooser's candidates: screening on a pilot, then one sequential test."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from surefoot.algorithms.cpi.loop import BudgetExhausted
from surefoot.algorithms.cpi.paired_bounds import AlphaAllocation, PairedEvaluator, PolicySamples
from surefoot.algorithms.cpi.paired_sampler import EpisodeStream, PairedSampler
from surefoot.algorithms.cpi.power import (
    CANDIDATE_SAMPLE_RATIO,
    LAST_INTERIM_ALPHA_FRACTION,
    PairedEstimate,
    ZScores,
)
from surefoot.algorithms.cpi.result import UpdateKind
from surefoot.algorithms.cpi.state import Attempt, AttemptOutcome, SamplingState
from surefoot.constraints.limit import from_upper_form, get_limit_values
from surefoot.core.trajectory import EpisodeStatistics
from surefoot.evaluation.certificate import Comparison
from surefoot.policies.mixture import Component, Mixture

#: The mixture weights that are screened if no candidate is likely to pass on its own.
PARTIAL_MIXTURE_WEIGHTS = (0.5, 0.25)
#: One policy's pilot takes this fraction of the round's evaluation steps, and at least the minimum count.
PILOT_BUDGET_FRACTION, MIN_PILOT_COUNT = 0.05, 12
MIN_PAIR_COUNT = 16
#: A test is planned for this fraction of its steps, as the pilot's episodes may have been short.
PLANNED_BUDGET_FRACTION = 0.95
#: The sample sizes of a test, as multiples of its pairs, and the fraction of alpha that the fixed-sample
#: bounds have at each. The first is only for futility stopping: a few pairs may miss a rare large loss.
INTERIM_ANALYSES = (
    (0.25, 0.0),
    (0.5, 1 - 2 * LAST_INTERIM_ALPHA_FRACTION),
    (1.0, LAST_INTERIM_ALPHA_FRACTION),
    (CANDIDATE_SAMPLE_RATIO, LAST_INTERIM_ALPHA_FRACTION),
)
#: A candidate with this z-score is likely to pass. One below the minimum is not tested; the last round has
#: no other use for its budget. A test stops for futility below the last value.
LIKELY_Z_SCORE, MIN_Z_SCORE, MIN_LAST_ROUND_Z_SCORE, FUTILITY_Z_SCORE = 1.0, -1.0, -2.5, -2.0


class Round(NamedTuple):
    """The resources and the rules of one search."""

    steps: float  # for the pilots and the test
    samples: float  # the restarts for the same
    delta_fraction: float  # of the remaining δ, for the test
    min_test_steps: float  # of the pairs on which an update is accepted
    min_gain: float  # in units of the return
    may_lose_return: bool  # whether a recovery update is allowed without a gain
    is_last: bool

    def get_affordable_count(self, mean_length: float, restarts_per_sample: int = 1) -> int:
        return int(min(self.steps / mean_length, self.samples / restarts_per_sample))


class AcceptedUpdate(NamedTuple):
    policy: Mixture
    kind: UpdateKind
    mixture_weight: float
    comparison: Comparison


class _Variant(NamedTuple):
    """A mixture of the current policy and one candidate, with its pilot."""

    name: str
    mixture_weight: float
    policy: Mixture
    pilot: EpisodeStatistics
    estimate: PairedEstimate


def classify_update(comparison: Comparison, round_: Round, state: SamplingState) -> UpdateKind | None:
    """Return the kind of update that `comparison` certifies, or None.

    "large": the candidate meets the limits and has a higher return. "recovery": for each limit the candidate
    meets it or has a lower cost, and the current policy violates one or has a lower return. During a
    recovery, a candidate that meets the limits needs nothing else.

    Before the last round, a recovery must end clearly inside or outside the limits. A policy in between
    may already meet them, and then its successor could lose return for nothing.
    """
    new, old = comparison.first, comparison.second
    has_gain = _has_gain(comparison, round_.min_gain)
    if new.verdict == "met" and has_gain:
        return "large"
    if new.verdict == "met" and state.is_recovering and round_.may_lose_return:
        return "recovery"
    if state.is_feasible or not (has_gain or (round_.may_lose_return and old.verdict == "violated")):
        return None
    if new.verdict == "undecided" and not round_.is_last:
        return None
    for name, cost in new.costs.items():
        difference = comparison.costs[name]
        max_change = difference.lower if cost.at_least else difference.upper
        if cost.verdict != "met" and (max_change is None or cost.constraint.sign * max_change >= 0):
            return None
    return "recovery"


class UpdateSearch:
    """Screens mixtures of the current policy and the candidates, and tests the most promising one.

    Screening uses no δ, as the test has its own episodes.

    Args:
        sampler: Draws the episodes.
        evaluator: Computes the bounds.
        state: Supplies δ and the streams, and receives the attempts.
        on_attempt: Called with each attempt.
        deterministic: Whether the only variants are the modes of the candidates, with the weight 1.
    """

    def __init__(
        self,
        sampler: PairedSampler,
        evaluator: PairedEvaluator,
        state: SamplingState,
        on_attempt: Callable[[Attempt], None] = lambda attempt: None,
        *,
        deterministic: bool = False,
    ) -> None:
        self.sampler, self.evaluator, self.state, self._on_attempt = sampler, evaluator, state, on_attempt
        self._largest_samples: dict[Mixture, EpisodeStatistics] = {}
        self._deterministic = deterministic
        self._pilot: EpisodeStream | None = None

    def find_samples(self, policy: Mixture) -> EpisodeStatistics | None:
        """Return the largest sample of the start policy or of a recent one, which is for estimates only."""
        return self._largest_samples.get(policy)

    def get_samples(self, policy: Mixture) -> EpisodeStatistics:
        """Like `find_samples`, but draw a pilot if there is none."""
        return self.find_samples(policy) or self.sample_pilot(policy)

    def is_estimated_feasible(self, policy: Mixture) -> bool:
        means, _ = self.evaluator.estimate_means(self.get_samples(policy))
        return bool((means[1:] <= get_limit_values(self.sampler.limits)).all())

    def sample_pilot(self, policy: Mixture, count: int = MIN_PILOT_COUNT) -> EpisodeStatistics:
        """Draw a new pilot of the current policy."""
        self._pilot = EpisodeStream(self.sampler, policy, self.state.allocate_stream(), [])
        return self.record_samples(policy, self._pilot.extend_to(count))

    def record_samples(self, policy: Mixture, episodes: EpisodeStatistics) -> EpisodeStatistics:
        if (known := self.find_samples(policy)) is None or len(known.lengths) < len(episodes.lengths):
            self._largest_samples[policy] = episodes
        for older in [*self._largest_samples][1:-2]:
            del self._largest_samples[older]
        return episodes

    def plan_alphas(self, round_: Round) -> AlphaAllocation:
        return AlphaAllocation.divide(
            round_.delta_fraction * self.state.counters.remaining_delta,
            has_limits=bool(self.sampler.limits),
            is_feasible=self.state.is_feasible,
        )

    def find_update(
        self, policy: Mixture, candidates: dict[str, Mixture], round_: Round
    ) -> AcceptedUpdate | None:
        """Return a certified update of `policy` towards one of `candidates`, or None."""
        simulator, alphas = self.sampler.simulator, self.plan_alphas(round_)
        if self._deterministic:
            candidates = {name: _to_mode(candidate) for name, candidate in candidates.items()}
        candidates = _remove_duplicates(candidates, policy)
        if not candidates:
            return None
        initial_steps, initial_samples = simulator.step_count, simulator.sample_count
        mean_length = self.get_samples(policy).lengths.mean()
        pilot_count = int(PILOT_BUDGET_FRACTION * round_.get_affordable_count(mean_length))
        old_pilot = self.sample_pilot(policy, max(pilot_count, MIN_PILOT_COUNT))

        def get_pair_count(variant: _Variant) -> int:
            remaining = round_._replace(
                steps=round_.steps - (simulator.step_count - initial_steps),
                samples=round_.samples - (simulator.sample_count - initial_samples),
            )
            pair_length = variant.pilot.lengths.mean() + old_pilot.lengths.mean()
            return int(PLANNED_BUDGET_FRACTION * remaining.get_affordable_count(pair_length, 2))

        def predict_z_scores(variant: _Variant) -> ZScores:
            return self._predict_z_scores(variant.estimate, max(get_pair_count(variant), 1), alphas, round_)

        def get_min_pair_count(variant: _Variant) -> int:
            pair_length = variant.pilot.lengths.mean() + old_pilot.lengths.mean()
            return max(math.ceil(round_.min_test_steps / pair_length), MIN_PAIR_COUNT)

        variants = [self._screen_variant(name, x, 1.0) for name, x in candidates.items()]
        best, score = _select_variant(variants, predict_z_scores, round_)
        if (
            score < LIKELY_Z_SCORE
            and not self._deterministic
            and get_pair_count(best) > get_min_pair_count(best)
        ):
            target = candidates[best.name]
            variants += [self._screen_variant(best.name, target, x) for x in PARTIAL_MIXTURE_WEIGHTS]
            best, score = _select_variant(variants, predict_z_scores, round_)
        pair_count, min_pair_count = get_pair_count(best), get_min_pair_count(best)
        if pair_count < min_pair_count or score < _get_min_z_score(round_):
            self._record_attempt(best, best.estimate, "screened", pair_count, alphas, round_)
            return None
        update, estimate = self._run_test(
            policy, old_pilot, best, (min_pair_count, pair_count), alphas, round_
        )
        self._record_attempt(best, estimate, "accepted" if update else "rejected", pair_count, alphas, round_)
        return update

    def _predict_z_scores(
        self, estimate: PairedEstimate, pair_count: int, alphas: AlphaAllocation, round_: Round
    ) -> ZScores:
        scores = estimate.predict_z_scores(pair_count, alphas, round_.min_gain)
        return scores._replace(is_recovering=self.state.is_recovering)

    def _screen_variant(self, name: str, candidate: Mixture, mixture_weight: float) -> _Variant:
        """Run the mixture on the seeds of the current policy's pilot."""
        assert self._pilot
        sampler, pilot = self.sampler, self._pilot
        policy = candidate
        if mixture_weight < 1:
            policy = pilot.policy.mix_with(candidate, mixture_weight, sampler.simulator.env_spec.uses_masks)
        episodes = sampler.sample_episodes(policy, pilot.stream, 0, pilot.episode_count)
        estimate = PairedEstimate.create(self.evaluator, episodes, pilot.episodes)
        return _Variant(name, mixture_weight, policy, episodes, estimate)

    def _run_test(
        self,
        policy: Mixture,
        old_pilot: EpisodeStatistics,
        variant: _Variant,
        pair_counts: tuple[int, int],
        alphas: AlphaAllocation,
        round_: Round,
    ) -> tuple[AcceptedUpdate | None, PairedEstimate]:
        """Run a group sequential test. Once the gain is shown, only the candidate is sampled.

        `pair_counts` has the fewest pairs on which it may accept, and the most that it draws.
        """
        min_pair_count, pair_count = pair_counts
        evaluator, state, stream = self.evaluator, self.state, self.state.allocate_stream()
        state.spend_delta(round_.delta_fraction)
        new_stream, old_stream = (
            EpisodeStream(self.sampler, x, stream, []) for x in (variant.policy, policy)
        )
        new_certifier = evaluator.create_certifier(variant.pilot, alphas.feasibility or alphas.gain)
        old_certifier = evaluator.create_certifier(old_pilot, alphas.recovery / 2 or alphas.gain)
        update, estimate, is_pairing = None, variant.estimate, True
        for multiple, fraction in INTERIM_ANALYSES:
            count = math.ceil(multiple * pair_count)
            if count + old_stream.episode_count > 2 * pair_count + 2:
                break
            try:
                new = PolicySamples(variant.policy, new_stream.extend_to(count), variant.pilot, fraction)
                if is_pairing:
                    old = PolicySamples(policy, old_stream.extend_to(count), old_pilot, fraction)
            except BudgetExhausted:
                break
            self.record_samples(policy, old.episodes)
            estimate = PairedEstimate.create(evaluator, new.episodes, old.episodes)
            scores = self._predict_z_scores(estimate, pair_count, alphas, round_)
            can_accept = fraction and count >= min_pair_count
            if can_accept and not (new.episodes.failed.all() or old.episodes.failed.all()):
                certificates = evaluator.certify(new_certifier, new), evaluator.certify(old_certifier, old)
                certificates = (
                    dataclasses.replace(certificates[0], attempt=state.counters.test_count),
                    certificates[1],
                )
                comparison = evaluator.compare(new, old, certificates, alphas)
                kind = classify_update(comparison, round_, state)
                if kind and not (update and _rank_evidence(comparison) < _rank_evidence(update.comparison)):
                    update = AcceptedUpdate(variant.policy, kind, variant.mixture_weight, comparison)
                if _has_gain(comparison, round_.min_gain):
                    is_pairing, scores = False, scores._replace(gain=math.inf)
                elif kind and scores.gain < FUTILITY_Z_SCORE:
                    is_pairing = False
                if (
                    kind
                    and not is_pairing
                    and (comparison.first.verdict == "met" or scores.feasible < FUTILITY_Z_SCORE)
                ):
                    break
            best_score = max(
                scores.get_feasible_update_score(round_.may_lose_return),
                scores.get_partial_recovery_score(round_.may_lose_return),
            )
            if best_score < FUTILITY_Z_SCORE:
                break
        if update:
            self.record_samples(variant.policy, new_stream.episodes)
            state.record_update(update.comparison)
        return update, estimate

    def _record_attempt(
        self,
        variant: _Variant,
        estimate: PairedEstimate,
        outcome: AttemptOutcome,
        pair_count: int,
        alphas: AlphaAllocation,
        round_: Round,
    ) -> None:
        limits, counters = self.sampler.limits, self.state.counters
        required_count = estimate.get_required_pair_count(alphas, round_.min_gain)
        attempt = Attempt(
            steps=self.sampler.simulator.step_count,
            chooser_steps=counters.chooser_steps,
            candidate=variant.name,
            mixture_weight=variant.mixture_weight,
            outcome=outcome,
            pair_count=estimate.pair_count,
            gain=estimate.gain,
            gain_standard_error=estimate.gain_standard_error,
            costs=dict(zip(limits, from_upper_form(limits, estimate.new.mean).tolist(), strict=True)),
            required_budget_ratio=required_count
            and max(required_count, MIN_PAIR_COUNT) / max(pair_count, estimate.pair_count),
        )
        counters.attempts.append(attempt)
        self._on_attempt(attempt)


def _to_mode(policy: Mixture) -> Mixture:
    """Replace a lone component by its mode, so that a chooser can still explore around the result."""
    if len(policy.components) > 1:
        return policy.to_deterministic()
    kind, content = policy.components[0]
    if kind == "network":
        return policy.with_component(Component(kind, content.to_deterministic()))
    if kind == "table":
        return policy.with_component(Component(kind, np.eye(policy.noise_size)[content.argmax(axis=1)]))
    return policy


def _remove_duplicates(candidates: dict[str, Mixture], policy: Mixture) -> dict[str, Mixture]:
    """Return the candidates that differ from `policy` and from every earlier one."""
    names: dict[object, str | None] = {(policy.sha256, *policy.controllers): None}
    for name, candidate in candidates.items():
        names.setdefault((candidate.sha256, *candidate.controllers), name)
    return {name: candidates[name] for name in names.values() if name}


def _select_variant(
    variants: Iterable[_Variant], predict_z_scores: Callable[[_Variant], ZScores], round_: Round
) -> tuple[_Variant, float]:
    """Return the variant of highest gain among those that are likely to pass, or else the likeliest one.

    A variant that only lowers the violation is considered if none is likely enough to meet the limits.
    """
    scored = [(variant, predict_z_scores(variant)) for variant in variants]
    selections = []
    for get_score in (ZScores.get_feasible_update_score, ZScores.get_partial_recovery_score):
        pairs = [(variant, get_score(scores, round_.may_lose_return)) for variant, scores in scored]
        selections.append(max(pairs, key=lambda x: (min(x[1], LIKELY_Z_SCORE), x[0].estimate.gain)))
    testable = (pair for pair in selections if pair[1] >= _get_min_z_score(round_))
    return next(itertools.chain(testable, selections))


def _get_min_z_score(round_: Round) -> float:
    return MIN_LAST_ROUND_Z_SCORE if round_.is_last else MIN_Z_SCORE


def _has_gain(comparison: Comparison, min_gain: float) -> bool:
    return comparison.better == "first" and (comparison.return_.lower or 0) >= min_gain


def _rank_evidence(comparison: Comparison) -> tuple[bool, bool]:
    return comparison.first.verdict == "met", comparison.better == "first"
