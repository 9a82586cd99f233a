"""DAgger."""

import functools

import jax
import numpy as np
import pytest
from gymnasium import spaces

from small_envs import Tank
from surefoot.algorithms.imitation import DaggerPolicy, compute_imitation_loss
from surefoot.core.action_spec import ActionSpec
from surefoot.core.observation_spec import ObservationSpec
from surefoot.core.run_config import RunConfig
from surefoot.data.runner_factory import build_env_spec, create_rollout_runner
from surefoot.envs.base import ObservationBatch
from surefoot.envs.registry import open_env_factory
from surefoot.envs.reward_cost import SignalReader
from surefoot.policies.conversion import to_stateful_policy
from surefoot.policies.function import FunctionPolicy
from surefoot.policies.neural import Actor, PolicySpec


def test_expert_labels_each_episode_with_its_own_memory():
    class Deadbeat:
        """Its first action ends the error, and every later one in the episode is 0."""

        is_first = True

        def __call__(self, obs):
            action, self.is_first = 2.0 * self.is_first, False
            return [action]

    factory = open_env_factory(Tank, {})
    env_spec = build_env_spec(factory, SignalReader(()), RunConfig())
    expert = to_stateful_policy("start_policy", Deadbeat(), env_spec)
    actor = Actor(PolicySpec(env_spec.observations, env_spec.actions, (4,), 1.0, 0))
    policy, rng = DaggerPolicy(expert, actor), np.random.default_rng(0)
    runner = create_rollout_runner(factory, env_spec, policy, {}, 0.99, RunConfig(steps=1000, workers=0), rng)
    runner.restart(rng)
    runner.collect(None, rng)
    runner.close()
    observations, _, actions = (
        np.concatenate(x) if x[0] is not None else None for x in zip(*policy.dataset, strict=True)
    )
    np.testing.assert_allclose(
        env_spec.actions.decode(actions), 2.0 * (observations == observations[0]), atol=1e-4
    )


def create_student(action_space):
    observations = ObservationSpec.from_space(spaces.Box(-1, 1, (1,)))
    return Actor(PolicySpec(observations, ActionSpec.from_space(action_space), (4,), 0.5, 0))


def test_student_acts_once_it_has_parameters_and_the_expert_still_labels():
    student = create_student(spaces.Box(0, 4, (1,)))
    student.deterministic = True
    policy = DaggerPolicy(FunctionPolicy(lambda obs: [3.0], student.actions), student)
    observations, rng = (
        ObservationBatch(np.zeros((1, 1), np.float32), None, [[0.0]]),
        np.random.default_rng(0),
    )
    actions = [
        policy.step(parameters, policy.initial_state(1), observations, rng)[0].actions.item()
        for parameters in (None, student.initial_parameters)
    ]
    assert actions == [3.0, 2.0]  # an untrained student selects the center of the Box
    assert [batch.actions.item() for batch in policy.dataset] == [0.5, 0.5]


@pytest.mark.parametrize(
    ("action_space", "masks", "action", "expected"),
    [
        (spaces.Box(-1, 1, (1,)), None, 0.3, 0.3**2 + 0.1 * np.log(0.5 / 0.1) ** 2),
        (spaces.Discrete(3), np.array([[True, False, True]]), 2, np.log(2)),
    ],
)
def test_imitation_loss_of_an_untrained_student(action_space, masks, action, expected):
    student = create_student(action_space)
    compute_loss = jax.jit(functools.partial(compute_imitation_loss, student))
    loss = compute_loss(*student.initial_parameters, np.zeros((1, 1)), masks, np.array([[action]]))
    assert loss == pytest.approx(expected, rel=1e-5)
