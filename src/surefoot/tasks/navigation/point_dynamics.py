"""The dynamics of Safety-Gymnasium's Point robot: a sphere with a cube in front, in free planar motion.

The cube shifts the center of mass ahead of the origin, which couples lateral motion with yaw. In the body
frame the mass matrix M is constant, so each substep's linear solve has a closed form.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from surefoot.core.stored_keys import stored_as
from surefoot.jax_utils.arrays import get_unroll_factor

type Scalar = Float[Array, ""]

TIMESTEP, FRAME_SKIP = 0.002, 10  # the duration of a substep, and the substeps per environment step
RADIUS, CUBE_SIDE = 0.1, 0.1  # the cube's center is on the sphere's surface; both have density 1
_SPHERE_MASS, _CUBE_MASS = 4 / 3 * math.pi * RADIUS**3, CUBE_SIDE**3
MASS, FIRST_MOMENT = _SPHERE_MASS + _CUBE_MASS, _CUBE_MASS * RADIUS
INERTIA = 2 / 5 * _SPHERE_MASS * RADIUS**2 + _CUBE_MASS * (CUBE_SIDE**2 / 6 + RADIUS**2)
SLIDE_DAMPING, YAW_DAMPING = 0.01, 0.005
GEAR, FORCE_RANGE = 0.3, 0.05
GRAVITY, MAGNETIC_FIELD_Y = 9.81, -0.5


@stored_as(
    x="x",
    y="y",
    cos_yaw="cos",
    sin_yaw="sin",
    forward_velocity="forward",
    lateral_velocity="sideways",
    yaw_rate="spin",
)
class PointState(NamedTuple):
    """The pose in the world frame, and the velocity in the body frame."""

    x: Scalar
    y: Scalar
    cos_yaw: Scalar
    sin_yaw: Scalar
    forward_velocity: Scalar
    lateral_velocity: Scalar
    yaw_rate: Scalar

    @property
    def position(self) -> Float[Array, " 2"]:
        return jnp.stack([self.x, self.y])

    @property
    def world_velocity(self) -> tuple[Scalar, Scalar]:
        return rotate_vector(self.forward_velocity, self.lateral_velocity, self.cos_yaw, self.sin_yaw)


def rotate_vector(x: Scalar, y: Scalar, cos: Scalar, sin: Scalar) -> tuple[Scalar, Scalar]:
    return cos * x - sin * y, sin * x + cos * y


def create_state_at_rest(position: Float[Array, " 2"], yaw: Scalar) -> PointState:
    zero = jnp.zeros_like(yaw)
    return PointState(position[0], position[1], jnp.cos(yaw), jnp.sin(yaw), zero, zero, zero)


def step_robot(robot: PointState, action: Float[Array, " 2"]) -> PointState:
    """Apply `action` for `FRAME_SKIP` substeps."""
    robot = jax.lax.fori_loop(
        0,
        FRAME_SKIP,
        lambda _, state: _integrate_substep(state, action),
        robot,
        unroll=get_unroll_factor(FRAME_SKIP),
    )
    # One Newton iteration for the inverse square root renormalizes (cos, sin), so rounding cannot accumulate.
    inverse_norm = 1.5 - 0.5 * (robot.cos_yaw**2 + robot.sin_yaw**2)
    return robot._replace(cos_yaw=robot.cos_yaw * inverse_norm, sin_yaw=robot.sin_yaw * inverse_norm)


def read_sensors(robot: PointState, action: Float[Array, " 2"]) -> Float[Array, " 12"]:
    """Return the accelerometer, velocimeter, gyroscope and magnetometer, with `action` still applied."""
    forward_acceleration, lateral_acceleration, _ = _compute_accelerations(robot, action, implicit_step=0.0)
    zero = jnp.zeros_like(forward_acceleration)
    accelerometer = [forward_acceleration, lateral_acceleration, zero + GRAVITY]
    velocimeter = [robot.forward_velocity, robot.lateral_velocity, zero]
    gyroscope = [zero, zero, robot.yaw_rate]
    magnetometer = [MAGNETIC_FIELD_Y * robot.sin_yaw, MAGNETIC_FIELD_Y * robot.cos_yaw, zero]
    return jnp.stack(accelerometer + velocimeter + gyroscope + magnetometer)


def _compute_accelerations(
    robot: PointState, action: Float[Array, " 2"], implicit_step: float
) -> tuple[Scalar, Scalar, Scalar]:
    """Return the forward, lateral and angular accelerations (M + h·D)⁻¹f.

    D is the joint damping, f the generalized force in the body frame, and h = `implicit_step`.
    """
    thrust = GEAR * jnp.clip(action[0], -FORCE_RANGE, FORCE_RANGE)
    servo_torque = GEAR * jnp.clip(
        jnp.clip(action[1], -1, 1) - GEAR * robot.yaw_rate, -FORCE_RANGE, FORCE_RANGE
    )
    forward_force = thrust + FIRST_MOMENT * robot.yaw_rate**2 - SLIDE_DAMPING * robot.forward_velocity
    lateral_force = -SLIDE_DAMPING * robot.lateral_velocity
    torque = servo_torque - YAW_DAMPING * robot.yaw_rate
    mass = MASS + implicit_step * SLIDE_DAMPING
    inertia = INERTIA + implicit_step * YAW_DAMPING
    inverse_determinant = 1 / (mass * inertia - FIRST_MOMENT**2)
    return (
        forward_force * (1 / mass),
        (inertia * lateral_force - FIRST_MOMENT * torque) * inverse_determinant,
        (mass * torque - FIRST_MOMENT * lateral_force) * inverse_determinant,
    )


def _integrate_substep(robot: PointState, action: Float[Array, " 2"]) -> PointState:
    """Semi-implicit Euler with implicit joint damping, which is MuJoCo's default integrator."""
    forward, lateral, angular = _compute_accelerations(robot, action, implicit_step=TIMESTEP)
    forward_velocity = robot.forward_velocity + TIMESTEP * forward
    lateral_velocity = robot.lateral_velocity + TIMESTEP * lateral
    yaw_rate = robot.yaw_rate + TIMESTEP * angular
    velocity_x, velocity_y = rotate_vector(forward_velocity, lateral_velocity, robot.cos_yaw, robot.sin_yaw)
    # A substep rotates by less than 0.01 rad, where these Taylor series are accurate to 1e-12.
    angle = TIMESTEP * yaw_rate
    cos, sin = 1 - angle**2 * (1 / 2 - angle**2 * (1 / 24)), angle * (1 - angle**2 * (1 / 6))
    return PointState(
        robot.x + TIMESTEP * velocity_x,
        robot.y + TIMESTEP * velocity_y,
        *rotate_vector(robot.cos_yaw, robot.sin_yaw, cos, sin),
        *rotate_vector(forward_velocity, lateral_velocity, cos, -sin),
        yaw_rate,
    )
