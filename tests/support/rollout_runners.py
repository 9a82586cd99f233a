"""A rollout runner and an untrained actor, without a training loop."""

import contextlib

import numpy as np

import surefoot as sf
from surefoot.constraints.limit import get_cost_names, normalize_limits
from surefoot.core.run_config import RunConfig
from surefoot.data.runner_factory import build_env_spec, create_rollout_runner
from surefoot.envs.registry import open_env_factory
from surefoot.envs.reward_cost import SignalReader
from surefoot.policies.neural import Actor, PolicySpec


@contextlib.contextmanager
def open_rollout_runner(env, limits, algorithm=None, cost=None, reward=None, **settings):
    algorithm, limits, rng = algorithm or sf.CPO(), normalize_limits(limits), np.random.default_rng(0)
    factory, run_config = open_env_factory(env, {}), RunConfig(**{"steps": 10**6, **settings})
    env_spec = build_env_spec(factory, SignalReader(get_cost_names(limits), cost, reward), run_config)
    actor = Actor(PolicySpec(env_spec.observations, env_spec.actions, algorithm.hidden_sizes, 0.5, 0))
    runner = create_rollout_runner(
        factory, env_spec, actor, limits, algorithm.limit_discount, run_config, rng
    )
    with contextlib.closing(runner.collector):
        runner.restart(rng)
        yield runner, actor, rng
