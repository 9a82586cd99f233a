"""The entry point `surefoot.cpi`."""

import dataclasses
import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from surefoot.algorithms.cpi import exact
from surefoot.algorithms.cpi.loop import CPIConfig, CPIHooks
from surefoot.algorithms.cpi.result import HistoryRecord, Improvement
from surefoot.api.cpi_arguments import SampledRequest, SimulatorOptions, create_restart_model, validate_limits
from surefoot.api.cpi_output import PolicyOutput, is_directory_path, to_output_policy
from surefoot.api.logged_dispatch import dispatch_logged_data
from surefoot.constraints.limit import Limit, get_cost_names, normalize_limits
from surefoot.core.config import AlgorithmConfig
from surefoot.core.errors import BadInput, SurefootError
from surefoot.core.validation import reject_unknown_keywords, validate_path
from surefoot.tabular.advantages import require_discounted
from surefoot.tabular.model import FiniteCMDP

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from surefoot.algorithms.cpi.regressor_chooser import Regressor
    from surefoot.envs.reward_cost import Step
    from surefoot.policies.base import Policy


class CPIInterrupted(KeyboardInterrupt):
    """Ctrl-C during CPI. `policy` is the last certified policy, and `result` the result so far."""

    def __init__(self, result: Improvement) -> None:
        super().__init__()
        self.result, self.policy = result, result.policy


@reject_unknown_keywords
@dispatch_logged_data("model", "surefoot.api.cpi_logged:run_logged_cpi")
def cpi(
    model: object,
    epsilon: float | None = None,
    delta: float = 0.05,
    start_policy: ArrayLike | Policy | Improvement | Callable[[Any], object] | os.PathLike[str] | None = None,
    rule: Literal["fast", "theorem"] = "fast",
    *,
    restart: ArrayLike | None = None,
    chooser: Literal["tabular", "neural"] | Regressor | Callable[[Any], object] | None = None,
    estimator: Callable[[Any, Any], float] | None = None,
    limits: Mapping[str, float | Limit] | None = None,
    max_samples: int | None = None,
    max_steps: int | None = None,
    max_updates: int | None = None,
    discount: float | None = None,
    reward_range: tuple[float, float] | None = None,
    cost_range: Mapping[str, tuple[float, float]] | None = None,
    sampled: bool = False,
    seed: int = 0,
    callback: Callable[[HistoryRecord, Any], bool | None] | None = None,
    out: str | os.PathLike[str] | PolicyOutput | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    cost: Callable[[Step], Mapping[str, float]] | None = None,
    reward: Callable[[Step], float] | None = None,
    use_action_mask: bool = False,
    step_timeout: float | None = None,
    algorithm: str | AlgorithmConfig = "cpo",
    deterministic: bool = False,
    max_episode_steps: int | None = None,
    workers: int | None = None,
    resume: bool = False,
    progress: bool | None = None,
) -> Improvement:
    """Improve a policy monotonically by Conservative Policy Iteration (Kakade and Langford, 2002).

    Each update π ← (1 − α)·π + α·π′ is certified to increase the return within `limits` or, from a policy
    that violates them, to lower the violation. η is the return times 1 − γ, or divided by the episode length,
    and R is the width of the reward range. A policy that is passed to your functions is an (S, A) array on a
    known model, and a `Policy` when sampling.

    Args:
        model: A discounted `FiniteCMDP`, or an environment as for `train`.
        epsilon: The run stops once the candidate's policy advantage is below ε, on the scale of η. By
            default ε starts at (1 − γ)·R and halves each time the stopping test passes.
        delta: The probability that any guarantee is wrong, over all of the run's tests.
        start_policy: A table or an earlier result. For an environment also a policy, a run, the path of
            either, a function `obs -> action`, a controller with `reset()`, or `"file.py:name"`. Uniform by
            default.
        rule: "fast" takes the largest step that it can certify. "theorem" follows Theorem 4.4 exactly, and
            supports no limits.
        restart: The restart distribution μ of a model: a state, or probabilities. Its start by default.
        chooser: A function from the policy to a candidate π′. When sampling, also "tabular" (the default
            for discrete observations and actions), "neural" (the learner of `algorithm`, and otherwise the
            default), or a regressor with `fit` and `predict`.
        estimator: A function `(policy, candidate) -> policy advantage`, trusted to be within ε/3.
        limits: The limit on each cost, as for `train`. On a model, each is on a discounted sum.
        max_samples: The budget of restarts, including the chooser's.
        max_steps: The budget of environment steps, including the chooser's. With neither budget it is 10
            million, or 100 million for a compiled environment, and 20 times that if `epsilon` is given.
        max_updates: The budget of updates.
        discount: γ for an environment. By default the return of an episode is not discounted; it is 0.99 if
            episodes never end, or with `epsilon`, `estimator` or rule="theorem". A model has its own.
        reward_range: The lowest and highest reward of one step. By default the bounds use caps.
        cost_range: For an environment, the same for each limited cost, by name.
        sampled: Use a model only as a simulator.
        seed: The seed of all sampling.
        callback: Called with each iteration's history record and policy. Returning True stops the run.
        out: A new run directory, or a .safetensors or .csv file. It always holds the last certified policy.
        env_kwargs: Keyword arguments for making the environment.
        cost: A function from a `Step` to costs by name, in addition to those in the step's info.
        reward: A function from a `Step` to a reward that replaces the environment's.
        use_action_mask: Take only the actions that `info["action_mask"]` allows.
        step_timeout: The seconds after which an environment's step counts as failed.
        algorithm: The learner that proposes candidates: a name or its settings, as for `train`.
        deterministic: Accept only candidates without action noise, and only with α = 1.
        max_episode_steps: The length at which episodes are truncated. None adds no time limit.
        workers: The number of additional processes that step Python environments. None chooses by timing.
        resume: Continue the run in `out`, if it holds one. Only the budgets may differ from its arguments.
        progress: Whether to display progress. None means only on a terminal or in a notebook.

    Returns:
        The last certified policy, with its history and guarantees. An exception that ends a started run,
        including `KeyboardInterrupt`, has the same as `.result`, and the policy as `.policy`.

    Raises:
        BadInput: If an argument is invalid, or the budget is too small for one stopping test.
        Infeasible: If no policy of a model satisfies `limits`.
        RunFailed: If the environment keeps failing, or `out` cannot be written.
    """
    config = CPIConfig(
        epsilon=epsilon,
        delta=delta,
        rule=rule,
        reward_range=reward_range,
        max_samples=max_samples,
        max_steps=max_steps,
        max_updates=max_updates,
        seed=seed,
    )
    options = SimulatorOptions(
        env_kwargs=env_kwargs,
        cost=cost,
        reward=reward,
        cost_range=cost_range,
        use_action_mask=use_action_mask,
        step_timeout=step_timeout,
        algorithm=algorithm,
        deterministic=deterministic,
        max_episode_steps=max_episode_steps,
        workers=workers,
        resume=resume,
        progress=progress,
    )
    named_limits = normalize_limits({} if limits is None else limits)
    validate_limits(named_limits, model, rule)
    for name, function in {"estimator": estimator, "callback": callback}.items():
        if function is not None and not callable(function):
            raise BadInput(f"{name}= must be a function, not {function!r}.")
    if isinstance(start_policy, Improvement):
        start_policy = start_policy.policy
    finite_model = restart_model = None
    if isinstance(model, FiniteCMDP):
        require_discounted(model)
        finite_model = model.match_cost_name_case(get_cost_names(named_limits))
        if discount not in (None, model.discount):
            raise BadInput(f"discount={discount} is not the model's own, {model.discount:g}. Omit discount=.")
        restart_model = create_restart_model(finite_model, restart, named_limits)
    elif restart is not None:
        raise BadInput("An environment's restart distribution is that of its `reset`. Omit restart=.")
    is_exact = finite_model is not None and not sampled
    directory = validate_path("out", out) if is_directory_path(out) and not is_exact else None
    if resume and not (directory or is_exact):
        raise BadInput("resume=True needs out=, the run's directory.")
    if is_exact:
        options.validate_unused()
    output = out if isinstance(out, PolicyOutput) else None
    if out is not None and not isinstance(out, PolicyOutput) and not directory:
        output = PolicyOutput.create(out, finite_model)
    if output and output.is_csv and callable(start_policy) and not hasattr(start_policy, "act"):
        raise BadInput("A CSV file cannot hold a start_policy that is a function. Name a directory as out=.")
    hooks: CPIHooks[Any] = CPIHooks(callback)
    if output:
        hooks = hooks._replace(checkpoint=lambda x: output.save(to_output_policy(x.policy, finite_model)))

    if finite_model and restart_model and not sampled:
        result, error = exact.run_exact_cpi(
            finite_model,
            restart_model=restart_model,
            start_policy=start_policy,
            limits=named_limits,
            config=config,
            chooser=chooser,
            estimator=estimator,
            hooks=hooks,
        )
        result = dataclasses.replace(result, limits={name: x.value for name, x in named_limits.items()})
    else:
        from surefoot.api.cpi_sampled import run_sampled_cpi  # imports JAX

        request = SampledRequest(
            env=restart_model or model,
            start_policy=start_policy,
            limits=None if limits is None else named_limits,
            discount=discount,
            chooser=chooser,
            estimator=estimator,
            config=config,
            options=options,
        )
        result, error = run_sampled_cpi(request, hooks, directory)
        if finite_model and restart_model:
            result = _evaluate_exactly(result, finite_model, restart_model, has_limits=bool(named_limits))
    return _save_and_finish(result, error, output)


