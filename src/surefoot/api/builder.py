"""Building a run's environment, policy, agent and training loop from its definition."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from surefoot.algorithms import imitation
from surefoot.algorithms.action_range import find_initial_parameters
from surefoot.algorithms.off_policy.selection import select_learner
from surefoot.api.code_fingerprint import get_code_fingerprint
from surefoot.api.environments import open_env
from surefoot.api.final_evaluation import plan_final_evaluation
from surefoot.api.fingerprints import TaskIdentity, get_task_identity
from surefoot.api.reference_policies import PolicyRunnerFactory, ReferencePolicies, resolve_policy
from surefoot.api.run import StartPolicy, UserCallables
from surefoot.api.run_timer import RunTimer
from surefoot.core.config import CPO, AlgorithmConfig, get_algorithm_name
from surefoot.core.errors import BadInput
from surefoot.data.rollout_runner import RolloutRunner
from surefoot.data.runner_factory import build_env_spec, create_rollout_runner
from surefoot.envs.base import EnvSpec
from surefoot.envs.factory import EnvFactory
from surefoot.inference.policy_file import PolicySpec
from surefoot.jax_utils import sharding
from surefoot.jax_utils.compiled_function import select_optimization_level
from surefoot.jax_utils.runtime import configure_jax
from surefoot.policies.base import Policy
from surefoot.policies.controller_policy import ControllerPolicy
from surefoot.policies.conversion import to_policy, to_stateful_policy
from surefoot.policies.memory_settings import add_memory
from surefoot.policies.neural import Actor, NetworkFactory, NetworkPolicy
from surefoot.policies.parameters import PolicyParameters
from surefoot.reporting.console import ProgressDisplay
from surefoot.statistics.power_analysis import EvaluationPowerModel
from surefoot.storage.checkpoint import Checkpoint
from surefoot.storage.config_file import RunDefinition
from surefoot.storage.identity_file import Fingerprints
from surefoot.training.callbacks import TrainingSnapshot
from surefoot.training.deterministic_episodes import DeterministicEpisodes
from surefoot.training.loop import TrainingLoop
from surefoot.training.trainer import Trainer, create_trainer

# DAgger takes `steps // DAGGER_STEPS_DIVISOR` additional steps, clipped to this range.
MIN_DAGGER_STEPS, MAX_DAGGER_STEPS = 1000, 30_000
DAGGER_STEPS_DIVISOR = 10
REPLAY_WORK_RATIO = 10  # the networks' work per step, relative to that of on-policy updates


@dataclass(frozen=True, kw_only=True)
class TrainingSetup:
    """The components of a run that is ready to train."""

    definition: RunDefinition
    algorithm: AlgorithmConfig  # the definition's, with `replay` resolved
    callables: UserCallables
    task_identity: TaskIdentity
    checkpoint_fingerprints: Fingerprints  # `task_identity`'s, unless a resume only evaluates
    training_digest: str | None  # of the code of network= and of a start_policy= function
    actor: Actor
    runner: RolloutRunner
    batch_size: int  # fixed at build time, as the final evaluation may reduce `runner.rollout_length`
    rng: np.random.Generator  # the loop's
    power_model: EvaluationPowerModel
    trainer: Trainer
    loop: TrainingLoop
    display: ProgressDisplay
    timer: RunTimer
    attempt: int  # the expected index of the final evaluation
    cloning_steps: int  # the environment steps that DAgger took
    references: ReferencePolicies
    policy_runners: PolicyRunnerFactory
    deterministic_episodes: DeterministicEpisodes | None
    close_runner: Callable[[], None]  # frees the training environments early

    @property
    def num_envs(self) -> int:
        return self.runner.collector.env_count

    def create_policy(self, parameters: PolicyParameters) -> Policy:
        run_config = self.definition.run_config
        policy = NetworkPolicy(self.actor, parameters, run_config.seed)
        return policy.to_deterministic() if run_config.deterministic else policy

    def get_current_policy(self) -> Policy:
        return self.create_policy(self.loop.state.policy)

    def create_checkpoint(self, snapshot: TrainingSnapshot) -> Checkpoint:
        return Checkpoint.from_snapshot(
            snapshot,
            policy_spec=self.actor.spec,
            limits=self.definition.column_limits,
            num_envs=self.num_envs,
            batch_size=self.batch_size,
            fingerprints=self.checkpoint_fingerprints,
        )


@contextlib.contextmanager
def build_training(
    definition: RunDefinition,
    callables: UserCallables,
    start: Checkpoint | StartPolicy | None,
    progress: bool | None,
    attempt: int = 1,
    stored_replay: bool | None = None,
    *,
    fallback_policy: StartPolicy | None = None,
    factory: EnvFactory | None = None,
) -> Iterator[TrainingSetup]:
    """Yield the components of a run, and close its environments on exit.

    Args:
        definition: The run's environment, limits, algorithm and settings.
        callables: The user's functions.
        start: A network policy, whose parameters are copied; a mixture, function or table, which is cloned
            with DAgger; or a checkpoint, which fixes the architecture and batch shape. The caller restores
            a checkpoint's state.
        progress: Whether to display progress. None means only on a terminal or in a notebook.
        attempt: The expected index of the final evaluation, whose alpha determines the safety margins.
        stored_replay: Whether a resumed run has learned with replay. None for a new run.
        fallback_policy: The start policy, which the final evaluation selects if training gives a worse one.
        factory: The environment, if the caller has opened it and closes it.
    """
    timer = RunTimer(definition.run_config, len(definition.scenarios))
    configure_jax()
    run_config, algorithm_config, limits = definition.run_config, definition.algorithm, definition.limits
    with contextlib.ExitStack() as cleanup:
        baseline = resolve_policy(callables.baseline, callables.network)
        if factory is None:
            factory = open_env(definition.env, definition.env_kwargs, definition.scenarios)
            cleanup.callback(factory.close)
        cleanup.enter_context(sharding.use_devices(run_config.devices))
        if sharding.get_mesh() and factory.jax_env is None:
            raise BadInput("Only a compiled environment can run over several devices or hosts.")
        title = f"Training {get_algorithm_name(algorithm_config)} on {factory.labels.task}"
        display = cleanup.enter_context(
            ProgressDisplay(title, run_config.steps, definition.column_limits, progress)
        )
        start_time = time.perf_counter()
        run_rng = np.random.default_rng(run_config.seed)
        probe_rng, agent_rng, loop_rng, range_rng, dagger_rng = run_rng.spawn(5)

        unmeasured_definition = definition.with_steps(timer.get_unmeasured_steps())
        env_spec, actor = _build_env_spec_and_actor(unmeasured_definition, callables, factory, start)
        task_identity = get_task_identity(definition.env, definition.env_kwargs, limits, factory, env_spec)
        training_digest = _get_training_digest(callables.network, start)
        planned = definition  # with the steps that are expected to fit in the time limit
        if stored_replay is None:
            steps = timer.estimate_total_steps(factory, env_spec, actor, _may_use_replay(algorithm_config))
            planned = definition.with_steps(steps)
        policy_runners = PolicyRunnerFactory(factory, planned, env_spec.signals)
        timer.references = _probe_references(fallback_policy, baseline, policy_runners, env_spec)
        algorithm_config, run_config = select_learner(
            algorithm_config, planned.run_config, factory, actor, stored_replay
        )
        activation_count = _count_activations(algorithm_config, actor, definition.run_config.steps)
        cleanup.enter_context(select_optimization_level(activation_count))
        initial_parameters, cloning_steps = None, 0
        if isinstance(start, Checkpoint):  # the batch keeps its shape under a new total of steps
            run_config = dataclasses.replace(
                run_config, num_envs=start.metadata.num_envs, batch_size=start.metadata.batch_size
            )
        elif isinstance(start, NetworkPolicy) and start.actor.spec == actor.spec:
            initial_parameters = start.parameters
        elif start is not None:
            initial_parameters, cloning_steps = _clone_expert(
                start, planned, factory, env_spec, actor, dagger_rng, timer.get_max_cloning_steps()
            )

        is_compiled, deterministic_episodes = factory.jax_env is not None, None
        runner = create_rollout_runner(
            factory, env_spec, actor, limits, algorithm_config.limit_discount, run_config, probe_rng
        )
        runner_cleanup = cleanup.enter_context(contextlib.ExitStack())
        runner_cleanup.callback(runner.close)
        if start is None:
            parameters = find_initial_parameters(actor, runner, run_config.steps, range_rng)
            actor = actor.with_parameters(parameters, actor.deterministic)
        if run_config.deterministic:
            deterministic_episodes = DeterministicEpisodes(actor, runner, algorithm_config, is_compiled)
        if runner.profile and stored_replay is None and not run_config.time_limit:
            display.show_simulator_time(runner.profile.timing.seconds)
        power_model = plan_final_evaluation(planned, runner, attempt, actor.memory_layout is not None)
        trainer = create_trainer(
            algorithm_config,
            runner,
            actor,
            total_steps=run_config.steps,
            power_model=power_model,
            is_compiled=is_compiled,
            rng=agent_rng,
            deterministic_episodes=deterministic_episodes,
        )
        cleanup.callback(trainer.close)

        runner.restart(loop_rng, algorithm_config.twins, may_stagger=True)
        loop = TrainingLoop(
            trainer=trainer,
            runner=runner,
            rng=loop_rng,
            initial_state=trainer.init(initial_parameters),
            total_steps=run_config.steps,
            start_time=start_time,
        )
        yield TrainingSetup(
            definition=definition,
            algorithm=algorithm_config,
            callables=callables,
            task_identity=task_identity,
            checkpoint_fingerprints=task_identity.fingerprints,
            training_digest=training_digest,
            actor=actor,
            runner=runner,
            batch_size=runner.collector.env_count * runner.rollout_length,
            rng=loop_rng,
            power_model=power_model,
            trainer=trainer,
            loop=loop,
            display=display,
            timer=timer,
            attempt=attempt,
            cloning_steps=cloning_steps,
            references=timer.references,
            policy_runners=policy_runners,
            deterministic_episodes=deterministic_episodes,
            close_runner=runner_cleanup.close,
        )


def _may_use_replay(config: AlgorithmConfig) -> bool:
    return config.uses_replay or (isinstance(config, CPO) and config.replay is None)


def _count_activations(algorithm: AlgorithmConfig, actor: Actor, steps: int) -> int:
    """Return the steps times the networks' inputs and hidden units."""
    sizes = *(actor.spec.hidden_sizes or algorithm.hidden_sizes), *algorithm.critic_hidden_sizes
    unit_count = actor.observations.feature_count + actor.distribution.parameter_count + sum(sizes)
    return steps * unit_count * (REPLAY_WORK_RATIO if algorithm.uses_replay else 1)


