"""The callback that shows a run's estimated duration, and shortens training to fit its time limit."""

from surefoot.api.builder import TrainingSetup
from surefoot.api.final_evaluation import plan_final_evaluation
from surefoot.statistics.power_analysis import MIN_SAMPLES, EvaluationPowerModel
from surefoot.training.callbacks import Callback, Metrics, TrainingSnapshot
from surefoot.training.state import TrainingState
from surefoot.training.train_step import TrainingBudget

# The estimate waits for this many updates, unless fewer have taken this long.
_ESTIMATE_UPDATE_COUNT, _ESTIMATE_SECONDS = 12, 5.0


class TimingCallback(Callback):
    """Measures each update. Under a time limit it then re-plans the total steps, for the schedules too."""

    def __init__(self, setup: TrainingSetup) -> None:
        self._setup, self._has_shown_estimate, self._full_update_count = setup, False, 0

    def on_training_start(self, snapshot: TrainingSnapshot) -> None:
        self._start_time = self._previous_time = snapshot.elapsed_seconds
        self._previous_steps = snapshot.state.counters.steps

    def after_commit(self, snapshot: TrainingSnapshot, metrics: Metrics) -> bool:
        setup, state, now = self._setup, snapshot.state, metrics["seconds"]
        rates, steps = setup.timer.rates, state.counters.steps
        rates.record_update(
            max(steps - self._previous_steps, 1), now - self._previous_time, setup.trainer.collection_seconds
        )
        self._previous_steps, self._previous_time = steps, now
        # The first update's rate is mostly compilation, so it can only show that no time is left for another.
        is_measured = rates.update_count > 1
        if setup.definition.run_config.time_limit and (is_measured or self._is_out_of_time()):
            self._replan_steps(state)
        # Replay's warm-up takes no policy step, so its rate is typical only if the simulator dominates it.
        self._full_update_count += metrics.get("status") != "warmup"
        is_typical = (
            not setup.algorithm.uses_replay
            or 2 * rates.collection_seconds_per_step > rates.training_seconds_per_step
        )
        is_due = self._full_update_count >= _ESTIMATE_UPDATE_COUNT or (
            is_typical and now - self._start_time >= _ESTIMATE_SECONDS
        )
        if is_measured and is_due and not self._has_shown_estimate:
            self._show_estimate(state)
        return False

    def _plan_evaluation(self, total_steps: int) -> EvaluationPowerModel:
        setup = self._setup
        definition, has_memory = (
            setup.definition.with_steps(total_steps),
            setup.actor.memory_layout is not None,
        )
        return plan_final_evaluation(definition, setup.runner, setup.attempt, has_memory)

    def _is_out_of_time(self) -> bool:
        return self._setup.timer.remaining_seconds < self._previous_time - self._start_time

    def _replan_steps(self, state: TrainingState) -> None:
        setup, steps = self._setup, state.counters.steps
        total_steps = max(
            setup.timer.plan_total_steps(
                steps, setup.runner, setup.power_model, state.episode_lengths.mean_length
            ),
            min(steps, setup.definition.run_config.steps),
        )
        max_steps = setup.timer.get_max_evaluation_steps(max(total_steps - steps, 0))
        power_model = self._plan_evaluation(total_steps)
        setup.loop.total_steps = setup.display.total_steps = total_steps
        setup.trainer.budget = TrainingBudget(
            total_steps,
            power_model._replace(
                steps=min(power_model.steps, max_steps), max_steps=min(power_model.max_steps, max_steps)
            ),
        )

    def _show_estimate(self, state: TrainingState) -> None:
        setup, timer = self._setup, self._setup.timer
        pending_steps = setup.loop.total_steps - state.counters.steps
        power_model = self._plan_evaluation(setup.loop.total_steps)
        if setup.runner.has_episodes:
            min_steps = MIN_SAMPLES * state.episode_lengths.mean_length
        else:
            min_steps = power_model.reset_count * power_model.horizon
        evaluation_steps = min(
            max(power_model.steps, min_steps), timer.get_max_evaluation_steps(pending_steps)
        )
        self._has_shown_estimate = True
        if pending_steps > 0:
            setup.display.show_estimate(
                training_seconds=timer.elapsed_seconds
                + pending_steps * timer.rates.training_seconds_per_step,
                evaluation_seconds=timer.estimate_evaluation_seconds(evaluation_steps),
            )
