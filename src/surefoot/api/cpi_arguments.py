"""Validation of the arguments of `cpi` that depend on each other."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from surefoot.algorithms.cpi.loop import AdvantageEstimator, CPIConfig
from surefoot.constraints.limit import Limits
from surefoot.core.config import AlgorithmConfig
from surefoot.core.errors import BadInput
from surefoot.tabular.model import FiniteCMDP

if TYPE_CHECKING:
    from surefoot.envs.reward_cost import Step

#: The absolute difference in a state's probability below which two start distributions are equal.
DISTRIBUTION_TOLERANCE = 1e-12


@dataclasses.dataclass(frozen=True, kw_only=True)
class SimulatorOptions:
    """The arguments of `cpi` that apply only when it samples."""

    algorithm: str | AlgorithmConfig = "cpo"
    deterministic: bool = False
    env_kwargs: Mapping[str, Any] | None = None
    cost: Callable[[Step], Mapping[str, float]] | None = None
    reward: Callable[[Step], float] | None = None
    cost_range: Mapping[str, tuple[float, float]] | None = None
    use_action_mask: bool = False
    max_episode_steps: int | None = None
    workers: int | None = None
    step_timeout: float | None = None
    resume: bool = False
    progress: bool | None = None

    def validate_unused(self) -> None:
        for field in dataclasses.fields(self):
            if field.name != "progress" and getattr(self, field.name) != field.default:
                raise BadInput(f"cpi on a known model has no argument {field.name!r}.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class SampledRequest:
    """The arguments of `cpi` for a run from samples. `env` may be a model, with μ as its start."""

    env: object
    start_policy: object
    limits: Limits | None  # None means a built-in task's own
    discount: float | None
    chooser: object
    estimator: AdvantageEstimator[Any] | None
    config: CPIConfig
    options: SimulatorOptions

    @property
    def uses_advantages(self) -> bool:
        """Whether an argument refers to the theorem's policy advantage."""
        return self.config.rule == "theorem" or self.config.epsilon is not None or self.estimator is not None


def validate_limits(limits: Limits, model: object, rule: str) -> None:
    if limits and rule == "theorem":
        raise BadInput("Theorem 4.4 has no limits. Omit rule='theorem' or limits=.")
    for name, limit in limits.items():
        if isinstance(model, FiniteCMDP) and not limit.constraint.is_model_criterion("discounted"):
            raise BadInput(
                f"The limit {name!r} bounds {limit.constraint.description}, and CPI on a model keeps only "
                "limits on a discounted sum, which do not imply it. `train` keeps this limit as given and "
                "takes a start_policy; `certify` tests any policy against it."
            )


def create_restart_model(model: FiniteCMDP, restart: ArrayLike | None, limits: Limits) -> FiniteCMDP:
    """Return `model` with the restart distribution μ as its start."""
    if restart is None:
        return model
    restart_model = model.with_start(model.to_state_distribution("restart", restart))
    if limits and not np.allclose(restart_model.start, model.start, rtol=0, atol=DISTRIBUTION_TOLERANCE):
        raise BadInput(
            "Limits are measured from the model's start, so restart= must equal it. Omit restart=."
        )
    return restart_model
