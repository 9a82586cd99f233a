"""Programs that are shared between runs, and the choice of their optimization level."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np
import pytest

import surefoot as sf
from small_runs import SMALL_ALGORITHM, SMALL_RUN
from surefoot.algorithms.on_policy.scenario_advantages import ScenarioLayout
from surefoot.jax_utils import compiled_function, program_key
from surefoot.jax_utils.compiled_function import (
    MAX_UNOPTIMIZED_ACTIVATIONS,
    CompiledFunction,
    select_optimization_level,
)
from surefoot.jax_utils.program_key import get_program_key
from surefoot.optimization.minibatch_sgd import MinibatchAdam
from toy_envs import Bandit, CompiledBandit, CompiledDrift, Drift


@pytest.mark.parametrize("replay", [False, True])
def test_second_run_compiles_nothing_and_equals_a_run_with_its_own_programs(replay, monkeypatch):
    options, events = SMALL_RUN | {"algorithm": dataclasses.replace(SMALL_ALGORITHM, replay=replay)}, []

    def train_second_run():
        run = sf.train(Bandit, {"cost": 0.2}, seed=1, env_kwargs={"rewards": (3, 1)}, **options)
        return run.certificate

    def record_event(name, *arguments, **metadata):
        events.append(name)

    sf.train(Bandit, {"cost": 0.7}, **options)
    jax.monitoring.register_event_duration_secs_listener(record_event)
    try:
        shared = train_second_run()
        assert not any("backend_compile" in name for name in events)
        monkeypatch.setattr(program_key, "get_program_key", lambda function: None)
        assert train_second_run() == shared and any("backend_compile" in name for name in events)
    finally:
        jax.monitoring.unregister_event_duration_listener(record_event)


def test_users_environment_that_is_a_tuple_is_traced_in_each_call():
    settings = {"cost": 0.0}

    class TupleBandit(NamedTuple):
        max_episode_steps: int = 10
        observation_space, action_space = CompiledBandit.observation_space, CompiledBandit.action_space
        reset = CompiledBandit.reset

        def step(self, state, action, key):
            return *CompiledBandit().step(state, action, key)[:-1], dict(settings)

    for cost in (0.0, 1.0):
        settings["cost"] = cost
        certificate = sf.certify(lambda obs: 0, TupleBandit(), {"cost": 5}, episodes=10)
        assert certificate.costs["cost"].mean == 10 * cost
    assert get_program_key(TupleBandit()) is None


def test_key_distinguishes_methods_attributes_and_their_types():
    functions = [
        *(MinibatchAdam(norm).minimize for norm in (None, 1, 1.0, 2.0)),
        MinibatchAdam().init,
        *(ScenarioLayout(counts).mask_advantages for counts in ((1, 2), (2, 1))),
    ]
    assert len(set(map(get_program_key, functions)) - {None}) == len(functions)
    assert get_program_key(ScenarioLayout((2, 1)).mask_advantages) == get_program_key(functions[-1])


@pytest.mark.parametrize("value", [lambda: 1, Bandit, Bandit(), np.random.default_rng(0), np.array([None])])
def test_users_code_and_mutable_state_have_no_key(value):
    assert get_program_key(MinibatchAdam(value).minimize) is None


def test_only_a_short_run_is_unoptimized_unless_the_user_set_a_level(monkeypatch):
    def get_options(activation_count):
        with select_optimization_level(activation_count):
            return CompiledFunction(abs).compiler_options

    monkeypatch.delenv("XLA_FLAGS", raising=False)
    monkeypatch.setattr(compiled_function, "is_on_accelerator", lambda: False)
    assert get_options(MAX_UNOPTIMIZED_ACTIVATIONS) == {"xla_backend_optimization_level": 0}
    assert get_options(MAX_UNOPTIMIZED_ACTIVATIONS + 1) is CompiledFunction(abs).compiler_options is None
    monkeypatch.setenv("XLA_FLAGS", "--xla_backend_optimization_level=3")
    assert get_options(1) is None


@pytest.mark.parametrize(("env", "replay"), [(CompiledDrift(), False), (Drift, True)])
def test_training_in_the_users_64_bit_mode(env, replay):
    options = SMALL_RUN | {"algorithm": dataclasses.replace(SMALL_ALGORITHM, replay=replay), "steps": 1600}
    with jax.enable_x64(True):
        run = sf.train(env, {"effort": 5}, **options)
    assert run.metrics[-1]["kl"] > 0 and run.policy.parameters.weights.dtype == np.float32
