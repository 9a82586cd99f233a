"""Policies with `history=` and `recurrent=True`."""

import json
import re

import jax
import numpy as np
import pytest
from gymnasium import spaces

import surefoot as sf
from compiled_policies import CompiledPolicy
from memory_envs import Recall
from random_policies import make_random_policy
from surefoot.core.action_spec import ActionSpec
from surefoot.core.observation_spec import ObservationSpec
from surefoot.envs.base import ObservationBatch
from surefoot.inference.memory import MemoryLayout
from surefoot.policies import sequences
from surefoot.policies.function import FunctionPolicy

BOX = spaces.Box(-1, 1, (2,))


@pytest.fixture(scope="module")
def recurrent():
    return make_random_policy(BOX, BOX, history=2, recurrent_size=4)


def test_inputs_hold_the_latest_observations_and_actions():
    pair = spaces.Tuple([spaces.Box(-1, 1, ()), spaces.Discrete(3)])
    layout = MemoryLayout(
        ObservationSpec.from_space(pair), ActionSpec.from_space(pair), history=3, recurrent_size=0
    )
    observations = np.float32([[1, 0], [3, 2], [7, 1], [15, 0], [31, 2]])
    actions = np.float32([[0.5, 0], [-4, 1], [0.25, 2], [9, 0], [0, 0]])
    memory, inputs = layout.create_initial(), []
    for obs, action in zip(observations, actions, strict=True):
        inputs.append(layout.compute_inputs(obs, memory).tolist())
        memory = layout.advance(memory, obs, action)
    # The observation; two (difference, 1 + category); three (clipped action, 1 + category); the age.
    assert inputs[0] == [1, 0, *[0] * 11]
    assert inputs[1] == [3, 2, 2, 1, 0, 0, 0.5, 1, 0, 0, 0, 0, 1]
    assert inputs[4] == [31, 2, 16, 1, 8, 2, 1, 1, 0.25, 3, -1, 2, 3]
    assert layout.inputs.is_valid(np.array(inputs)).all()


def test_oversized_history_is_refused():
    observations, actions = ObservationSpec.from_space(spaces.Discrete(100_000)), ActionSpec.from_space(BOX)
    with pytest.raises(sf.BadInput, match="shorter history"):
        MemoryLayout(observations, actions, history=20, recurrent_size=0)


def test_each_row_of_a_batch_is_an_episode(recurrent):
    policy, obs = recurrent[0].to_deterministic(), recurrent[1][:12].reshape(6, 2, 2)
    batched = [policy.act(step) for step in obs[:3]]
    policy.reset([False, True])
    batched += [policy.act(step) for step in obs[3:]]
    with pytest.raises(sf.BadInput, match="memory of 2 episodes"):
        policy.act(obs[0, 0])
    with pytest.raises(sf.BadInput, match="rows must be"):
        policy.reset([2])
    for row, start in enumerate([0, 3]):
        policy.reset()
        np.testing.assert_allclose(
            [policy.act(x) for x in obs[start:, row]], np.array(batched)[start:, row], atol=1e-6
        )
    policy.reset()
    assert not np.allclose(policy.act(obs[3, 0]), batched[3][0], atol=1e-3)


def test_function_that_wraps_a_policy_has_one_memory_per_episode(recurrent):
    policy, obs = recurrent[0].to_deterministic(), recurrent[1][:12].reshape(4, 3, 2)
    wrapper = FunctionPolicy(lambda observation: policy.act(observation), policy.actions)
    state, actions = wrapper.initial_state(3), []
    for step in obs:
        output, state = wrapper.step(None, state, ObservationBatch(step, None, list(step)), None)
        actions.append(output.actions)
    assert wrapper.supports_interleaving()
    np.testing.assert_allclose(actions, [policy.act(step) for step in obs], atol=1e-6)


def test_normalizer_update_preserves_a_recurrent_policy(recurrent):
    policy, obs = recurrent
    mean, inverse_std = policy.parameters.normalizer
    normalizer = policy.parameters.normalizer._replace(mean=mean + 0.3, inverse_std=0.8 * inverse_std)
    updated = type(policy)(policy.actor, policy.actor.update_normalizer(policy.parameters, normalizer))
    before, after = ([*map(x.to_deterministic().act, obs[:10])] for x in (policy, updated))
    np.testing.assert_allclose(after, before, atol=1e-5)


def test_unrolled_gradient_equals_finite_differences_of_whole_episodes(recurrent):
    """Two environments each run two episodes, of 5 and 3 steps, with fixed actions."""
    policy, obs = recurrent
    actor, layout, observations = policy.actor, policy.actor.memory_layout, obs[:16].reshape(8, 2, 2)

    def record_inputs(weights):
        bound_actor, inputs = actor.bind(policy.parameters._replace(weights=weights)), []
        for step, packed in enumerate(observations):
            if step in (0, 5):
                memory = layout.create_initial(2)
            inputs.append(layout.compute_inputs(packed, memory))
            hidden_state = bound_actor.step(packed, None, None, memory)[1][:, -4:]
            memory = layout.advance(memory, packed, packed, hidden_state)
        return sequences.order_by_sequence(np.concatenate(inputs), (8, 2))

    weights = policy.parameters.weights.astype(np.float64)
    direction = np.random.default_rng(0).normal(size=weights.shape)
    inputs, positions = record_inputs(weights)
    expected = (
        record_inputs(weights + 1e-5 * direction)[0] - record_inputs(weights - 1e-5 * direction)[0]
    ) / 2e-5

    def unroll(weights):
        return sequences.unroll_hidden_states(
            actor, policy.parameters._replace(weights=weights), inputs, positions
        )

    unrolled, derivative = jax.jit(lambda *pair: jax.jvp(unroll, *([x] for x in pair)))(weights, direction)
    np.testing.assert_allclose(unrolled, inputs, atol=1e-5)
    np.testing.assert_allclose(derivative, expected, atol=1e-3)
    assert np.abs(expected).max() > 1


@pytest.mark.parametrize("row_count", [5, 100, 256])
def test_segment_permutation_keeps_every_row(row_count):
    permutation = sequences.permute_segments(row_count, progress=0.3)
    assert sorted(permutation) == list(range(row_count))
    assert (np.diff(permutation[: sequences.SEGMENT_LENGTH]) == 1).all()


def test_recurrent_run_learns_to_remember_and_is_resumed_and_exported(tmp_path):
    """The cue is 7 steps before the reward, beyond the history. Without memory the return is 0.5."""
    settings = {"env_kwargs": {"length": 8}, "batch_size": 512, "evaluation_steps": 2000}
    limits = {"*/ cost": sf.Limit(7, cost="cost", bounds=(0, 8))}
    sf.train(Recall, limits, sf.CPO(recurrent=True), steps=5000, out=tmp_path / "run", **settings)
    run = sf.resume(tmp_path / "run", steps=15_000, env=Recall)
    assert run.certificate.verdict == "met" and run.certificate.return_.mean > 0.9

    path = sf.export(tmp_path / "run", tmp_path / "policy.c")
    header = path.read_text().partition("*/")[0]
    assert (
        json.loads(re.search(r"^ \* certificate: (.*)", header, re.MULTILINE)[1]) == run.certificate.as_json()
    )
    compiled = CompiledPolicy(path, run.policy, "-O0")
    for cue in (0, 1):
        compiled.reset()
        results = [compiled.act([obs], noise=[0, 0]) for obs in [1 + cue, *[0] * 7]]
        assert results[-1] == (0, cue)
    assert compiled.act([0], noise=[0, np.inf])[0] == 3
