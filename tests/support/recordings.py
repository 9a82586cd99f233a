"""One-step errors of the MuJoCo tasks against recordings of Safety-Gymnasium.

Every recorded state becomes one environment of a batch, which is stepped once.
"""

import jax
import numpy as np
from scipy.spatial.transform import Rotation

from surefoot.tasks.navigation.mjcf import FREE_KINDS
from surefoot.tasks.navigation.task import TaskState
from surefoot.tasks.registry import TASKS

SEGMENT_COUNT = 3
MAX_STATE_COUNT = 201  # of a navigation segment
HUMANOID_STATE_SIZE = 45  # the leading observations, which depend only on qpos and qvel


def load_segments(directory, task_id):
    with np.load(directory / f"{task_id}.npz") as file:
        return [
            {name[3:]: file[name] for name in file if name.startswith(f"s{index}_")}
            for index in range(SEGMENT_COUNT)
        ]


def compute_errors(directory, task_id):
    """Return the absolute errors of each quantity, concatenated over the recording's segments."""
    compute = _compute_velocity_errors if "Velocity" in task_id else _compute_navigation_errors
    errors = [compute(task_id, data) for data in load_segments(directory, task_id)]
    return {name: np.hstack([segment[name] for segment in errors]) for name in errors[0]}


def _get_free_joint_state(data, name):
    """Return qpos and qvel. MuJoCo's angular velocity is in the body frame."""
    quaternions = data[f"{name}_quat"]
    rotations = Rotation.from_quat(quaternions, scalar_first=True)
    angular_velocities = rotations.inv().apply(data[f"{name}_angvel"])
    pairs = (data[f"{name}_pos"], quaternions), (data[f"{name}_linvel"], angular_velocities)
    return [np.concatenate(pair, axis=-1).reshape(len(quaternions), -1) for pair in pairs]


def _get_free_object_positions(simulation):
    model, xpos = simulation.physics.model, simulation.physics.batch.xpos
    return {
        kind: xpos[:, [model.body(name).id for name in names]]
        for kind, names in simulation.functions.body_names.items()
        if kind in FREE_KINDS
    }


def _load_navigation_states(task_id, data):
    num_envs = len(data["obs"])
    simulation = TASKS[task_id].build("mujoco").create_simulation(num_envs)
    batch = simulation.physics.batch
    poses = {
        name.removeprefix("layout_"): np.broadcast_to(x, (num_envs, *x.shape))
        for name, x in data.items()
        if name.startswith("layout_")
    }
    simulation.set_layout(np.arange(num_envs), poses.pop("robot"), poses)
    qpos, qvel = _get_free_joint_state(data, "robot")
    if "Point" in task_id:
        joints = [
            (np.column_stack([qpos[:, :2], 2 * np.arctan2(qpos[:, 6], qpos[:, 3])]), qvel[:, [0, 1, 5]])
        ]
    else:
        joints = [
            (qpos, qvel),
            (data["wheel_angle"], data["wheel_speed"]),
            (data["caster_quat"], data["caster_angvel"]),
        ]
    joints += [
        _get_free_joint_state(data, kind) for kind in simulation.functions.body_names if f"{kind}_pos" in data
    ]
    batch.qpos, batch.qvel = map(np.hstack, zip(*joints, strict=True))
    batch.time, batch.ctrl = data["time"], np.vstack([[0, 0], data["action"]])
    if "gremlins" in poses:
        has_moved = data["time"] > 0
        last_substep_times = data["time"][:, None] - simulation.physics.model.opt.timestep
        targets = simulation.compute_gremlin_targets(last_substep_times)[:, 0]
        batch.mocap_pos[has_moved, -targets.shape[1] :] = targets[has_moved]
    batch.forward()
    return simulation


