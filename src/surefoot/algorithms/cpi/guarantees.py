"""The guarantees of CPI from samples, and the checks of their assumptions."""

import dataclasses

import numpy as np

from surefoot.algorithms.cpi import loop
from surefoot.algorithms.cpi.loop import CPIOutcome
from surefoot.algorithms.cpi.result import Guarantees, is_memoryless
from surefoot.algorithms.cpi.sampled import SampledCPIProblem
from surefoot.algorithms.cpi.simulator import MeteredSimulator
from surefoot.evaluation.certificate import Certificate, Comparison
from surefoot.policies.mixture import ControllerStates, Mixture

#: A time limit is ignored if the steps after it are worth at most this fraction of ε.
NEGLIGIBLE_EPSILON_FRACTION = 1e-3
#: The most steps of the episode that tests a controller for memory.
MAX_PROBE_STEPS = 64


def compute_sampled_guarantees(
    problem: SampledCPIProblem,
    outcome: CPIOutcome[Mixture],
    comparison: Comparison | None,
    *,
    max_episode_steps: int | None,
    dependence_reason: str | None,
) -> Guarantees:
    """Return the claims that the run certified and whose assumptions hold.

    A comparison of two policies needs only independent rollouts. The bound on OPT is over policies of the
    observation, so it covers every policy only if the observation is a Markov state.

    Args:
        problem: The problem after the run.
        outcome: The outcome of the loop.
        comparison: The returned policy against the start policy.
        max_episode_steps: The environment's time limit.
        dependence_reason: Why the rollouts are not independent, or None if they are.
    """
    test, limits, updates = problem.advantage_test, problem.limits, outcome.history[:-1]
    notes = _list_assumptions(problem, outcome, comparison)
    is_valid = not dependence_reason and (test is None or test.is_range_valid)
    has_gains = all((record["gain"] or 0) > 0 for record in updates)
    max_update_count = loop.get_max_update_count(problem.reward_width, outcome.final_epsilon)
    if not has_gains:
        notes.append(
            "A recovery update lowered the violation of the limits, with no certified gain in return."
        )
    near_greedy = False
    if limits:
        notes.append("Within limits OPT need not be small.")
    elif test is None:
        notes.append("OPT is bounded only for discrete observations and actions and a discounted return.")
    elif not outcome.epsilon:
        notes.append("OPT is not shown to be small: the run ended before the stopping test was met.")
    elif test.certify_near_greedy(outcome.policy, outcome.epsilon, problem.initial_epsilon):
        near_greedy = not dependence_reason
    elif problem.simulator.reward_width:
        notes.append("OPT < 2ε only if the chooser is ε-greedy, which it is not proved to be.")
    if dependence_reason:
        notes.insert(
            0, f"Nothing is shown, because the rollouts are not independent samples. {dependence_reason}"
        )
    if near_greedy and (hidden_state := _find_hidden_state(problem, outcome, max_episode_steps)):
        near_greedy = False
        notes.append(f"OPT < 2ε is shown only among policies of the observation, which omits {hidden_state}.")
    has_recovery = any(record["step"] == "recovery" for record in updates)
    return Guarantees(
        improves=bool(is_valid and updates and has_gains),
        few_updates=is_valid and len(updates) <= max_update_count,
        near_greedy=near_greedy,
        feasible=bool(is_valid and comparison and comparison.first.verdict == "met") if limits else None,
        probability=1 - problem.config.delta,
        notes=tuple(notes),
        lowers_violation=is_valid if has_recovery else None,
    )


def withhold_verdicts(comparison: Comparison, reason: str) -> Comparison:
    """Return `comparison` with every verdict that favors a policy replaced by "undecided"."""

    def withhold(certificate: Certificate) -> Certificate:
        costs = {name: dataclasses.replace(x, verdict="undecided") for name, x in certificate.costs.items()}
        return dataclasses.replace(certificate, verdict="undecided", costs=costs, reason=reason)

    return dataclasses.replace(
        comparison, first=withhold(comparison.first), second=withhold(comparison.second), better="undecided"
    )


def find_controller_dependence(
    simulator: MeteredSimulator, policy: Mixture, rng: np.random.Generator
) -> str | None:
    """Return the reason if a controller in `policy` carries state from one rollout to the next."""
    if (controllers := ControllerStates([policy])).supports_interleaving():
        return None
    simulator.require_samples(1)
    simulator.start_episodes(1, rng)
    observations, env_indices = [], np.arange(1)
    for _ in range(MAX_PROBE_STEPS):
        batch = simulator.get_observations(env_indices)
        observations += batch.raw or []
        actions = policy.select_actions(controllers.advance(batch, [0]), policy.draw_noise(rng, 1))
        if simulator.step_envs(env_indices, policy.actions.decode(actions)).episode_ended.any():
            break
    if any(controller.leaks_state_between_episodes(observations) for controller in policy.controllers):
        return "start_policy has memory that cannot be copied, and no reset(). Give it a reset()."
    return None


def _list_assumptions(
    problem: SampledCPIProblem, outcome: CPIOutcome[Mixture], comparison: Comparison | None
) -> list[str]:
    simulator, test, notes = problem.simulator, problem.advantage_test, []
    if not simulator.has_reward_range:
        notes += [
            f"Update {index}: {update.method}."
            for index, update in enumerate(outcome.comparisons, start=1)
            if update
        ]
        if comparison and outcome.comparisons and comparison not in outcome.comparisons:
            notes.append(f"Against the start policy: {comparison.method}.")
        if test or (problem.criterion.discount is not None and not problem.criterion.has_time_limit):
            low, high = simulator.low[0], simulator.high[0]
            notes.append(
                f"They assume that the reward stays within {low:g} to {high:g}, the range that was seen."
            )
    if test and not test.is_range_valid:
        notes.append("The reward's range grew after an update had relied on it. Declare reward_range=.")
    if problem.criterion.discount is None and problem.search.sampler.truncation_count:
        notes.append(
            f"The return is that of an episode's first {problem.criterion.max_rollout_steps:,} steps."
        )
    if simulator.failure_count:
        notes.append(
            f"The simulator failed in {simulator.failure_count:,} rollouts, which count as the worst case."
        )
    if comparison and problem.limits:
        notes.append(f"{comparison.first.headline} ({comparison.first.basis}).")
        if any(cost.pessimistic_bound is None for cost in comparison.first.costs.values()):
            notes.append("A limited cost was never seen, so nothing bounds it. Declare cost_range=.")
    if test and test.estimator:
        notes.append("They assume that your estimator is within ε/3.")
    return notes


def _find_hidden_state(
    problem: SampledCPIProblem, outcome: CPIOutcome[Mixture], max_episode_steps: int | None
) -> str | None:
    """Describe the state that affects the return and is not in the observation, if there is any."""
    tail_weight = problem.discount**max_episode_steps if max_episode_steps else 0.0
    tolerance = NEGLIGIBLE_EPSILON_FRACTION * outcome.final_epsilon
    if problem.simulator.truncation_count or tail_weight * problem.simulator.reward_width > tolerance:
        return "the time until the episode is truncated"
    return None if is_memoryless(outcome.policy) else "the memory of start_policy"
