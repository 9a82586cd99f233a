"""A run's timing: the estimate of its duration, and the step budgets that keep it within `time_limit`."""

import contextlib
import math
import time

import numpy as np

from surefoot.api.reference_policies import ReferencePolicies, ReferencePolicy
from surefoot.core.durations import get_start_time
from surefoot.core.run_config import RunConfig
from surefoot.data.collectors import HostCollector
from surefoot.data.rollout_runner import RolloutRunner
from surefoot.envs.base import EnvSpec
from surefoot.envs.factory import EnvFactory
from surefoot.evaluation.episode_sampler import get_pilot_size
from surefoot.policies.neural import Actor
from surefoot.statistics.power_analysis import MIN_SAMPLES, EvaluationPowerModel
from surefoot.training.time_budget import EvaluationDemand, RateTracker, plan_total_steps

# Kept for writing the results and closing the environments: seconds, plus a fraction of the limit.
_RESERVE_SECONDS, _RESERVE_FRACTION = 1.5, 0.03
_EVALUATION_TIME_MARGIN = 1.2  # for episodes that are longer or slower than in training
_EVALUATION_STEP_FRACTION = 0.4  # of training's steps: the default budget, and its first extension
_CLONING_TIME_FRACTION = 0.1  # DAgger may take three times as long, to cover whole episodes
_MIN_PLANNED_STEPS = 2000
_REPLAY_SECONDS_PER_STEP = 5e-4  # nominal, as the learner is chosen before it can be timed
# If episodes turn out never to end, the probe and the evaluation take several times the training's steps.
_UNDECLARED_LENGTH_DIVISOR = 4
_MAX_PROBE_STEPS, _PROBE_ROLLOUT_LENGTH, _PROBE_TIME_FRACTION = 200, 4, 0.01
_MIN_STEPS_PER_SECOND = 100  # assumed until a step has been timed, to size the conformance checks


