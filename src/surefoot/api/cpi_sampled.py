"""Sets up and runs CPI from the samples of an environment."""

import contextlib
import dataclasses
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from surefoot.algorithms.cpi.acceptance import UpdateSearch
from surefoot.algorithms.cpi.advantage_test import AdvantageTest
from surefoot.algorithms.cpi.chooser import MAX_TABLE_ENTRIES, Chooser, FunctionChooser, is_tabular
from surefoot.algorithms.cpi.guarantees import find_controller_dependence
from surefoot.algorithms.cpi.loop import BudgetExhausted, CPIConfig, CPIHooks, CPIOutcome, run_cpi_loop
from surefoot.algorithms.cpi.paired_bounds import PairedEvaluator, unwrap_policy
from surefoot.algorithms.cpi.paired_sampler import PairedSampler
from surefoot.algorithms.cpi.regressor_chooser import RegressorChooser
from surefoot.algorithms.cpi.restart_sampler import RestartSampler
from surefoot.algorithms.cpi.result import Improvement
from surefoot.algorithms.cpi.sampled import SampledCPIProblem, get_initial_round_steps
from surefoot.algorithms.cpi.sampled_result import ResultBuilder
from surefoot.algorithms.cpi.state import SamplingCounters, SamplingState
from surefoot.algorithms.cpi.tabular_chooser import TabularChooser
from surefoot.api.cpi_arguments import SampledRequest
from surefoot.api.cpi_environment import HOST_DEFAULTS, SamplingSetup, get_signal_ranges, open_sampling
from surefoot.api.cpi_learner import LearnerChooser
from surefoot.api.cpi_run_directory import CPIRunStorage, open_storage
from surefoot.api.environments import open_env
from surefoot.api.fingerprints import get_task_identity
from surefoot.api.reference_policies import resolve_policy
from surefoot.api.run import UserCallables
from surefoot.api.termination import handle_termination
from surefoot.api.train import create_run_definition
from surefoot.constraints.limit import to_discounted_limits
from surefoot.core.config import DEFAULT_DISCOUNT
from surefoot.core.errors import BadInput, SurefootError
from surefoot.core.validation import validate_value
from surefoot.data.runner_factory import build_env_spec
from surefoot.jax_utils.runtime import configure_jax
from surefoot.policies.base import Policy
from surefoot.policies.mixture import Component, Mixture, to_mixture
from surefoot.reporting.cpi_console import CPIProgressDisplay
from surefoot.storage.config_file import RunDefinition
from surefoot.storage.cpi_directory import CHOOSER_DIRECTORY
from surefoot.storage.cpi_record import CPIArguments
from surefoot.tabular.model import FiniteCMDP
from surefoot.tabular.simulator import Simulator

#: The steps of the start policy from which the theorem's undeclared reward range is first estimated.
RANGE_ESTIMATION_STEPS = 20_000
#: The seconds between two updates of the progress display, and between two writes of the counters.
PROGRESS_INTERVAL, COUNTER_SAVE_INTERVAL = 0.25, 5.0
#: A learner takes no discount of 0.
MIN_LEARNER_DISCOUNT = 1e-6


