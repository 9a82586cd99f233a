"""The host collector's use of the `StatefulPolicy` protocol."""

import types

import numpy as np
from gymnasium import spaces

from surefoot.core.action_spec import ActionSpec
from surefoot.core.observation_spec import ObservationSpec
from surefoot.data.collectors import HostCollector
from surefoot.envs.base import ObservationBatch, VectorStepResult
from surefoot.policies.protocol import PolicyOutput, StatefulPolicy

ENV_SPEC = types.SimpleNamespace(
    observations=ObservationSpec.from_space(spaces.Box(0, 1, (1,))),
    actions=ActionSpec.from_space(spaces.Discrete(10)),
    signals=types.SimpleNamespace(labels=["reward"]),
    uses_masks=False,
)


class EchoVectorEnv:
    """The reward is the action. Environment 0 terminates every 2 steps, and 1 is truncated every 3."""

    env_count = 2
    observations = ObservationBatch(np.zeros((2, 1), np.float32), None)

    def reset(self, seeds):
        self.step_count = 0
        return self.observations

    def step(self, actions):
        self.step_count += 1
        terminated, truncated = [0] * (self.step_count % 2 == 0), [1] * (self.step_count % 3 == 0)
        return VectorStepResult(
            self.observations, actions[:, None], terminated, truncated, [], self.observations.obs, []
        )


class StepCounterPolicy(StatefulPolicy):
    """Its action is the number of earlier steps in the episode. Its state is never modified in place."""

    def initial_state(self, env_count):
        return np.zeros(env_count, int)

    def step(self, parameters, state, observations, rng):
        return PolicyOutput(state, encoded_actions=state[:, None]), state + 1

    def reset_state(self, state, indices):
        return np.where(np.isin(np.arange(len(state)), indices), 0, state)


def test_policy_state_persists_across_batches_and_resets_with_each_episode():
    collector, rng = HostCollector(EchoVectorEnv(), ENV_SPEC, StepCounterPolicy()), np.random.default_rng(0)
    for _ in range(2):  # the second restart interrupts both episodes
        collector.restart(rng, np.arange(2))
        batches = [collector.collect(None, length, rng) for length in (1, 3, 3)]
        expected = [[0, 1, 0, 1, 0, 1, 0], [0, 1, 2, 0, 1, 2, 0]]
        assert np.concatenate([batch.signals for batch in batches])[..., 0].T.tolist() == expected
        assert np.concatenate([batch.actions for batch in batches])[..., 0].T.tolist() == expected
