"""A run from its first checkpoint to its result: training, the final evaluation, and the files."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, Self

from surefoot.api.builder import TrainingSetup
from surefoot.api.report import report
from surefoot.api.run import Run
from surefoot.api.run_identity import get_evaluation_digest, initialize_run_directory
from surefoot.api.run_result import RunResult, evaluate_run, list_warnings
from surefoot.api.termination import handle_termination
from surefoot.api.timing_callback import TimingCallback
from surefoot.constraints.limit import get_quantity
from surefoot.core.errors import attach_policy
from surefoot.jax_utils.arrays import is_on_accelerator
from surefoot.policies.base import Policy
from surefoot.storage.callbacks import CheckpointCallback, LogCallback
from surefoot.storage.run_arguments import RunArguments
from surefoot.storage.run_directory import RunDirectory
from surefoot.storage.stored_run import TrainingStatistics
from surefoot.training.callbacks import Callback, Metrics, MetricsCallback
from surefoot.training.lockstep import finish_with_scans


class ActiveRun:
    """A context manager that starts `setup.loop`. After any exception `directory` can be resumed.

    A sweep advances the loops of several runs together before it calls `finish` on each.
    """

    def __init__(
        self, setup: TrainingSetup, directory: RunDirectory | None, earlier_metrics: Sequence[Metrics] = ()
    ) -> None:
        self.setup, self._directory, self._metrics = setup, directory, list(earlier_metrics)

    def __enter__(self) -> Self:
        setup, directory = self.setup, self._directory
        callbacks: list[Callback] = []
        checkpoints = None
        with contextlib.ExitStack() as scope:
            scope.enter_context(_attach_policy_on_error(setup))
            if directory:
                initialize_run_directory(directory, setup)
                checkpoints = CheckpointCallback(directory, setup.create_checkpoint, setup.create_policy)
                callbacks += [LogCallback(directory), checkpoints]
            scope.enter_context(_save_snapshot_on_error(setup, checkpoints))
            termination = scope.enter_context(handle_termination(writes_checkpoints=directory is not None))
            callbacks += [TimingCallback(setup), MetricsCallback(setup.display.update), termination]
            if setup.callables.callback:
                callbacks.append(MetricsCallback(setup.callables.callback))
            self._training_scope = scope.enter_context(contextlib.ExitStack())
            self._training_scope.enter_context(termination.defer_across_hosts())
            setup.loop.start(callbacks, self._metrics)
            self._scope = scope.pop_all()
        return self

    def __exit__(self, *exception: Any) -> None:
        self._scope.__exit__(*exception)

    def finish(self) -> Run:
        """Run the updates that remain, certify a policy and write the results."""
        setup, directory, metrics = self.setup, self._directory, self._metrics
        with self._scope:
            with self._training_scope:
                # On a CPU, separate programs are faster: the critic's fit overlaps the next rollout.
                # A time limit changes the budget at every update, and a scan has it as a constant.
                if is_on_accelerator() and not setup.definition.run_config.time_limit:
                    finish_with_scans(setup.loop)
                else:
                    setup.loop.finish()
            setup.display.start_evaluation()
            attempt = directory.register_attempt(get_evaluation_digest(setup)) if directory else 1
            result = evaluate_run(setup, metrics, attempt)
        if directory:
            with _attach_policy_on_error(setup, result.policy):
                directory.save_results(*result)
                report(directory.path)
        run = self._create_run(result)
        setup.display.show_summary(run.comparisons, run.warnings)
        return run

    def _create_run(self, result: RunResult) -> Run:
        setup = self.setup
        definition, state = setup.definition, setup.loop.state
        arguments = vars(definition.run_config) | {
            "env": definition.env,
            "env_kwargs": definition.env_kwargs,
            "scenarios": definition.scenarios,
            "limits": definition.limits,
            "algorithm": definition.algorithm,
            "cost": setup.callables.cost,
            "reward": setup.callables.reward,
        }
        quantities = map(get_quantity, definition.column_limits.values())
        max_costs = dict(zip(quantities, state.cost_statistics.maxima.tolist(), strict=True))
        return Run(
            policy=result.policy,
            certificate=result.certificate,
            metrics=self._metrics,
            folder=self._directory.path if self._directory else None,
            trained_policy=result.trained_policy,
            comparisons=result.comparisons,
            warnings=list_warnings(setup, result, self._metrics),
            limits=definition.limits,
            uses_masks=definition.run_config.use_action_mask,
            arguments=RunArguments(arguments),
            training_statistics=TrainingStatistics(max_costs, state.counters.steps // setup.num_envs),
        )


@contextlib.contextmanager
def _attach_policy_on_error(setup: TrainingSetup, selected_policy: Policy | None = None) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        attach_policy(error, selected_policy or setup.get_current_policy())
        raise


@contextlib.contextmanager
def _save_snapshot_on_error(setup: TrainingSetup, checkpoints: CheckpointCallback | None) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        if checkpoints:
            checkpoints.save_after_error(setup.loop.snapshot, error)
        else:
            error.add_note("The last good policy, which has no certificate, is this exception's `policy`.")
        raise