def run_sampled_cpi(
    request: SampledRequest, hooks: CPIHooks[Any], directory: Path | None
) -> tuple[Improvement, BaseException | None]:
    """Return the result, and the exception that ended the run, if any. `directory` is the run directory."""
    configure_jax()
    config, options = request.config, request.options
    callables = UserCallables(options.cost, options.reward).validate()
    definition = _create_definition(request, callables)
    with contextlib.ExitStack() as cleanup:
        storage = cleanup.enter_context(open_storage(directory, resume=options.resume)) if directory else None
        # A model is simulated without its discount, which the criterion applies.
        env = (
            Simulator(request.env, discounting=False) if isinstance(request.env, FiniteCMDP) else request.env
        )
        factory = cleanup.enter_context(contextlib.closing(open_env(env, definition.env_kwargs)))
        start = resolve_policy(definition.start_policy or request.start_policy)
        env_spec = build_env_spec(
            factory,
            callables.get_signal_reader(definition),
            definition.run_config,
            start if isinstance(start, Policy) else None,
        )
        uniform = Mixture(env_spec.observations, env_spec.actions, [Component("uniform")], seed=config.seed)
        start_policy = uniform if start is None else to_mixture("start_policy", start, uniform)
        # A user's chooser can return a controller, which takes raw observations.
        exposes_raw_obs = start_policy.has_function_component or _is_function(request.chooser)
        env_spec = dataclasses.replace(env_spec, exposes_raw_obs=exposes_raw_obs)
        factory = factory.resolve_for(env_spec)
        _validate_action_space(request, start_policy)
        discount = _resolve_discount(request)
        declared_ranges = get_signal_ranges(request.env, definition.limits, config, options.cost_range)
        outcome, arguments = CPIOutcome(start_policy), _get_stored_arguments(request)
        if storage:
            task = get_task_identity(env, definition.env_kwargs, definition.limits, factory, env_spec)
            storage.validate_same_run(arguments, task, start_policy)
            if result := storage.load_finished_result(arguments, start_policy):
                return dataclasses.replace(result, uses_masks=env_spec.uses_masks), None
            outcome = storage.load_outcome(start_policy)

        run_definition = definition
        if isinstance(request.env, FiniteCMDP):
            limits = to_discounted_limits(definition.limits)
            run_definition = dataclasses.replace(definition, env=env, limits=limits)
        sampling = cleanup.enter_context(
            open_sampling(
                factory,
                env_spec,
                start_policy,
                run_definition,
                config,
                discount=discount,
                declared_ranges=declared_ranges,
            )
        )
        state = _create_state(sampling, config, storage, outcome)
        sampler, simulator = sampling.sampler, sampling.sampler.simulator
        display = CPIProgressDisplay(
            f"Improving the {sampler.criterion.description} on {env_spec.labels.task or factory.name} by CPI",
            sampling.planned_steps,
            definition.limits,
            options.progress,
        )
        evaluator = PairedEvaluator(simulator, sampler.criterion, sampler.limits, config.delta)
        search = UpdateSearch(
            sampler, evaluator, state, display.log_attempt, deterministic=options.deterministic
        )
        rng = np.random.default_rng([config.seed, state.allocate_stream(), 3])
        restart_sampler = RestartSampler(simulator, sampler.criterion, rng)
        chooser = _create_chooser(request.chooser, restart_sampler, uniform, run_definition, rng)
        if chooser is None:
            chooser = LearnerChooser(
                _create_learner_definition(run_definition, sampling),
                callables,
                start_policy if getattr(start, "has_memory", False) else start,
                factory,
                simulator,
                storage.path / CHOOSER_DIRECTORY if storage else None,
            )
            cleanup.callback(chooser.close)
        advantage_test = None
        if _needs_advantage_test(request, sampler, start_policy):
            advantage_test = AdvantageTest(restart_sampler, chooser.predict_values, config, request.estimator)
        problem = SampledCPIProblem(search, chooser, advantage_test, config, sampling.planned_steps)
        dependence_reason = _probe_start_policy(problem, start_policy, rng) or sampling.dependence_reason
        builder = ResultBuilder(problem, start_policy, factory.declared_length, dependence_reason)

        if storage:
            storage.begin(
                definition.with_steps(max(sampling.planned_steps, 1)),
                arguments,
                task,
                start_policy,
                state.counters,
            )
            storage.save_result(*builder.build_provisional_result(outcome))
            hooks = hooks._replace(
                checkpoint=lambda x: storage.save_result(*builder.build_provisional_result(x))
            )
            state.write_counters = storage.save_counters
            cleanup.enter_context(handle_termination(writes_checkpoints=True))
        simulator.on_progress = _create_progress_hook(problem, cleanup.enter_context(display))
        return _run_loop(problem, outcome, builder, hooks, storage)