def _probe_references(
    start_policy: StartPolicy | None,
    baseline: StartPolicy | None,
    runners: PolicyRunnerFactory,
    env_spec: EnvSpec,
) -> ReferencePolicies:
    """A deterministic run can keep only the deterministic form of its start policy."""
    start_reference = baseline_reference = None
    is_same_policy = baseline is start_policy
    if start_policy is not None:
        policy = to_policy("start_policy", start_policy, env_spec)
        if runners.definition.run_config.deterministic and not isinstance(policy, ControllerPolicy):
            is_same_policy = is_same_policy and policy.deterministic
            policy = policy.to_deterministic()
        start_reference = runners.probe_policy(policy)
    if baseline is not None and not is_same_policy:
        baseline_reference = runners.probe_policy(to_policy("baseline", baseline, env_spec))
    return ReferencePolicies(start_reference, baseline_reference)


def _build_env_spec_and_actor(
    definition: RunDefinition, callables: UserCallables, factory: EnvFactory, start: object
) -> tuple[EnvSpec, Actor]:
    """The environment's spaces must match those of `start`, if it has any."""
    signal_reader, run_config = callables.get_signal_reader(definition), definition.run_config
    if isinstance(start, Checkpoint):
        policy_spec = start.metadata.policy_spec
        env_spec = build_env_spec(factory, signal_reader, run_config, policy_spec)
        return env_spec, Actor(policy_spec, callables.network)
    if isinstance(start, NetworkPolicy):
        # With other memory than its own, `start` is cloned like a controller.
        policy_spec = add_memory(start.actor.spec, run_config.history, definition.algorithm.recurrent)
        if policy_spec == start.actor.spec:
            return build_env_spec(factory, signal_reader, run_config, policy_spec), start.actor
    env_spec = build_env_spec(
        factory, signal_reader, run_config, start if isinstance(start, Policy) else None
    )
    policy_spec = PolicySpec(
        observations=env_spec.observations,
        actions=env_spec.actions,
        hidden_sizes=None if callables.network else definition.algorithm.hidden_sizes,
        initial_noise=definition.algorithm.initial_noise,
        seed=run_config.seed,
    )
    policy_spec = add_memory(policy_spec, run_config.history, definition.algorithm.recurrent)
    return env_spec, Actor.create(policy_spec, callables.network)


