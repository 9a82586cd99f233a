"""The training learner as the chooser of CPI. It trains in stages, between CPI's tests."""

import contextlib
import dataclasses
import math
from pathlib import Path

from surefoot.algorithms.cpi.chooser import Chooser, CostTargets
from surefoot.algorithms.cpi.loop import BudgetExhausted
from surefoot.algorithms.cpi.simulator import MeteredSimulator
from surefoot.api.builder import MIN_DAGGER_STEPS, TrainingSetup, build_training
from surefoot.api.run import StartPolicy, UserCallables
from surefoot.api.run_identity import initialize_run_directory
from surefoot.envs.factory import EnvFactory
from surefoot.policies.mixture import Mixture, to_mixture
from surefoot.storage.callbacks import CheckpointCallback, LogCallback
from surefoot.storage.config_file import RunDefinition
from surefoot.storage.file_names import CONFIG_FILE
from surefoot.storage.metrics_log import read_metrics
from surefoot.storage.run_directory import RunDirectory
from surefoot.storage.stored_run import StoredRun
from surefoot.training.callbacks import Callback, Metrics, TrainingSnapshot, TrainingUpdate

#: The learner targets costs that a test of this fraction of the run's steps and of δ can certify. The last
#: test is over three times as large, but the learner's margin is one half-width, which gives a power of ½.
TEST_STEP_FRACTION, TEST_DELTA_FRACTION = 0.06, 0.1


class LearnerChooser(Chooser):
    """Clones the start policy, and trains the clone as `train` would. Its schedules span the whole run.

    The learner does not follow CPI's policy: a rejected candidate keeps training.

    Args:
        definition: The run's. Its `steps` are the run's total.
        callables: The user's functions.
        start_policy: What to clone, or None for a new network.
        factory: The open environment, which CPI's own rollouts use too.
        simulator: Counts the learner's steps.
        directory: Where the learner's own run directory is, or None.
    """

    budget_fraction, improves_gradually = 0.55, True

    def __init__(
        self,
        definition: RunDefinition,
        callables: UserCallables,
        start_policy: StartPolicy | None,
        factory: EnvFactory,
        simulator: MeteredSimulator,
        directory: Path | None,
    ) -> None:
        total_steps = definition.run_config.steps
        self._total_steps = math.ceil(self.budget_fraction * total_steps)
        run_config = dataclasses.replace(
            definition.run_config,
            steps=self._total_steps,
            evaluation_steps=math.ceil(TEST_STEP_FRACTION * total_steps),
        )
        self._definition = dataclasses.replace(
            definition, run_config=run_config, alpha_fraction=TEST_DELTA_FRACTION
        )
        self._callables, self._start_policy, self._factory = callables, start_policy, factory
        self._simulator, self._path = simulator, directory
        self._cleanup = contextlib.ExitStack()
        self._setup: TrainingSetup | None = None
        self._callbacks: list[Callback] = []
        self._metrics: list[Metrics] = []

    def collect_and_fit(self, policy: Mixture, steps: int) -> None:
        setup = self._get_setup()
        completed_steps = setup.loop.state.counters.steps
        max_steps = min(
            self._total_steps, completed_steps + self._simulator.remaining_steps - setup.batch_size
        )
        setup.loop.total_steps = int(min(completed_steps + steps, max_steps))
        if setup.loop.total_steps > completed_steps:
            # CPI has stepped the first copy meanwhile.
            setup.runner.restart(setup.rng, setup.algorithm.twins, may_stagger=True)
            self._simulator.record_usage(samples=setup.num_envs)
            setup.loop.run(
                [*self._callbacks, _BudgetCallback(self._simulator, completed_steps)], self._metrics
            )
        is_warming_up = all(row.get("status") == "warmup" for row in self._metrics)
        self.has_candidates = self._start_policy is not None or not is_warming_up

    def propose_candidates(self, policy: Mixture, targets: CostTargets) -> dict[str, Mixture]:
        network = self._get_setup().get_current_policy()
        candidates = {"deterministic network": network.to_deterministic(), "stochastic network": network}
        return {name: to_mixture("The learner's policy", x, policy) for name, x in candidates.items()}

    def close(self) -> None:
        self._cleanup.close()

    def _get_setup(self) -> TrainingSetup:
        """Build the learner on first use, from its checkpoint if it has one."""
        if self._setup:
            return self._setup
        if min(self._total_steps, self._simulator.remaining_steps) < 3 * MIN_DAGGER_STEPS:
            raise BudgetExhausted
        stored = StoredRun(self._path) if self._path and (self._path / CONFIG_FILE).exists() else None
        checkpoint = stored.read_checkpoint() if stored else None
        setup = self._cleanup.enter_context(
            build_training(
                self._definition,
                self._callables,
                checkpoint or self._start_policy,
                progress=False,
                stored_replay=stored.uses_replay if stored and checkpoint else None,
                factory=self._factory,
            )
        )
        self._simulator.record_usage(steps=setup.cloning_steps)
        if stored and checkpoint:
            state = checkpoint.restore_training_state(setup.loop.state, self._definition.limits)
            setup.rng.bit_generator.state = checkpoint.rng_state
            setup.loop.restore_state(state, checkpoint.metadata.elapsed_seconds)
            self._metrics = read_metrics(stored.path)[: checkpoint.update_count]
        if self._path:
            directory = self._cleanup.enter_context(contextlib.closing(RunDirectory(self._path)))
            initialize_run_directory(directory, setup)
            checkpoints = CheckpointCallback(directory, setup.create_checkpoint, setup.create_policy)
            self._callbacks += [LogCallback(directory), checkpoints]
        self._setup = setup
        return setup


class _BudgetCallback(Callback):
    """Counts the learner's steps and episodes, and ends a stage that has used half of the restarts."""

    def __init__(self, simulator: MeteredSimulator, completed_steps: int) -> None:
        self._simulator, self._completed_steps = simulator, completed_steps
        self._max_sample_count = simulator.sample_count + simulator.remaining_samples / 2

    def before_commit(self, update: TrainingUpdate, history: list[Metrics]) -> TrainingUpdate:
        steps = update.state.counters.steps
        self._simulator.record_usage(
            steps=steps - self._completed_steps, samples=len(update.episodes.lengths)
        )
        self._completed_steps = steps
        return update

    def after_commit(self, snapshot: TrainingSnapshot, metrics: Metrics) -> bool:
        return self._simulator.sample_count >= self._max_sample_count