def _run_loop(
    problem: SampledCPIProblem,
    outcome: CPIOutcome[Mixture],
    builder: ResultBuilder,
    hooks: CPIHooks[Any],
    storage: CPIRunStorage | None,
) -> tuple[Improvement, BaseException | None]:
    callback = hooks.callback
    if callback:
        hooks = hooks._replace(callback=lambda record, policy: callback(record, unwrap_policy(policy)))
    run_cpi_loop(problem, outcome, problem.config, problem.initial_epsilon, hooks)
    result = builder.build_final_result(outcome)
    try:
        return storage.save_result(outcome, result) if storage else result, outcome.error
    except SurefootError as write_error:
        return result, outcome.error or write_error


def _create_definition(request: SampledRequest, callables: UserCallables) -> RunDefinition:
    config, options = request.config, request.options
    settings = {
        "steps": config.max_steps or HOST_DEFAULTS.max_steps,
        "seed": config.seed,
        "confidence": 1 - config.delta,
        "deterministic": options.deterministic,
        "workers": options.workers,
        "step_timeout": options.step_timeout,
        "max_episode_steps": options.max_episode_steps,
        "use_action_mask": options.use_action_mask or None,
    }
    definition = create_run_definition(
        request.env,
        request.limits,
        options.algorithm,
        options.env_kwargs,
        callables,
        request.start_policy,
        settings,
    )
    if config.rule == "theorem" and definition.limits:
        raise BadInput("Theorem 4.4 has no limits. Pass limits={} to leave out the task's own.")
    if definition.algorithm.recurrent:
        raise BadInput("A component of CPI's mixture has no memory. Omit recurrent=True, or use `train`.")
    if options.deterministic and (request.uses_advantages or request.start_policy is None):
        raise BadInput(
            "deterministic=True needs a start_policy, and excludes rule='theorem', epsilon= and estimator=, "
            "whose updates are mixtures."
        )
    if (discount := _resolve_discount(request)) is None:
        return definition
    algorithm = dataclasses.replace(definition.algorithm, discount=max(discount, MIN_LEARNER_DISCOUNT))
    return dataclasses.replace(definition, algorithm=algorithm)


def _create_learner_definition(definition: RunDefinition, sampling: SamplingSetup) -> RunDefinition:
    """The learner's episodes, discount and ranges are those of CPI's tests."""
    criterion = sampling.sampler.criterion
    run_config = dataclasses.replace(definition.run_config, steps=max(sampling.planned_steps, 1))
    algorithm = definition.algorithm
    if not criterion.has_time_limit:
        run_config = dataclasses.replace(run_config, max_episode_steps=criterion.max_rollout_steps)
    if criterion.discount is not None:
        algorithm = dataclasses.replace(algorithm, discount=max(criterion.discount, MIN_LEARNER_DISCOUNT))
    return dataclasses.replace(
        definition, run_config=run_config, algorithm=algorithm, limits=sampling.sampler.limits
    )


def _resolve_discount(request: SampledRequest) -> float | None:
    """Return None for the episode return. The theorem and its ε are about a discounted return."""
    if isinstance(request.env, FiniteCMDP):
        return request.env.discount
    if (discount := request.discount) is None:
        return DEFAULT_DISCOUNT if request.uses_advantages else None
    if not 0 <= validate_value("discount", discount, float) < 1:
        raise BadInput(
            f"CPI needs a discount of at least 0 and below 1, not {discount}. Omit discount= for the "
            "undiscounted return of an episode."
        )
    return discount


def _validate_action_space(request: SampledRequest, policy: Mixture) -> None:
    if policy.actions.is_continuous and (request.uses_advantages or hasattr(request.chooser, "fit")):
        raise BadInput(
            "rule='theorem', epsilon=, estimator= and a regressor as chooser= need discrete actions, not a "
            "Box. Omit them."
        )


def _needs_advantage_test(request: SampledRequest, sampler: PairedSampler, policy: Mixture) -> bool:
    """Without a request for it, the test runs only where it can certify that OPT is small."""
    can_bound_opt = sampler.criterion.discount is not None and is_tabular(policy) and not sampler.limits
    return request.uses_advantages or (can_bound_opt and not request.options.deterministic)


