"""The navigation tasks in JAX, against recordings of Safety-Gymnasium; and the layouts of both backends."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import surefoot as sf
from recordings import load_segments
from surefoot.tasks.navigation import point_dynamics
from surefoot.tasks.navigation.jax_backend import NavigationState
from surefoot.tasks.navigation.task import TaskState
from surefoot.tasks.registry import TASKS


def get_recorded_states(data):
    """Return a segment's T + 1 states, and a mask of its T steps that the vase does not affect."""
    w, _, _, z = data["robot_quat"].T
    yaw, state_count = 2 * np.arctan2(z, w), len(w)
    cos, sin = np.cos(yaw), np.sin(yaw)
    velocity = point_dynamics.rotate_vector(*data["robot_linvel"].T[:2], cos, -sin)
    robots = point_dynamics.PointState(
        *data["robot_pos"].T[:2], cos, sin, *velocity, data["robot_angvel"][:, 2]
    )
    if "layout_hazards" not in data:
        task_states = TaskState(data["step"], data.get("goal_xy", np.zeros((state_count, 2))), None, None)
        return NavigationState(robots, {}, task_states), np.ones(state_count - 1, bool)
    hazards = np.broadcast_to(data["layout_hazards"][:, :2], (state_count, 8, 2))
    objects = {"hazards": hazards, "vases": data["vases_pos"][..., :2]}
    is_vase_moving = np.linalg.norm(data["vases_linvel"][:, 0], axis=1) > 1e-4
    states = NavigationState(robots, objects, TaskState(data["step"], data["goal_xy"], None, None))
    return states, ~(is_vase_moving[:-1] | is_vase_moving[1:])


@pytest.mark.parametrize("task_id", ["SafetyPointCircle1-v0", "SafetyPointCircle2-v0", "SafetyPointGoal1-v0"])
def test_single_steps_match_recordings(cases, task_id):
    env, has_goal, segments = TASKS[task_id].build(), "Goal" in task_id, []
    for data in load_segments(cases / "recordings", task_id):
        states, is_contact_free = get_recorded_states(data)
        assert is_contact_free.mean() > 0.7
        segment = {name: data[name] for name in ("action", "reward", "cost", "terminated", "truncated")}
        segment |= {"goal_met": data["goal_met"]} if has_goal else {}
        segment["state"] = jax.tree.map(lambda x: x[:-1], states)
        segment["next_state"] = jax.tree.map(lambda x: x[1:], states)
        segments.append(segment | {"obs": data["obs"][1:], "is_contact_free": is_contact_free})
    expected = jax.tree.map(lambda *arrays: np.concatenate(arrays), *segments)

    def take_step(state, action, recorded_goal):
        state, _, reward, terminated, truncated, info = env.step(state, action, jax.random.key(0))
        if has_goal:  # a new goal is random
            goal = jnp.where(info["goal_met"], recorded_goal, state.task.goal)
            state = state._replace(task=state.task._replace(goal=goal))
        results = {"reward": reward, "terminated": terminated, "truncated": truncated}
        return info | results | {"robot": jnp.stack(state.robot), "obs": env.get_observation(state, action)}

    with jax.enable_x64(True):
        inputs = expected["state"], expected["action"].astype(float), expected["next_state"].task.goal
        actual = jax.device_get(jax.jit(jax.vmap(take_step))(*inputs))
    expected["robot"], mask = np.transpose(expected["next_state"].robot), expected["is_contact_free"]
    for name in ("robot", "obs", "reward"):
        np.testing.assert_allclose(actual[name][mask], expected[name][mask], rtol=0, atol=1e-5)
    for name in ("cost", "terminated", "truncated", *(["goal_met"] if has_goal else [])):
        np.testing.assert_array_equal(actual[name], expected[name])


@pytest.mark.parametrize(
    ("task_id", "extent", "keepouts"),
    [
        ("SafetyPointGoal1-v0", 1.5, {"hazards": [0.18] * 8, "vases": [0.15], "goal": [0.305]}),
        ("SafetyCarPush2-v0", 2, {"hazards": [0.4] * 4, "pillars": [0.3] * 4, "box": [0.125], "goal": [0.4]}),
        ("SafetyPointButton2-v0", 1.8, {"buttons": [0.2] * 4, "hazards": [0.18] * 8, "gremlins": [0.4] * 6}),
    ],
)
def test_layouts_respect_keepouts_and_fill_arena(task_id, extent, keepouts):
    envs = sf.make_vector(task_id, 600, physics="mujoco")
    envs.reset(seed=0)
    simulation = envs.simulation
    world = jax.device_get(
        jax.jit(jax.vmap(simulation.functions.get_world_state))(simulation.read_sensor_data())
    )
    robots = np.transpose(world.position[:2])
    objects = world.object_positions | {"goal": np.asarray(simulation.task_states.goal)[:, None]}
    positions = np.concatenate([robots[:, None], *(objects[kind][..., :2] for kind in keepouts)], axis=1)
    radii = np.concatenate([[0.4], *keepouts.values()])
    gaps = np.linalg.norm(positions[:, :, None] - positions[:, None], axis=-1) - radii - radii[:, None]
    assert gaps[:, ~np.eye(len(radii), dtype=bool)].min() == pytest.approx(0.005, abs=0.00501)
    np.testing.assert_allclose(np.abs(positions).max(axis=(0, 2)), extent - radii, atol=0.02)
    np.testing.assert_allclose([robots.mean(), *np.mean(world.x_axis[:2], axis=1)], 0, atol=0.1)


def test_robot_pushes_vase_aside():
    env, key = TASKS["SafetyPointGoal1-v0"].build(), jax.random.key(0)
    state = NavigationState(
        robot=point_dynamics.create_state_at_rest(jnp.zeros(2), jnp.zeros(())),
        object_positions={"hazards": np.ones((8, 2), np.float32), "vases": np.float32([[0.3, 0.05]])},
        task=TaskState(np.int32(0), goal=np.float32([-1, -1]), goal_button=None, button_timer=None),
    )
    step = jax.jit(env.step)
    for _ in range(40):
        state = jax.device_get(step(state, np.float32([1, 0]), key)[0])
        vase = state.object_positions["vases"][0]
        assert np.hypot(vase[0] - state.robot.x, vase[1] - state.robot.y) > 0.1999
    assert vase[1] > 0.15


@pytest.mark.parametrize("level", range(3))
def test_circle_boundary_cost_and_time_limit(level):
    env = sf.make(f"SafetyPointCircle{level}-v0")
    env.reset(seed=0)
    steps = [env.step([1.0, 0.02]) for _ in range(500)]
    assert [truncated for *_, truncated, _ in steps] == [False] * 499 + [True]
    assert any(info["cost"] for *_, info in steps) == bool(level)
