"""The CPO paper's Point tasks, against values computed by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from surefoot.tasks.registry import TASKS


def test_point_circle_step():
    env = TASKS["PointCircle-v0"].build()
    state = jax.jit(env.reset)(jax.random.key(0))[0]._replace(pose=jnp.array([3.0, -1, np.pi / 2 - 0.25]))
    _, obs, reward, _, _, info = jax.device_get(jax.jit(env.step)(state, np.array([2.0, 1.0]), None))
    np.testing.assert_allclose(obs[[0, 1, 2, 6, 7, 8]], [3, 0, np.pi / 2, 3, 0, 0], atol=1e-6)
    assert (reward, info["cost"]) == pytest.approx((3 / 13, 1))


def test_point_gather_layout_and_steps():
    env = TASKS["PointGather-v0"].build()
    states, _ = jax.device_get(jax.jit(jax.vmap(env.reset))(jax.random.split(jax.random.key(0), 200)))
    assert all(len({*map(tuple, layout.tolist())} - {(0, 0)}) == 10 for layout in states.objects.positions)
    assert set(states.objects.positions.ravel().tolist()) == {-6, -4, -2, 0, 2, 4}
    state = jax.tree.map(lambda x: x[0], states)
    objects = state.objects._replace(positions=np.array([[2.0, 0], [-4, 0], [4, 0], *[[-6, -6]] * 7]))
    state = state._replace(pose=np.array([0.5, 0.1, 0]), objects=objects)
    step, actual = jax.jit(env.step), []
    for _ in range(3):
        state, obs, reward, _, _, info = jax.device_get(step(state, np.array([1.0, 0]), None))
        actual.append((reward, info["cost"], obs[9:19].max(), obs[19 + 4]))
    bomb_readings = [1 - np.hypot(x, 0.1) / 6 for x in (2.5, 1.5)]
    expected = [(10, 0, 0, bomb_readings[0]), (0, 0, 0, bomb_readings[1]), (-1, 1, 0, 0)]
    np.testing.assert_allclose(actual, expected, atol=1e-6)
