"""Whether the instances of different scenarios can share a process."""

from collections.abc import Mapping

from surefoot.constraints.scenarios import add_scenario_context
from surefoot.core.random_generators import get_global_generators, preserve_states
from surefoot.core.run_config import RunConfig
from surefoot.envs.adapters.gymnasium_single import SingleEnvFactory
from surefoot.envs.base import EnvSpec
from surefoot.envs.conformance.recorder import TraceRecorder
from surefoot.envs.conformance.traces import SHORT_TRACE_STEPS, create_trace_spec
from surefoot.envs.factory import EnvFactory
from surefoot.envs.sync_vector import VectorEnvOptions


def are_scenarios_isolated(
    factories: Mapping[str, EnvFactory], env_spec: EnvSpec, run_config: RunConfig
) -> bool:
    """Return False if copies share state, or if constructing one scenario changes the trace of another.

    The latter happens where a constructor stores its arguments in a global or a class attribute. The checks
    of copies cannot detect it, as copies have equal arguments. Only single Python environments are traced,
    and their instances are rebuilt.
    """
    trace_spec, options = create_trace_spec(env_spec), VectorEnvOptions(step_timeout=run_config.step_timeout)
    single = {name: x for name, x in factories.items() if isinstance(x, SingleEnvFactory) and x.make}
    references = []
    with preserve_states(get_global_generators()):
        for name, factory in single.items():
            with add_scenario_context(name):
                factory.instance.rebuild()
                if not factory.get_conformance(
                    env_spec, run_config.steps, run_config.step_timeout
                ).is_isolated:
                    return False
                recorder = TraceRecorder(factory.instance, trace_spec, options, SHORT_TRACE_STEPS).warm_up()
                if (reference := recorder.record()).matches(recorder.record()):
                    references.append((recorder, reference))
        return all(recorder.record().matches(reference) for recorder, reference in references)