def _evaluate_exactly(
    result: Improvement, model: FiniteCMDP, restart_model: FiniteCMDP, *, has_limits: bool
) -> Improvement:
    """Replace a mixture learned from a model's samples by its table, and its estimates by exact values."""
    if not isinstance(table := to_output_policy(result.policy, model), np.ndarray):
        return result
    evaluation = model.evaluate(table)
    bound, mismatch = (
        (None, None) if has_limits else exact.compute_optimality_bound(model, restart_model, table)
    )
    return dataclasses.replace(
        result,
        policy=table,
        value=evaluation.value,
        costs=evaluation.costs,
        optimality_bound=bound,
        mismatch=mismatch,
    )


def _save_and_finish(
    result: Improvement, error: BaseException | None, output: PolicyOutput | None
) -> Improvement:
    """Save the final policy. Then return `result`, or raise `error` with `result` attached."""
    if output and (result.updates or result.ending != "failed"):
        try:
            output.save(result.policy)
            result = dataclasses.replace(result, path=str(output.path))
        except SurefootError as write_error:
            error = error if result.ending == "failed" else write_error
    if error is None:
        return result
    if isinstance(error, KeyboardInterrupt):
        raise CPIInterrupted(result) from None
    vars(error).update(policy=result.policy, result=result)
    if result.path:
        error.add_note(f"The last certified policy is saved in {result.path}.")
    raise error
