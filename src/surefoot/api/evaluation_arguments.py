"""The arguments of `certify` and `compare`: the caller's, with those of the policy's run as defaults."""

import dataclasses
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from surefoot.api.environments import needs_masks, resolve_limits
from surefoot.api.fingerprints import get_task_identity
from surefoot.api.policy_fingerprint import get_policy_fingerprint
from surefoot.api.run import Run, UserCallables
from surefoot.constraints.limit import Limit, Limits, Quantity, get_quantity
from surefoot.constraints.scenarios import Scenarios, expand_limits, normalize_scenarios
from surefoot.core.config import DEFAULT_DISCOUNT, resolve_algorithm
from surefoot.core.errors import BadInput
from surefoot.core.validation import validate_path
from surefoot.envs.base import EnvSpec
from surefoot.envs.factory import EnvFactory
from surefoot.envs.reward_cost import Step
from surefoot.evaluation.certificate import Certificate
from surefoot.evaluation.certifier import Certifier
from surefoot.policies.neural import NetworkFactory
from surefoot.storage.file_names import CONFIG_FILE
from surefoot.storage.identity_file import Fingerprints
from surefoot.storage.run_arguments import RunArguments
from surefoot.storage.stored_run import StoredRun

NO_LIMITS_REASON = (
    "No limits were given. Pass limits= (--limit), or limits={} (--no-limits) for the return alone."
)


@dataclass(frozen=True, kw_only=True)
class EvaluationArguments:
    """The resolved arguments. Those without a comment are as in `certify`."""

    env: object
    env_kwargs: dict[str, Any]
    scenarios: Scenarios
    limits: Limits
    limits_specified: bool  # False if there are no limits and the caller did not pass `limits={}`
    cost: Callable[[Step], Mapping[str, object]] | None
    reward: Callable[[Step], object] | None
    discount: float
    max_episode_steps: int | None
    use_action_mask: bool
    step_timeout: float | None
    confidence: float | None  # the run's
    training_maxima: Mapping[Quantity, float]  # of each quantity that training measured
    training_horizon: int | None  # the steps that each environment took in training
    scenario: str | None = None  # set by `select_scenario`

    def create_certifier(self, confidence: float) -> Certifier:
        """Return the certifier of each limit in each scenario, with the maxima that training measured."""
        columns = expand_limits(self.limits, self.scenarios)
        maxima = [self.training_maxima.get(get_quantity(limit), 0.0) for limit in columns.values()]
        return Certifier(limits=columns, confidence=confidence, observed_maxima=np.array(maxima))

    def select_scenario(self, name: str) -> EvaluationArguments:
        """Return the arguments of one scenario's own evaluation."""
        return dataclasses.replace(self, env_kwargs=self.env_kwargs | self.scenarios[name], scenario=name)

    def get_fingerprints(self, factory: EnvFactory, env_spec: EnvSpec, policy: object) -> Fingerprints:
        task = get_task_identity(self.env, self.env_kwargs, self.limits, factory, env_spec)
        return task.fingerprints | {"policy": get_policy_fingerprint(policy)}

    def require_limits(self, certificate: Certificate) -> Certificate:
        """Withhold "met" where limits may have been omitted by mistake."""
        if self.limits_specified:
            return certificate
        return dataclasses.replace(certificate, verdict="undecided", reason=NO_LIMITS_REASON)


def resolve_evaluation_arguments(
    policy: object,
    *,
    env: object = None,
    limits: Mapping[str, float | Limit] | None = None,
    env_kwargs: Mapping[str, object] | None = None,
    scenarios: Mapping[str, Mapping[str, object]] | None = None,
    cost: Callable[[Step], Mapping[str, object]] | None = None,
    reward: Callable[[Step], object] | None = None,
    network: NetworkFactory | None = None,
    discount: float | None = None,
    max_episode_steps: int | None = None,
    use_action_mask: bool | None = None,
) -> EvaluationArguments:
    """`policy` supplies the defaults of arguments that are None, if it is a `Run` or a run directory."""
    UserCallables(cost, reward, network).validate()
    directory = validate_path("policy", policy) if isinstance(policy, str | os.PathLike) else None
    stored = StoredRun(directory) if directory and (directory / CONFIG_FILE).exists() else None
    run = policy if isinstance(policy, Run) else None
    defaults = run.arguments if run else stored.run_arguments if stored else RunArguments({})
    overrides = {
        "env": env, "limits": limits, "env_kwargs": env_kwargs, "cost": cost, "reward": reward,
        "max_episode_steps": max_episode_steps, "use_action_mask": use_action_mask,
    }  # fmt: skip
    overrides["scenarios"] = (
        {} if scenarios is None and _overrides_scenarios(env_kwargs, defaults) else scenarios
    )
    merged = defaults.merge(overrides, ("env", "env_kwargs", "scenarios", "cost", "reward"))
    if "env" not in merged:
        raise BadInput("Name the environment in which to test the policy (env=, or --env).")
    resolved_limits = resolve_limits(merged["env"], merged.get("limits"))
    statistics = run.training_statistics if run else stored.get_training_statistics() if stored else None
    run_discount = resolve_algorithm(merged["algorithm"]).limit_discount if "algorithm" in merged else None
    return EvaluationArguments(
        env=merged["env"],
        env_kwargs=merged["env_kwargs"],
        scenarios=normalize_scenarios(merged.get("scenarios")),
        limits=resolved_limits,
        limits_specified=bool(resolved_limits) or limits is not None,
        cost=merged.get("cost"),
        reward=merged.get("reward"),
        discount=discount or run_discount or DEFAULT_DISCOUNT,
        max_episode_steps=merged.get("max_episode_steps"),
        use_action_mask=merged.get("use_action_mask", needs_masks(merged["env"])),
        step_timeout=merged.get("step_timeout"),
        confidence=merged.get("confidence"),
        training_maxima=statistics.max_costs if statistics else {},
        training_horizon=statistics.steps_per_env if statistics else None,
    )


def _overrides_scenarios(env_kwargs: object, defaults: RunArguments) -> bool:
    """Return True if `env_kwargs` sets an argument that the run's scenarios vary, and so replaces them."""
    varied = {key for overrides in defaults.values.get("scenarios", {}).values() for key in overrides}
    return isinstance(env_kwargs, Mapping) and not varied.isdisjoint(env_kwargs)
