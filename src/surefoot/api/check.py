"""`check_env`: the conformance checks that precede every run, as a report."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from surefoot.api.environments import needs_masks, open_env, resolve_limits
from surefoot.constraints.limit import Limit, get_cost_names, normalize_limits
from surefoot.core.config import DEFAULT_DISCOUNT
from surefoot.core.errors import SurefootError
from surefoot.core.run_config import RunConfig
from surefoot.core.validation import validate_value
from surefoot.data.runner_factory import create_env_spec, create_rollout_runner
from surefoot.envs.base import EnvSpec
from surefoot.envs.conformance.interception import is_number
from surefoot.envs.conformance.result import Finding
from surefoot.envs.conformance.traces import MIN_TRACE_STEPS, iterate_trace, record_trace
from surefoot.envs.factory import EnvFactory
from surefoot.envs.reward_cost import SignalReader, Step
from surefoot.envs.sync_vector import VectorEnvOptions
from surefoot.jax_utils.runtime import configure_jax
from surefoot.policies.neural import Actor, PolicySpec

_PROBE_STEPS = 2000


@dataclass(frozen=True)
class ConformanceReport:
    """The result of `check_env`.

    Attributes:
        env: The environment's name.
        costs: The names of the costs that the checks compared.
        findings: Each departure from independent, seeded copies, with what Surefoot does about it.
    """

    env: str
    costs: tuple[str, ...]
    findings: tuple[Finding, ...]

    @property
    def ok(self) -> bool:
        """Whether Surefoot can run the environment in a way that gives a true verdict."""
        return all(finding.ok for finding in self.findings)

    def as_json(self) -> dict[str, Any]:
        return {"ok": self.ok, **dataclasses.asdict(self)}

    def __str__(self) -> str:
        if not self.findings:
            return f"{self.env}: no findings. Its copies behave as independent, seeded environments."
        headline = "Surefoot can give a true verdict" if self.ok else "it needs a change"
        lines = (f"  {x.check}: {x.observed}\n    {x.resolution}" for x in self.findings)
        return "\n".join([f"{self.env}: {headline}.", *lines])


def check_env(
    env: Any,
    limits: Mapping[str, float | Limit] | None = None,
    *,
    env_kwargs: Mapping[str, Any] | None = None,
    cost: Callable[[Step], Mapping[str, Any]] | None = None,
    reward: Callable[[Step], Any] | None = None,
    use_action_mask: bool = False,
    step_timeout: float | None = None,
) -> ConformanceReport:
    """Test by experiment how copies of `env` behave. `train`, `certify` and `cpi` run the same checks.

    Args:
        env: An environment in any form that `train` takes.
        limits: Their costs are the ones to compare. By default, every number in `info` and from `cost` is.
        env_kwargs: Arguments of the environment's constructor.
        cost: A function from a `Step` to named costs.
        reward: A function from a `Step` to the reward.
        use_action_mask: Whether `info["action_mask"]` says which actions are allowed.
        step_timeout: Seconds after which a step or a reset is a failure.

    Returns:
        The findings. An environment that fails or returns an invalid value is a finding too, not an error.
    """
    configure_jax()
    run_config = RunConfig(use_action_mask=use_action_mask or needs_masks(env), step_timeout=step_timeout)
    names = get_cost_names(resolve_limits(env, limits))
    arguments = validate_value("env_kwargs", env_kwargs or {}, dict[str, Any])
    if limits is None and not names:  # on an instance of its own, because the checks compare new ones
        with contextlib.closing(open_env(env, arguments)) as factory, contextlib.suppress(SurefootError):
            names = _find_cost_names(
                factory, create_env_spec(factory, SignalReader((), cost, reward), run_config), step_timeout
            )
    with contextlib.closing(open_env(env, arguments)) as factory:
        findings: list[Finding] = []
        try:
            env_spec = create_env_spec(factory, SignalReader(names, cost, reward), run_config)
            findings += factory.get_conformance(env_spec, run_config.steps, step_timeout).findings
            findings += _check_execution(factory, env_spec, run_config)
        except SurefootError as error:
            findings.append(
                Finding("steps", str(error), "Surefoot cannot run it until this is fixed.", ok=False)
            )
    return ConformanceReport(factory.name, names, tuple(findings))


def _check_execution(factory: EnvFactory, env_spec: EnvSpec, run_config: RunConfig) -> list[Finding]:
    """Run an untrained policy, which raises on an invalid value, and then try a worker process."""
    if factory.get_conformance(env_spec).refusal:
        return []
    actor = Actor(
        PolicySpec(env_spec.observations, env_spec.actions, hidden_sizes=(), initial_noise=1.0, seed=0)
    )
    limits = normalize_limits({name: Limit(0, "step") for name in env_spec.signals.cost_names})
    probe_config, rng = (
        dataclasses.replace(run_config, steps=_PROBE_STEPS, workers=0),
        np.random.default_rng(0),
    )
    with contextlib.closing(
        create_rollout_runner(
            factory, env_spec, actor, limits, DEFAULT_DISCOUNT, probe_config, rng, episodes=1
        )
    ) as runner:
        runner.restart(rng)
        runner.collect(actor.initial_parameters, rng)
    try:
        factory.check_workers(env_spec)
    except SurefootError as error:
        return [Finding("workers", str(error), "By default every copy then runs in this process.")]
    return []


def _find_cost_names(factory: EnvFactory, env_spec: EnvSpec, step_timeout: float | None) -> tuple[str, ...]:
    """Return the names under which every step of a short trace has a number, in `info` or from cost=."""
    name_lists: list[list[str]] = []

    def record_names(step: Step) -> dict[str, float]:
        values = {**step.info, **(env_spec.signals.cost(step) if env_spec.signals.cost else {})}
        name_lists.append(
            [name for name, value in values.items() if isinstance(name, str) and is_number(value)]
        )
        return {}

    if factory.jax_env is None:
        recording = dataclasses.replace(
            env_spec, signals=SignalReader((), record_names, env_spec.signals.reward)
        )
        options = VectorEnvOptions(step_timeout=step_timeout, log_failures=False)
        with contextlib.closing(
            factory.create_probe_env(recording, options, lambda step: step)
        ) as vector_env:
            record_trace(iterate_trace(vector_env, recording, seed=0), MIN_TRACE_STEPS)
    return tuple(name for name in (name_lists[0] if name_lists else ()) if all(name in x for x in name_lists))
