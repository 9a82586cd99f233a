"""The conformance checks of a single Python environment, in order."""

from collections.abc import Sequence

from surefoot.core.random_generators import get_global_generators, preserve_states
from surefoot.envs.base import EnvSpec
from surefoot.envs.conformance.copies import CopyChecks
from surefoot.envs.conformance.cost_wrappers import check_cost_wrappers
from surefoot.envs.conformance.recorder import TraceRecorder
from surefoot.envs.conformance.result import Conformance
from surefoot.envs.conformance.running_statistics import check_running_statistics
from surefoot.envs.conformance.seeding import check_generators, check_side_effects
from surefoot.envs.conformance.sequence import check_sequence
from surefoot.envs.conformance.traces import OTHER_SEED, SHORT_TRACE_STEPS
from surefoot.envs.instance import EnvInstance
from surefoot.envs.sync_vector import VectorEnvOptions


def check_single_env(
    instances: Sequence[EnvInstance], env_spec: EnvSpec, options: VectorEnvOptions, max_trace_steps: int
) -> Conformance:
    """Check `instances`: one that may be able to make more, or the rows of a vector environment."""
    result, recorder = Conformance(), TraceRecorder(instances[0], env_spec, options, max_trace_steps)
    with preserve_states(get_global_generators()):
        initial_snapshot = recorder.take_snapshot()
        result.example_observation = recorder.warm_up().vector_env.get_observation(0)
        reference = recorder.record(max_steps=max_trace_steps)
        result.reference, snapshot = reference.truncate(SHORT_TRACE_STEPS), recorder.take_snapshot()
        under_other_seed = recorder.record(OTHER_SEED, max_trace_steps)
        repeat = recorder.record(max_steps=max_trace_steps)
        carried = recorder.find_read_variables(snapshot.find_changed(include_iterators=True))

        obs_repeat = repeat.matches(reference, ignore_reward=True)
        carried = check_running_statistics(
            instances[0].env, env_spec.name, carried, recorder.record, obs_repeat, result
        )
        if result.refusal:
            return result
        result.is_repeatable = repeat.matches(reference, result.has_stateful_reward)
        is_random = not under_other_seed.matches(reference, result.has_stateful_reward)
        check_generators(recorder, check_side_effects(recorder, result), is_random, result)
        check_sequence(recorder, reference, carried, is_random, result)
        check_cost_wrappers(recorder, result)
        CopyChecks(recorder, instances[1:], reference, initial_snapshot, result).run()
    return result