class RunTimer:
    """Measures a run from its start. Without a time limit, every budget that it returns is infinite.

    Attributes:
        rates: Measured during training.
        references: The other policies that the final evaluation runs.
    """

    def __init__(self, run_config: RunConfig, scenario_count: int) -> None:
        self._run_config, self._start_time = run_config, get_start_time()
        self._scenario_count = max(scenario_count, 1)  # each is evaluated with the whole budget
        self._time_limit = run_config.time_limit or math.inf
        self.rates, self.references = RateTracker(), ReferencePolicies()

    @property
    def elapsed_seconds(self) -> float:
        return time.perf_counter() - self._start_time

    @property
    def remaining_seconds(self) -> float:
        """The time that is left for training and evaluation."""
        return (1 - _RESERVE_FRACTION) * self._time_limit - _RESERVE_SECONDS - self.elapsed_seconds

    def describe_overrun(self) -> str | None:
        if (elapsed_seconds := self.elapsed_seconds) <= self._time_limit:
            return None
        return (
            f"The run took {elapsed_seconds:.0f} s, more than its time_limit of {self._time_limit:g} s. "
            "Checking the environment, compiling, one update and a few episodes cannot be shortened."
        )

    def get_unmeasured_steps(self) -> int:
        """Return a step budget for the checks that precede any timing."""
        return math.ceil(min(self._run_config.steps, _MIN_STEPS_PER_SECOND * self._time_limit))

    def estimate_total_steps(
        self, factory: EnvFactory, env_spec: EnvSpec, actor: Actor, may_use_replay: bool
    ) -> int:
        """Return the step budget from which the learner and the batch shape are chosen."""
        run_config = self._run_config
        if not run_config.time_limit or factory.jax_env is not None:
            return run_config.steps
        seconds_per_step = self._time_environment(factory.resolve_for(env_spec), env_spec, actor)
        learner_seconds = _REPLAY_SECONDS_PER_STEP if may_use_replay else 0.0
        steps = self.remaining_seconds / (
            (1 + _EVALUATION_STEP_FRACTION) * seconds_per_step + learner_seconds
        )
        if not (env_spec.max_episode_steps or factory.declared_length):
            steps /= _UNDECLARED_LENGTH_DIVISOR
        min_steps = max(_MIN_PLANNED_STEPS, run_config.batch_size or 0, run_config.num_envs or 0)
        return int(min(max(steps, min_steps), run_config.steps))

    def get_max_cloning_steps(self) -> float:
        """Return the steps for which the start policy can label observations in its part of the time."""
        start = self.references.start_policy
        if not (start and start.extra_seconds_per_step):
            return math.inf
        return max(_CLONING_TIME_FRACTION * self.remaining_seconds / start.extra_seconds_per_step, 1)

    def plan_total_steps(
        self,
        completed_steps: int,
        runner: RolloutRunner,
        power_model: EvaluationPowerModel,
        episode_length: float,
    ) -> int:
        """Return the steps after which training must stop. Its last update may go beyond them."""
        env_count = runner.collector.env_count
        batch_size = env_count * runner.rollout_length
        if self._run_config.evaluation_steps:
            step_fraction, min_steps = 0.0, float(self._run_config.evaluation_steps)
        else:
            step_fraction, min_steps = _EVALUATION_STEP_FRACTION, 0.0
        if runner.has_episodes:
            episode_count = _count_required_episodes(runner, power_model) + env_count
            min_steps = max(min_steps, episode_count * episode_length)
        else:  # each reset runs for as long as training did, after a shorter pilot
            step_fraction = max(step_fraction, math.ceil(MIN_SAMPLES / env_count) + 0.5)
        references = self.references.to_list()
        demand = EvaluationDemand(
            step_fraction=step_fraction,
            min_steps=min_steps + batch_size,
            required_steps=(get_pilot_size(runner, MIN_SAMPLES) + env_count) * episode_length + batch_size,
            seconds_per_step=self._get_evaluation_seconds_per_step(references),
        )
        seconds = self.remaining_seconds - _sum_setup_seconds(references)
        total_steps = plan_total_steps(completed_steps, seconds, self.rates.training_seconds_per_step, demand)
        return min(total_steps - batch_size, self._run_config.steps)

    def get_max_evaluation_steps(self, pending_training_steps: int = 0) -> float:
        """Return the steps of each policy that fit after `pending_training_steps` more of training."""
        if not (self._run_config.time_limit and self.rates.update_count):
            return math.inf
        references = self.references.to_list()
        seconds = self.remaining_seconds - _sum_setup_seconds(references)
        seconds -= pending_training_steps * self.rates.training_seconds_per_step
        return max(seconds / self._get_evaluation_seconds_per_step(references), 1)

    def get_max_reference_steps(self, reference: ReferencePolicy) -> float:
        """Return the steps that fit for `reference`, once the policies before it have been evaluated."""
        if not (self._run_config.time_limit and self.rates.update_count):
            return math.inf
        references = self.references.to_list()
        pending = references if reference is references[0] else references[1:]
        seconds = self.remaining_seconds - _sum_setup_seconds(pending)
        return max(seconds / self._get_evaluation_seconds_per_step(pending, includes_trained=False), 1)

    def estimate_evaluation_seconds(self, step_count: float) -> float:
        references = self.references.to_list()
        seconds = step_count * self._get_evaluation_seconds_per_step(references) / _EVALUATION_TIME_MARGIN
        return seconds + _sum_setup_seconds(references)

    def _get_evaluation_seconds_per_step(
        self, references: list[ReferencePolicy], includes_trained: bool = True
    ) -> float:
        seconds = (includes_trained + len(references)) * self.rates.collection_seconds_per_step
        seconds += sum(reference.extra_seconds_per_step for reference in references)
        return _EVALUATION_TIME_MARGIN * self._scenario_count * seconds

    def _time_environment(self, factory: EnvFactory, env_spec: EnvSpec, actor: Actor) -> float:
        """Return the seconds per step of a few copies in this process, under the initial policy."""
        conformance, rng = factory.get_conformance(env_spec), np.random.default_rng(0)
        conformance.require_usable()
        options = conformance.get_options(self._run_config.step_timeout)
        collector = HostCollector(factory.create_probe_env(env_spec, options, lambda x: x), env_spec, actor)
        with contextlib.closing(collector):
            collector.restart(rng, np.arange(collector.env_count))
            collector.collect(actor.initial_parameters, _PROBE_ROLLOUT_LENGTH, rng)  # compiles
            start_time, step_count, seconds = time.perf_counter(), 0, 0.0
            while step_count < _MAX_PROBE_STEPS and seconds < _PROBE_TIME_FRACTION * self._time_limit:
                collector.collect(actor.initial_parameters, _PROBE_ROLLOUT_LENGTH, rng)
                step_count += _PROBE_ROLLOUT_LENGTH * collector.env_count
                seconds = time.perf_counter() - start_time
        return seconds / step_count


def _sum_setup_seconds(references: list[ReferencePolicy]) -> float:
    return sum(reference.setup_seconds for reference in references)


def _count_required_episodes(runner: RolloutRunner, power_model: EvaluationPowerModel) -> float:
    """Return the episodes, with the pilot, without which no policy could be shown to meet the limits.

    With no event in n episodes, the upper bound on a probability is about −ln(alpha) / n. It is planned at
    half the limit.
    """
    probabilities = [x.constraint.upper_value for x in runner.limits.values() if x.constraint.is_indicator]
    counts = [-2 * math.log(power_model.alpha) / x for x in probabilities if x > 0]
    return max([MIN_SAMPLES, *counts]) + get_pilot_size(runner, MIN_SAMPLES)