def _compute_navigation_errors(task_id, data):
    simulation, state_count = _load_navigation_states(task_id, data), len(data["obs"])
    sensor_data = simulation.read_sensor_data()
    goals = data.get("goal_xy", np.zeros((state_count, 2)))
    states = TaskState(data["step"], goals, data.get("goal_button"), data.get("button_timer"))
    # Padding each segment to one length lets them share compiled programs.
    indices = np.minimum(np.arange(MAX_STATE_COUNT), state_count - 1)
    current = jax.tree.map(lambda x: x[indices], (sensor_data, states))
    next_sensor_data = jax.tree.map(lambda x: x[np.minimum(indices + 1, state_count - 1)], sensor_data)
    key_bits = np.zeros((MAX_STATE_COUNT, 2), np.uint32)
    with jax.enable_x64(True):
        obs = np.asarray(_get_observations(simulation.functions, *current))[:state_count]
        results = simulation.functions.evaluate_steps(current[0], next_sensor_data, current[1], key_bits)
    next_states, _, reward, terminated, truncated, info = jax.tree.map(
        lambda x: np.asarray(x)[: state_count - 1], results
    )
    assert {name for name in data if name.startswith("cost")} == {
        name for name in info if name.startswith("cost")
    }
    flags = info | {"terminated": terminated, "truncated": truncated}
    flag_mismatches = sum(np.count_nonzero(x != data.get(name, x)) for name, x in flags.items())
    if "Button" in task_id:
        flag_mismatches += np.count_nonzero(next_states.button_timer != data["button_timer"][1:])
    simulation.step_physics(np.vstack([data["action"], [0, 0]]).astype(float))
    first_valid_index = int(data["step"][0] > 0)  # the action before a segment is not recorded
    object_errors = [
        np.abs(positions[:-1] - data[f"{kind}_pos"][1:]).max()
        for kind, positions in _get_free_object_positions(simulation).items()
    ]
    return {
        "next objects": max(object_errors, default=0),
        "flags": flag_mismatches,
        "reward": np.abs(reward - data["reward"]),
        "observation": np.abs(obs - data["obs"])[:, 3:].max(axis=1),
        "accelerometer": np.abs(obs - data["obs"])[first_valid_index:, :3].max(axis=1),
        "next position": np.abs(simulation.physics.batch.xpos[:-1, 1] - data["robot_pos"][1:]).max(axis=1),
    }


@jax.jit(static_argnums=0)
def _get_observations(functions, sensor_data, states):
    return jax.vmap(functions.get_observation)(sensor_data, states)


def _compute_scaled_error(actual, expected):
    return np.abs(actual - expected) / np.maximum(np.abs(expected), 1)


def _compute_velocity_errors(task_id, data):
    num_envs, actions = len(data["action"]), data["action"].astype(float)
    simulation, rng = TASKS[task_id].build().create_simulation(num_envs), np.random.default_rng(0)
    robots = simulation.robots
    simulation.reset(np.arange(num_envs), rng)
    robots.qpos[:], robots.qvel[:] = data["qpos"][:-1], data["qvel"][:-1]
    robots.step_counts[:] = data["step"][:-1]
    robots.batch.forward()
    state_size = HUMANOID_STATE_SIZE if robots.spec.is_humanoid else simulation.obs.shape[1]
    obs_errors = _compute_scaled_error(simulation.get_observation(), data["obs"][:-1])
    # The recorded step began at the tracked point of the last RK4 stage, and this one at the refreshed point.
    position = robots.get_tracked_position()
    recorded_position = data["tracked_xy"][:-1] if "tracked_xy" in data else position
    x_velocity_offset = (position - recorded_position)[:, 0] / robots.spec.step_duration
    reward, terminated, _, info = simulation.step(actions, rng)
    forward_weight = 1.25 if robots.spec.is_humanoid else 1
    state_errors = np.hstack([robots.qpos - data["qpos"][1:], robots.qvel - data["qvel"][1:]])
    return {
        "flags": np.count_nonzero(terminated != data["terminated"])
        + np.count_nonzero(info["cost"] != data["cost"]),
        "reward": np.abs(reward + forward_weight * x_velocity_offset - data["reward"]),
        "observation": np.append(obs_errors[:, :state_size].max(axis=1), obs_errors[0].max()),
        "next observation": _compute_scaled_error(simulation.obs, data["obs"][1:]).max(axis=1),
        "next state": np.abs(state_errors).max(axis=1),
    }
