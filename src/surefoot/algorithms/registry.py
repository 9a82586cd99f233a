"""The agent factory for each class of algorithm config."""

import numpy as np

from surefoot.algorithms.base import Agent, AgentFactory, AgentSpec
from surefoot.algorithms.defaults import resolve_defaults
from surefoot.algorithms.off_policy.agent import make_off_policy_factory
from surefoot.algorithms.off_policy.cpo import ReplayCPOUpdate
from surefoot.algorithms.off_policy.sac_lagrangian import SACLagrangianUpdate
from surefoot.algorithms.on_policy.agent import make_on_policy_factory
from surefoot.algorithms.on_policy.c_trpo import CTRPOUpdate
from surefoot.algorithms.on_policy.cpo import CPOUpdate
from surefoot.algorithms.on_policy.focops import FOCOPSUpdate
from surefoot.algorithms.on_policy.p3o import P3OUpdate
from surefoot.algorithms.on_policy.pcpo import PCPOUpdate
from surefoot.algorithms.on_policy.ppo_lagrangian import PPOLagrangianUpdate
from surefoot.algorithms.on_policy.trpo import TRPOUpdate
from surefoot.core import config
from surefoot.core.config import ALGORITHMS, AlgorithmConfig
from surefoot.core.errors import BadInput


def _create_cpo_agent(cpo_config: AlgorithmConfig, spec: AgentSpec, rng: np.random.Generator) -> Agent:
    if cpo_config.uses_replay:
        return make_off_policy_factory(ReplayCPOUpdate)(cpo_config, spec, rng)
    return make_on_policy_factory(CPOUpdate)(cpo_config, spec, rng)


AGENT_FACTORIES: dict[type[AlgorithmConfig], AgentFactory] = {
    config.CPO: _create_cpo_agent,
    config.TRPO: make_on_policy_factory(TRPOUpdate),
    config.PCPO: make_on_policy_factory(PCPOUpdate),
    config.CTRPO: make_on_policy_factory(CTRPOUpdate),
    config.PPOLagrangian: make_on_policy_factory(PPOLagrangianUpdate),
    config.FOCOPS: make_on_policy_factory(FOCOPSUpdate),
    config.P3O: make_on_policy_factory(P3OUpdate),
    config.SACLagrangian: make_off_policy_factory(SACLagrangianUpdate),
}


def register_algorithm(name: str, preset: AlgorithmConfig, agent_factory: AgentFactory) -> None:
    """Make `algorithm=name`, and every config of the class of `preset`, available in this process.

    Args:
        name: The lowercase name for `algorithm=` and for config.toml.
        preset: The default settings, an instance of the algorithm's own config class.
        agent_factory: Builds the agent from `(config, spec, rng)`.
    """
    if name != name.lower() or name in ALGORITHMS:
        raise BadInput(f"name={name!r} must be lowercase and differ from {', '.join(ALGORITHMS)}.")
    if type(preset) in AGENT_FACTORIES:
        raise BadInput(f"{type(preset).__name__} is already registered. Define a config class for {name!r}.")
    ALGORITHMS[name], AGENT_FACTORIES[type(preset)] = preset, agent_factory


def create_agent(algorithm_config: AlgorithmConfig, spec: AgentSpec, rng: np.random.Generator) -> Agent:
    """Resolve the defaults of `algorithm_config` for `spec`, and build the agent of its nearest class."""
    for config_class in type(algorithm_config).__mro__:
        if config_class in AGENT_FACTORIES:
            return AGENT_FACTORIES[config_class](resolve_defaults(algorithm_config, spec), spec, rng)
    raise BadInput(
        f"No agent is registered for {type(algorithm_config).__name__}. Call register_algorithm first."
    )
