"""Checks of a single environment's random generators, and of what `step` does to its action."""

import contextlib
import dataclasses
import pickle
from typing import Any

import gymnasium as gym

from surefoot.core.object_graph import RandomGenerator
from surefoot.core.random_generators import encode_state, get_global_generators, has_drawn
from surefoot.core.sampling_requirements import SamplingRequirements
from surefoot.envs.conformance.recorder import TraceRecorder
from surefoot.envs.conformance.result import Conformance, Finding
from surefoot.envs.conformance.traces import (
    OTHER_SEED,
    REFERENCE_SEED,
    SHORT_TRACE_STEPS,
    iterate_trace,
    record_trace,
)
from surefoot.envs.failures import RepeatedFailure
from surefoot.envs.sync_vector import InProcessVectorEnv, StepFunction


def check_side_effects(recorder: TraceRecorder, result: Conformance) -> list[RandomGenerator]:
    """Find out whether the simulator changes its action in place, and return the generators that it uses."""
    mutations: list[bool] = []

    def detect_mutation(step: StepFunction) -> StepFunction:
        def checked_step(action: Any) -> Any:
            before, step_result = pickle.dumps(action), step(action)
            mutations.append(pickle.dumps(action) != before)
            return step_result

        return checked_step

    options = dataclasses.replace(recorder.options, seed_global_generators=False)
    vector_env = InProcessVectorEnv(
        [recorder.instance], recorder.env_spec, options, wrap_step=detect_mutation
    )
    generators, used = [*get_global_generators(), *vector_env.get_generators(0)], []
    with contextlib.suppress(RepeatedFailure):
        vector_env.reset([REFERENCE_SEED])
        vector_env.reset_envs([0])  # after which it seeds no generator
        states = list(map(encode_state, generators))
        record_trace(iterate_trace(vector_env, recorder.env_spec, None), SHORT_TRACE_STEPS)
        used = [x for x, state in zip(generators, states, strict=True) if encode_state(x) != state]
    result.uses_global_generators = any(generator in used for generator in get_global_generators())
    if any(mutations):
        result.report(
            "actions",
            f"`step` of {recorder.env_spec.name} changes its action in place.",
            "It is given a copy, so cost= and reward= read the action that the policy chose.",
        )
    return used


def check_generators(
    recorder: TraceRecorder, used: list[RandomGenerator], is_random: bool, result: Conformance
) -> None:
    """Find generators that ignore the seed of `reset`, and those that `reset` seeds with a constant.

    Args:
        recorder: Of the instance to check.
        used: The generators that an episode draws from.
        is_random: Whether another seed gave another trace.
        result: Receives the findings.
    """
    name, global_count = recorder.env_spec.name, len(get_global_generators())
    with contextlib.suppress(RepeatedFailure):
        # The offset changes how the generators are seeded from outside, and not the seed of the reset.
        _, under_other_offset = recorder.with_options(generator_offset=1).start_episode(REFERENCE_SEED)
        _, under_other_seed = recorder.start_episode(OTHER_SEED)
        steps, states = recorder.start_episode(REFERENCE_SEED)
        generators = recorder.vector_env.get_generators(0)
        record_trace(steps, min(recorder.max_steps, 2 * SHORT_TRACE_STEPS), min_steps=0)
        ignores_seed = [state != other for state, other in zip(states, under_other_offset, strict=False)]
        spaces = [item for item in recorder.instance.walk_objects() if isinstance(item, gym.Space)]
        unused = [space._np_random for space in spaces if space._np_random not in used]
        result.has_unseeded_generators = any(
            ignores and x not in unused
            for x, ignores in zip(generators[global_count:], ignores_seed[global_count:], strict=False)
        )
        if any(ignores and x in used for x, ignores in zip(generators, ignores_seed, strict=False)):
            result.report(
                "seeding",
                f"{name} has a random generator that the seed of `reset` does not control.",
                "Surefoot seeds that generator itself, differently for each copy.",
            )
        # Beside other randomness, a constant seed that only `reset` draws from defines a fixed layout.
        is_constant = [
            state == other and (state != encode_state(generator) or (has_drawn(generator) and not is_random))
            for generator, state, other in zip(generators, states, under_other_seed, strict=False)
        ]
        if any(is_constant):
            finding = Finding(
                "seeding",
                f"`reset` of {name} seeds a random generator with a constant, so every episode "
                "repeats the same random numbers.",
                "No sample of its episodes can show that a limit is met. Seed it with reset's `seed`.",
                ok=False,
            )
            result.findings.append(finding)
            result.requirements = SamplingRequirements(invalid_reason=str(finding))
            result.is_isolated = not any(is_constant[:global_count])
