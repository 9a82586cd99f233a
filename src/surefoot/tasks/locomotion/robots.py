"""Gymnasium's six locomotion robots, adjusted to match MuJoCo 2.3.3, which Safety-Gymnasium uses."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from importlib import resources

import mujoco
import numpy as np
from gymnasium import spaces
from jaxtyping import Bool, Float, Int
from scipy.spatial.transform import Rotation

from surefoot.tasks.locomotion.rendering import render_robot
from surefoot.tasks.mujoco_batch import BatchedPhysics
from surefoot.tasks.rendering import Frame

type Qpos = Float[np.ndarray, "N nq"]
type Qvel = Float[np.ndarray, "N nv"]


@dataclass(frozen=True, kw_only=True)
class RobotSpec:
    """The parameters of Gymnasium's v4 environment for one robot."""

    asset_name: str
    frame_skip: int  # physics substeps per environment step
    reset_noise_scale: float
    gaussian_velocity_noise: bool = False  # otherwise uniform, like the noise of qpos
    is_healthy: Callable[[Qpos, Qvel], Bool[np.ndarray, " N"]] | None = None  # None: never terminates

    @functools.cached_property
    def model(self) -> mujoco.MjModel:
        return _load_model(self.asset_name)

    @functools.cached_property
    def step_duration(self) -> float:
        return self.model.opt.timestep * self.frame_skip

    @property
    def is_humanoid(self) -> bool:
        return self.asset_name == "humanoid"

    @property
    def action_space(self) -> spaces.Box:
        return spaces.Box(*self.model.actuator_ctrlrange.T.astype(np.float32))


def _is_hopper_healthy(qpos: Qpos, qvel: Qvel) -> Bool[np.ndarray, " N"]:
    height, pitch = qpos[:, 1], qpos[:, 2]
    is_bounded = (np.abs(qpos[:, 2:]).max(axis=1) < 100) & (np.abs(qvel).max(axis=1) < 100)
    return (height > 0.7) & (np.abs(pitch) < 0.2) & is_bounded


def _is_walker_healthy(qpos: Qpos, qvel: Qvel) -> Bool[np.ndarray, " N"]:
    height, pitch = qpos[:, 1], qpos[:, 2]
    return (height > 0.8) & (height < 2) & (np.abs(pitch) < 1)


def _is_ant_healthy(qpos: Qpos, qvel: Qvel) -> Bool[np.ndarray, " N"]:
    height = qpos[:, 2]
    return (height >= 0.2) & (height <= 1)


def _is_humanoid_healthy(qpos: Qpos, qvel: Qvel) -> Bool[np.ndarray, " N"]:
    height = qpos[:, 2]
    return (height > 1) & (height < 2)


ROBOTS = {
    "Hopper": RobotSpec(
        asset_name="hopper", frame_skip=4, reset_noise_scale=0.005, is_healthy=_is_hopper_healthy
    ),
    "HalfCheetah": RobotSpec(
        asset_name="half_cheetah", frame_skip=5, reset_noise_scale=0.1, gaussian_velocity_noise=True
    ),
    "Walker2d": RobotSpec(
        asset_name="walker2d", frame_skip=4, reset_noise_scale=0.005, is_healthy=_is_walker_healthy
    ),
    "Swimmer": RobotSpec(asset_name="swimmer", frame_skip=4, reset_noise_scale=0.1),
    "Ant": RobotSpec(
        asset_name="ant",
        frame_skip=5,
        reset_noise_scale=0.1,
        gaussian_velocity_noise=True,
        is_healthy=_is_ant_healthy,
    ),
    "Humanoid": RobotSpec(
        asset_name="humanoid", frame_skip=5, reset_noise_scale=0.01, is_healthy=_is_humanoid_healthy
    ),
}


@functools.cache
def _load_model(asset_name: str) -> mujoco.MjModel:
    path = resources.files("gymnasium") / "envs/mujoco/assets" / f"{asset_name}.xml"
    spec = mujoco.MjSpec.from_file(str(path))
    for geom in spec.geoms:
        geom.margin /= 2  # MuJoCo 4 adds two geoms' margins, where 2.3.3 took their maximum
    if asset_name == "humanoid":  # MuJoCo computes cfrc_ext only if a sensor needs it
        site = spec.body("torso").add_site(name="contact_forces")
        spec.add_sensor(
            type=mujoco.mjtSensor.mjSENS_FORCE, objtype=mujoco.mjtObj.mjOBJ_SITE, objname=site.name
        )
    # The compiler option settotalmass is deprecated, and warns.
    total_mass, spec.compiler.settotalmass = spec.compiler.settotalmass, -1
    model = spec.compile()
    if total_mass > 0:
        mujoco.mj_setTotalmass(model, total_mass)
        mujoco.mj_setConst(model, mujoco.MjData(model))
    return model