def _is_function(chooser: object) -> bool:
    return callable(chooser) and not hasattr(chooser, "fit")


def _create_chooser(
    value: Any,
    sampler: RestartSampler,
    template: Mixture,
    definition: RunDefinition,
    rng: np.random.Generator,
) -> Chooser | None:
    """`value` is None, "tabular", "neural", a function, or a regressor or its class. None is the learner."""
    if hasattr(value, "fit") and hasattr(value, "predict"):
        regressor = value() if isinstance(value, type) else value
        return RegressorChooser(regressor, sampler, template, definition.limits, rng)
    if callable(value):
        return FunctionChooser(value)
    if value is not None and not (isinstance(value, str) and value in ("tabular", "neural")):
        raise BadInput(f"chooser= must be 'tabular', 'neural', a regressor or a function, not {value!r}.")
    if is_tabular(template) and value != "neural":
        return TabularChooser(sampler, template, definition.limits)
    if value == "tabular":
        raise BadInput(
            f"chooser='tabular' needs discrete observations and actions, and at most {MAX_TABLE_ENTRIES:,} "
            "state-action pairs."
        )
    return None


def _get_stored_arguments(request: SampledRequest) -> CPIArguments:
    chooser = request.chooser
    fields = vars(request.config) | {
        "discount": request.discount,
        "cost_range": validate_value(
            "cost_range", request.options.cost_range or {}, dict[str, tuple[float, float]]
        )
        or None,
        "chooser": chooser if isinstance(chooser, str | None) and not request.estimator else "python",
        "sampled": isinstance(request.env, FiniteCMDP),
    }
    return msgspec.convert(fields, CPIArguments)


def _create_state(
    sampling: SamplingSetup, config: CPIConfig, storage: CPIRunStorage | None, outcome: CPIOutcome[Mixture]
) -> SamplingState:
    simulator = sampling.sampler.simulator
    if not (storage and storage.record):
        round_steps = get_initial_round_steps(sampling.planned_steps)
        return SamplingState(
            SamplingCounters(remaining_delta=config.delta, round_steps=round_steps), simulator
        )
    if (step_count := storage.record.counters.step_count) > simulator.max_steps:
        raise BadInput(
            f"The run has already taken {step_count:,} steps, more than {simulator.max_steps:,}. The budget "
            "is the new total, not an increment."
        )
    state = SamplingState(storage.record.counters, simulator)
    for comparison in filter(None, outcome.comparisons):
        state.record_update(comparison)
    return state


def _probe_start_policy(problem: SampledCPIProblem, policy: Mixture, rng: np.random.Generator) -> str | None:
    """Estimate the reward range, validate the budget, and return any reason why episodes are dependent."""
    test, reason = problem.advantage_test, None
    with contextlib.suppress(BudgetExhausted):
        reason = find_controller_dependence(problem.simulator, policy, rng)
        problem.search.get_samples(policy)
        if test and not problem.simulator.has_reward_range:
            test.sampler.collect_transitions(
                policy, min(RANGE_ESTIMATION_STEPS, problem.state.counters.round_steps)
            )
    if test:
        test.validate_sample_budget(policy, problem.initial_epsilon)
    return reason


def _create_progress_hook(problem: SampledCPIProblem, display: CPIProgressDisplay) -> Callable[[], None]:
    """Return a function that shows the step count, and saves it so that a killed run's steps are counted."""
    next_display_time = next_save_time = time.monotonic()

    def record_progress() -> None:
        nonlocal next_display_time, next_save_time
        if (now := time.monotonic()) >= next_display_time:
            next_display_time = now + PROGRESS_INTERVAL
            display.update_steps(problem.simulator.step_count, *problem.latest_estimates)
        if now >= next_save_time:
            next_save_time = now + COUNTER_SAVE_INTERVAL
            problem.state.save()

    return record_progress
