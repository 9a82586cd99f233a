"""What the conformance checks establish about an environment."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from gymnasium.vector import AutoresetMode

from surefoot.core.errors import BadInput
from surefoot.core.sampling_requirements import SamplingRequirements
from surefoot.envs.conformance.traces import Trace
from surefoot.envs.sync_vector import VectorEnvOptions


@dataclass(frozen=True)
class Finding:
    """One departure of an environment from independent, seeded copies.

    Attributes:
        check: The name of the check that made it, such as "isolation".
        observed: What the experiment showed.
        resolution: What Surefoot does about it or, if it is not `ok`, what the user must change.
        ok: False if no way of running the environment can show that a limit is met.
    """

    check: str
    observed: str
    resolution: str
    ok: bool = True

    def __str__(self) -> str:
        return f"{self.observed} {self.resolution}"


@dataclass(kw_only=True)
class Conformance:
    """The findings, and how to run the environment so that they do no harm.

    Attributes:
        requirements: What the traces show that any sampling must respect.
        is_isolated: Whether several copies can share a process.
        copies_interfere: Whether one copy is shown to change the episodes of another.
        carries_state: Whether it reads state that survives a reset, although no episode was seen to differ.
        is_repeatable: Whether a seed and the actions determine an episode.
        has_stateful_reward: Whether a wrapper makes only the rewards depend on earlier episodes.
        instances_differ: Whether the constructor makes different systems at each call.
        supports_random_access: Whether resets alone move the simulator through its `requirements.period`.
        seed_every_reset: False if a seed restarts the simulator's walk through its data.
        has_unseeded_generators: Whether it holds a generator that the seed of `reset` does not control.
        uses_global_generators: Whether it draws from the global generators of NumPy or `random`.
        cost_ranges: The declared range of each cost at one step, as the wrappers pass it on.
        autoreset_mode: Of a vector environment.
        example_observation: A first observation, as one array for each part of the space.
        reference: The first trace of a new instance, or None if that is not reproducible.
        refusal: Why the environment cannot be used at all.
    """

    findings: list[Finding] = field(default_factory=list)
    requirements: SamplingRequirements = field(default_factory=SamplingRequirements)
    is_isolated: bool = True
    copies_interfere: bool = False
    carries_state: bool = False
    is_repeatable: bool = True
    has_stateful_reward: bool = False
    instances_differ: bool = False
    supports_random_access: bool = False
    seed_every_reset: bool = True
    has_unseeded_generators: bool = False
    uses_global_generators: bool = False
    cost_ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    autoreset_mode: AutoresetMode = AutoresetMode.NEXT_STEP
    example_observation: list[np.ndarray] | None = None
    reference: Trace | None = None
    refusal: str | None = None

    @property
    def evaluation_requirements(self) -> SamplingRequirements:
        """Carried state with no effect so far may have one later, so its evaluation is a sequence too."""
        return dataclasses.replace(
            self.requirements, is_sequence=self.requirements.is_sequence or self.carries_state
        )

    def get_options(self, step_timeout: float | None) -> VectorEnvOptions:
        return VectorEnvOptions(
            step_timeout=step_timeout,
            seed_every_reset=self.seed_every_reset,
            seed_global_generators=self.uses_global_generators,
            period=self.requirements.period if self.supports_random_access else None,
        )

    def report(self, check: str, observed: str, resolution: str) -> None:
        self.findings.append(Finding(check, observed, resolution))

    def refuse(self, check: str, observed: str, remedy: str) -> None:
        self.findings.append(finding := Finding(check, observed, remedy, ok=False))
        self.refusal = self.refusal or str(finding)

    def require_usable(self) -> None:
        if self.refusal:
            raise BadInput(self.refusal)
