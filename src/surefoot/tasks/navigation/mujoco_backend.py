"""Every navigation task on MuJoCo. The task's rules run as one JIT-compiled call for the whole batch."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from jax.scipy.spatial.transform import Rotation
from jaxtyping import Array, Bool, Float, Int, UInt32

from surefoot.envs.jax_env import draw_key_bits, wrap_key_bits
from surefoot.envs.native_batch import NativeBatchEnv, Transition
from surefoot.jax_utils.runtime import configure_jax
from surefoot.tasks.jax_batch import JaxStepResult, tree_where
from surefoot.tasks.mujoco_batch import BatchedPhysics
from surefoot.tasks.navigation.mjcf import FRAME_SKIP, FREE_KINDS, TIMESTEPS, build_model, get_body_names
from surefoot.tasks.navigation.rendering import render_navigation
from surefoot.tasks.navigation.task import BODY_SENSOR_SIZE, NavigationTask, TaskState, WorldState
from surefoot.tasks.rendering import Frame

# Each gremlin is welded to a mocap target that moves in a circle at 1 rad/s.
GREMLIN_ORBIT_RADIUS, GREMLIN_TARGET_HEIGHT = 0.35, 0.2
_ROLLOUT_CONTROL_SPEC = int(mujoco.mjtState.mjSTATE_CTRL) | int(mujoco.mjtState.mjSTATE_MOCAP_POS)


def create_navigation_env(robot: str, family: str, level: int) -> NativeBatchEnv:
    task = NavigationTask(robot, family, level)
    return NativeBatchEnv(
        observation_space=task.observation_space,
        action_space=task.action_space,
        max_episode_steps=task.max_episode_steps,
        cost_ranges=task.cost_ranges,
        steps_per_second=1 / (TIMESTEPS[robot] * FRAME_SKIP),
        create_simulation=functools.partial(NavigationSimulation, task),
    )


class SensorData(NamedTuple):
    """Fields of `MjData`, and the positions of the hazards, which are not in the MuJoCo model."""

    xpos: Float[np.ndarray, "*N nbody 3"]
    qvel: Float[np.ndarray, "*N nv"]
    sensordata: Float[np.ndarray, "*N nsensordata"]
    hazards: Float[np.ndarray, "*N hazards 2"]


class BatchedTaskFunctions:
    """A task's model, and its rules compiled for a batch of `SensorData`. They need JAX's 64-bit mode."""

    def __init__(self, task: NavigationTask) -> None:
        self.task, self.model, self.body_names = task, build_model(task), get_body_names(task)
        self.sample_layouts = jax.jit(lambda bits: jax.vmap(task.sample_layout)(wrap_key_bits(bits)))
        self.reset_task_states = jax.jit(self._reset_task_states)
        self.evaluate_steps = jax.jit(jax.vmap(self._evaluate_step))

    def get_world_state(self, data: SensorData) -> WorldState:
        """Convert the data of one environment."""
        model, read_sensor = self.model, functools.partial(self._read_sensor, data)
        object_positions = {
            kind: jnp.asarray(data.xpos[np.array([model.body(name).id for name in names])])
            for kind, names in self.body_names.items()
        }
        if "hazards" in self.task.object_counts:
            object_positions["hazards"] = jnp.asarray(data.hazards)
        vase_dofs = np.array([model.joint(name).dofadr[0] for name in self.body_names.get("vases", [])], int)
        return WorldState(
            position=tuple(data.xpos[model.body("robot").id]),
            x_axis=tuple(read_sensor("framexaxis")),
            y_axis=tuple(read_sensor("frameyaxis")),
            velocity=tuple(read_sensor("framelinvel")[:2]),
            object_positions=object_positions,
            contacts={
                kind: jnp.concatenate([*map(read_sensor, names)]) > 0
                for kind, names in self.body_names.items()
            },
            vase_speeds=jnp.linalg.norm(data.qvel[vase_dofs[:, None] + np.arange(3)], axis=1),
        )

    def get_observation(self, data: SensorData, state: TaskState) -> Float[Array, " D"]:
        sensors = jnp.asarray(data.sensordata[:BODY_SENSOR_SIZE])
        if self.task.robot == "Car":
            scalar_last_quaternion = jnp.roll(self._read_sensor(data, "ballquat"), -1)
            caster_rotation = Rotation(scalar_last_quaternion).as_matrix()
            sensors = jnp.concatenate(
                [sensors, self._read_sensor(data, "ballangvel"), caster_rotation.ravel()]
            )
        return self.task.build_observation(self.get_world_state(data), state, sensors)

    def _read_sensor(self, data: SensorData, name: str) -> Float[np.ndarray, " size"]:
        sensor = self.model.sensor(name)
        return data.sensordata[sensor.adr[0] : sensor.adr[0] + sensor.dim[0]]

    def _reset_task_states(
        self,
        data: SensorData,
        current: TaskState | None,
        mask: Bool[Array, " N"],
        key_bits: UInt32[Array, "N 2"],
    ) -> tuple[TaskState, Float[Array, "N D"]]:
        worlds = jax.vmap(self.get_world_state)(data)
        initial = jax.vmap(self.task.create_task_state)(worlds, wrap_key_bits(key_bits))
        states = initial if current is None else tree_where(mask, initial, current)
        return states, jax.vmap(self.get_observation)(data, states)

    def _evaluate_step(
        self, previous_data: SensorData, data: SensorData, state: TaskState, key_bits: UInt32[Array, " 2"]
    ) -> JaxStepResult[TaskState]:
        state, reward, terminated, truncated, info = self.task.evaluate_step(
            self.get_world_state(previous_data), self.get_world_state(data), state, wrap_key_bits(key_bits)
        )
        return state, self.get_observation(data, state), reward, terminated, truncated, info


get_task_functions = functools.cache(BatchedTaskFunctions)


class NavigationSimulation:
    def __init__(self, task: NavigationTask, num_envs: int) -> None:
        configure_jax()
        self._task, self._num_envs, self.functions = task, num_envs, get_task_functions(task)
        self.physics = BatchedPhysics(self.functions.model, num_envs)
        hazard_count, gremlin_count = (task.object_counts.get(kind, 0) for kind in ("hazards", "gremlins"))
        self._hazards = np.zeros((num_envs, hazard_count, 2))
        self._gremlin_centers = np.zeros((num_envs, gremlin_count, 2))
        self._target_mocap_ids = [
            self.physics.model.body(f"target{index}").mocapid[0] for index in range(gremlin_count)
        ]
        self.task_states: TaskState | None = None
        self.read_sensor_data()  # the batch fills a field only in calls that follow its first access

    def reset(self, indices: Int[np.ndarray, " M"], rng: np.random.Generator) -> None:
        key_bits = draw_key_bits(rng, (self._num_envs,))
        with jax.enable_x64(True):
            layouts = self.functions.sample_layouts(key_bits)
            position, yaw, object_positions = jax.tree.map(lambda x: np.asarray(x)[indices], layouts)
            object_poses = {
                kind: np.dstack([positions, rng.uniform(0, 2 * np.pi, positions.shape[:2])])
                for kind, positions in object_positions.items()
            }
            self.set_layout(indices, np.column_stack([position, yaw]), object_poses)
            self.physics.batch.forward(indices)
            self._sensor_data = self.read_sensor_data()
            mask = np.isin(np.arange(self._num_envs), indices)
            self.task_states, obs = self.functions.reset_task_states(
                self._sensor_data, self.task_states, mask, key_bits
            )
        self.obs = np.asarray(obs)

    def set_layout(
        self,
        indices: Int[np.ndarray, " M"],
        robot_poses: Float[np.ndarray, "M 3"],
        object_poses: dict[str, Float[np.ndarray, "M objects 3"]],
    ) -> None:
        """Put the robot and the objects at rest in the given poses, each (x, y, yaw)."""
        model, batch = self.physics.model, self.physics.batch
        self.physics.reset(indices)

        def set_free_joint(address: int, poses: Float[np.ndarray, "M 3"]) -> None:
            batch.qpos[indices, address : address + 2] = poses[:, :2]
            batch.qpos[indices, address + 3 : address + 7] = _to_quaternions(poses)

        if self._task.robot == "Point":
            batch.qpos[indices, :3] = robot_poses
        else:
            set_free_joint(0, robot_poses)
        for kind, names in self.functions.body_names.items():
            for name, poses in zip(names, object_poses[kind].swapaxes(0, 1), strict=True):
                if kind in FREE_KINDS:
                    set_free_joint(model.joint(name).qposadr[0], poses)
                else:
                    batch.mocap_pos[indices, model.body(name).mocapid[0], :2] = poses[:, :2]
        if "hazards" in object_poses:
            self._hazards[indices] = object_poses["hazards"][..., :2]
        if (gremlins := object_poses.get("gremlins")) is not None:
            self._gremlin_centers[indices] = gremlins[..., :2]
            batch.mocap_pos[indices[:, None], self._target_mocap_ids, :2] = gremlins[..., :2]
            batch.mocap_quat[indices[:, None], self._target_mocap_ids] = _to_quaternions(gremlins)

    def step(self, actions: Float[np.ndarray, "N 2"], rng: np.random.Generator) -> Transition:
        self.step_physics(actions)
        previous_data, self._sensor_data = self._sensor_data, self.read_sensor_data()
        with jax.enable_x64(True):
            self.task_states, *results, info = self.functions.evaluate_steps(
                previous_data, self._sensor_data, self.task_states, draw_key_bits(rng, (self._num_envs,))
            )
        obs, reward, terminated, truncated = map(np.asarray, results)
        transition = reward, terminated, truncated, {name: np.asarray(x) for name, x in info.items()}
        self.obs, transition = self.physics.mask_diverged(self.obs, obs, transition)
        return transition

    def step_physics(self, actions: Float[np.ndarray, "N 2"]) -> None:
        """Apply `actions` for `FRAME_SKIP` substeps, and evaluate the sensors in the final state."""
        batch = self.physics.batch
        batch.ctrl = actions
        if not self._target_mocap_ids:
            with self.physics.record_failures():
                batch.step(nstep=FRAME_SKIP, stage=mujoco.mjtStage.mjSTAGE_ACC)
            return
        # The gremlins' targets move at every substep, so they are inputs of an open-loop rollout.
        times = batch.time[:, None] + self.physics.model.opt.timestep * np.arange(FRAME_SKIP)
        mocap_positions = np.repeat(batch.mocap_pos[:, None], FRAME_SKIP, axis=1)
        mocap_positions[:, :, self._target_mocap_ids] = self.compute_gremlin_targets(times)
        repeated_actions = np.repeat(actions[:, None], FRAME_SKIP, axis=1)
        controls = np.dstack([repeated_actions, mocap_positions.reshape(self._num_envs, FRAME_SKIP, -1)])
        with self.physics.record_failures():
            batch.rollout(FRAME_SKIP, controls, _ROLLOUT_CONTROL_SPEC, record=())
        with self.physics.record_failures():
            batch.forward()

    def compute_gremlin_targets(self, times: Float[np.ndarray, "N T"]) -> Float[np.ndarray, "N T gremlins 3"]:
        offsets = GREMLIN_ORBIT_RADIUS * np.stack([np.sin(times), np.cos(times)], axis=-1)
        planar = self._gremlin_centers[:, None] + offsets[:, :, None]
        return np.concatenate([planar, np.full((*planar.shape[:3], 1), GREMLIN_TARGET_HEIGHT)], axis=-1)

    def read_sensor_data(self) -> SensorData:
        batch = self.physics.batch
        return SensorData(batch.xpos.copy(), batch.qvel.copy(), batch.sensordata.copy(), self._hazards.copy())

    def render(self, index: int) -> Frame:
        model, qpos = self.physics.model, self.physics.batch.qpos[index]
        data, state = jax.tree.map(lambda x: np.asarray(x)[index], (self._sensor_data, self.task_states))
        object_yaws = {}
        for kind in self.functions.body_names.keys() & FREE_KINDS:
            addresses = np.array([model.joint(name).qposadr[0] for name in self.functions.body_names[kind]])
            # The twist about z. SciPy's Rotation would raise for a diverged state, which must still render.
            object_yaws[kind] = 2 * np.arctan2(qpos[addresses + 6], qpos[addresses + 3])
        return render_navigation(self._task, self.functions.get_world_state(data), state, object_yaws)


def _to_quaternions(poses: Float[np.ndarray, "... 3"]) -> Float[np.ndarray, "... 4"]:
    """Convert the yaw of each (x, y, yaw) pose to MuJoCo's (w, x, y, z)."""
    # SciPy's Rotation gives zeros of another sign, which would change the bytes of the Car's observations.
    yaws = poses[..., 2]
    return np.stack([np.cos(yaws / 2), 0 * yaws, 0 * yaws, np.sin(yaws / 2)], axis=-1)