def _get_training_digest(network: NetworkFactory | None, start: object) -> str | None:
    expert = None if isinstance(start, Checkpoint | Policy) else start
    return None if network is None and expert is None else get_code_fingerprint(network, expert).digest


def _clone_expert(
    expert: StartPolicy,
    definition: RunDefinition,
    factory: EnvFactory,
    env_spec: EnvSpec,
    actor: Actor,
    rng: np.random.Generator,
    max_steps: float,
) -> tuple[PolicyParameters, int]:
    """Fit `actor` to `expert` with DAgger, on environments of its own. Also return the steps taken."""
    policy = imitation.DaggerPolicy(to_stateful_policy("start_policy", expert, env_spec), actor)
    steps = min(max(definition.run_config.steps // DAGGER_STEPS_DIVISOR, MIN_DAGGER_STEPS), MAX_DAGGER_STEPS)
    batch_size = math.ceil(max_steps / imitation.ITERATION_COUNT) if max_steps < steps else None
    run_config = dataclasses.replace(
        definition.run_config, steps=steps, batch_size=batch_size, num_envs=None, workers=0
    )
    discount = definition.algorithm.limit_discount
    runner = create_rollout_runner(factory, env_spec, policy, definition.limits, discount, run_config, rng)
    with contextlib.closing(runner):
        parameters = imitation.run_dagger(policy, runner, actor, int(min(steps, max_steps)), rng)
    return parameters, sum(len(demonstrations.obs) for demonstrations in policy.dataset)
