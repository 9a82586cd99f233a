"""Conversion of the forms in which users pass a policy: a `Policy`, a function or a table."""

from surefoot.envs.base import EnvSpec
from surefoot.policies.base import Policy
from surefoot.policies.controller_policy import ControllerPolicy
from surefoot.policies.function import FunctionPolicy
from surefoot.policies.mixture import create_uniform_policy, to_mixture
from surefoot.policies.neural import NetworkPolicy
from surefoot.policies.protocol import StatefulPolicy


def to_policy(name: str, value: object, env_spec: EnvSpec) -> Policy:
    """Return `value` as a `Policy`. The arguments are those of `to_stateful_policy`."""
    if isinstance(value, Policy):
        return value
    if callable(value):
        return ControllerPolicy(env_spec.observations, env_spec.actions, value)
    return to_mixture(name, value, create_uniform_policy(env_spec.observations, env_spec.actions))


def to_stateful_policy(
    name: str, value: object, env_spec: EnvSpec, deterministic: bool = False
) -> StatefulPolicy:
    """Return `value` in the form that a collector runs.

    Args:
        name: The argument's name, for error messages.
        value: A `Policy`, a function or controller, or a table of actions or of action probabilities.
        env_spec: The environment in which it will act.
        deterministic: Whether to select the mode of the action distribution. It has no effect on a function.
    """
    if isinstance(value, NetworkPolicy | ControllerPolicy):
        return value.to_stateful_policy(deterministic)
    if callable(value) and not isinstance(value, Policy):
        return FunctionPolicy(value, env_spec.actions)
    uniform = create_uniform_policy(env_spec.observations, env_spec.actions)
    return to_mixture(name, value, uniform).to_stateful_policy(deterministic)