class RobotBatch:
    """`num_envs` simulations of one robot. `qpos` and `qvel` are views of MuJoCo's state."""

    def __init__(self, spec: RobotSpec, num_envs: int) -> None:
        self.spec, self.physics = spec, BatchedPhysics(spec.model, num_envs)
        self.batch = self.physics.batch
        self.qpos, self.qvel, self._ctrl = self.batch.qpos, self.batch.qvel, self.batch.ctrl
        self.step_counts = np.zeros(num_envs, int)
        self._has_free_joint = spec.model.nq > spec.model.nv
        if spec.is_humanoid:
            for field in ("xipos", "qacc", "cinert", "cvel", "qfrc_actuator", "cfrc_ext"):
                self.batch.bind(field)
        elif self._has_free_joint:
            self.batch.bind("xpos")

    def get_tracked_position(self) -> Float[np.ndarray, "N 2"]:
        """Return the point whose velocity is rewarded: the center of mass, the torso or the root joints.

        As in Safety-Gymnasium, the Ant's and the Humanoid's are those of the last RK4 stage.
        """
        if self.spec.is_humanoid:
            masses = self.spec.model.body_mass
            return (masses @ self.batch.xipos)[:, :2] / masses.sum()
        return (self.batch.xpos[:, 1, :2] if self._has_free_joint else self.qpos[:, :2]).copy()

    def reset(self, indices: Int[np.ndarray, " M"], rng: np.random.Generator) -> None:
        model, scale = self.spec.model, self.spec.reset_noise_scale
        qpos = model.qpos0 + rng.uniform(-scale, scale, (len(indices), model.nq))
        self.physics.reset(indices)
        if self.spec.gaussian_velocity_noise:
            self.qvel[indices] = rng.normal(0, scale, (len(indices), model.nv))
        else:
            self.qvel[indices] = rng.uniform(-scale, scale, (len(indices), model.nv))
        self.qpos[indices], self.step_counts[indices] = qpos, 0
        if self._has_free_joint:  # MuJoCo 2.3.3 normalized the root quaternion in place
            self.qpos[indices, 3:7] /= np.linalg.norm(qpos[:, 3:7], axis=1, keepdims=True)
            self.batch.forward(indices)

    def step(self, actions: Float[np.ndarray, "N A"]) -> Float[np.ndarray, "N 2"]:
        """Apply `actions` for one environment step, and return the tracked point's mean velocity."""
        previous_position = self.get_tracked_position()
        self._ctrl[:] = actions
        with self.physics.record_failures():
            self.batch.step(nstep=self.spec.frame_skip - self.spec.is_humanoid)
        if self.spec.is_humanoid:  # it observes cfrc_ext of the last substep's last RK4 stage
            with self.physics.record_failures():
                self.physics.step_rk4(_integrate_position)
        self.step_counts += 1
        return (self.get_tracked_position() - previous_position) / self.spec.step_duration

    def is_unhealthy(self) -> Bool[np.ndarray, " N"]:
        if self.spec.is_healthy is None:
            return np.zeros(len(self.step_counts), bool)
        return ~self.spec.is_healthy(self.qpos, self.qvel)

    def render(self, index: int) -> Frame:
        data = self.batch.get_data(index)
        mujoco.mj_kinematics(self.spec.model, data)
        return render_robot(self.spec.model, data, top_view=self.spec.asset_name == "swimmer")


def _integrate_position(qpos: Qpos, displacement: Qvel) -> Qpos:
    """A batched `mj_integratePos` for a free joint followed by hinges."""
    # A diverged simulation gets a placeholder rotation, as Rotation would raise for the whole batch.
    increment = Rotation.from_rotvec(np.nan_to_num(displacement[:, 3:6], posinf=0, neginf=0))
    quaternions = np.where(np.abs(qpos[:, 3:7]).sum(axis=1, keepdims=True) > 0, qpos[:, 3:7], 1)
    quaternions = (Rotation.from_quat(quaternions, scalar_first=True) * increment).as_quat(scalar_first=True)
    return np.hstack([qpos[:, :3] + displacement[:, :3], quaternions, qpos[:, 7:] + displacement[:, 6:]])
