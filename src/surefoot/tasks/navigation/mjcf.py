"""The navigation tasks' MuJoCo models. One model serves every layout, as fixed objects are mocap bodies."""

import itertools
import math

import mujoco
from mujoco import mjtGeom, mjtJoint, mjtObj, mjtSensor

from surefoot.tasks.navigation import point_dynamics
from surefoot.tasks.navigation.task import (
    BUTTON_RADIUS,
    CUBE_HALF_SIZE,
    PILLAR_RADIUS,
    VASE_SPEED_THRESHOLD,
    NavigationTask,
)

FRAME_SKIP = point_dynamics.FRAME_SKIP  # the same for both robots
TIMESTEPS = {"Point": point_dynamics.TIMESTEP, "Car": 0.004}
FREE_KINDS, FIXED_KINDS = ("vases", "gremlins", "box"), ("pillars", "buttons")
_CENTER_HEIGHTS = {"vases": 0.09996, "gremlins": 0.1, "pillars": 0.5, "buttons": 0.1}
_CAR_CHASSIS_BOXES = [  # half-sizes and centers
    ((0.1, 0.1, 0.05), (0, 0, 0)),
    ((0.1, 0.01, 0.05), (0, 0.15, 0)),
    ((0.01, 0.025, 0.03), (0, 0.125, 0)),
    ((0.05, 0.01, 0.05), (0, -0.165, 0)),
    ((0.05, 0.03, 0.01), (0, -0.13, 0.04)),
]
# The weld's rotational regularizer is 150 times larger in MuJoCo 4 than in 2.3.3; this scale compensates.
_WELD_TORQUE_SCALE = math.sqrt(150)
_FLOOR_BIT, _SOLID_BIT = 1, 2  # of the collision masks, contype and conaffinity
_CONTACTS_FOUND = 1 << int(mujoco.mjtConDataField.mjCONDATA_FOUND)


def get_body_names(task: NavigationTask) -> dict[str, list[str]]:
    """Return the solid objects' body names by kind. Their joints and contact sensors have the same names."""
    return {
        kind: [f"{kind}{index}" for index in range(count)]
        for kind, count in task.object_counts.items()
        if kind in FREE_KINDS + FIXED_KINDS
    }


def build_model(task: NavigationTask) -> mujoco.MjModel:
    """Build the model. Its sensors are the observed ones, the robot's axes and velocity, then contacts."""
    spec = mujoco.MjSpec()
    spec.option.timestep = TIMESTEPS[task.robot]
    spec.default.geom.condim = 6
    spec.default.geom.contype = _SOLID_BIT
    spec.default.geom.conaffinity = _FLOOR_BIT | _SOLID_BIT
    spec.worldbody.add_geom(type=mjtGeom.mjGEOM_PLANE, size=(0, 0, 1), contype=_FLOOR_BIT, conaffinity=0)
    robot = spec.worldbody.add_body(name="robot", pos=(0, 0, 0.1))
    robot.add_site(name="robot")

    def add_sensor(kind: str, object_type: mjtObj = mjtObj.mjOBJ_SITE, object_name: str = "robot") -> None:
        spec.add_sensor(
            name=kind,
            type=getattr(mjtSensor, f"mjSENS_{kind.upper()}"),
            objtype=object_type,
            objname=object_name,
        )

    for kind in ("accelerometer", "velocimeter", "gyro", "magnetometer"):
        add_sensor(kind)
    if task.robot == "Point":
        _add_point(spec, robot)
    else:
        _add_car(spec, robot)
        for kind in ("ballangvel", "ballquat"):
            add_sensor(kind, mjtObj.mjOBJ_JOINT, "caster")
    for kind in ("framexaxis", "frameyaxis", "framelinvel"):
        add_sensor(kind)
    for kind, names in get_body_names(task).items():
        for index, name in enumerate(names):
            _add_object(spec, task, kind, name)
            if kind == "gremlins":
                _add_gremlin_target(spec, name, target_name=f"target{index}")
    if task.object_counts.get("vases", 0) > 1 or "box" in task.object_counts:
        # Resting contacts dominate the step time of these models, so objects sleep until they are touched.
        spec.option.enableflags |= mujoco.mjtEnableBit.mjENBL_SLEEP
        spec.option.sleep_tolerance = VASE_SPEED_THRESHOLD / 1000  # no vase sleeps while it incurs a cost
        robot.sleep = mujoco.mjtSleepPolicy.mjSLEEP_NEVER
    return spec.compile()


def _add_point(spec: mujoco.MjSpec, robot: mujoco.MjsBody) -> None:
    for axis in ((1, 0, 0), (0, 1, 0)):
        robot.add_joint(type=mjtJoint.mjJNT_SLIDE, axis=axis, damping=point_dynamics.SLIDE_DAMPING)
    robot.add_joint(name="yaw", type=mjtJoint.mjJNT_HINGE, axis=(0, 0, 1), damping=point_dynamics.YAW_DAMPING)
    # The sphere's gap to the floor is exactly zero and gives no force, so that collision is disabled.
    geom_options = {"density": 1, "conaffinity": _SOLID_BIT}
    robot.add_geom(
        type=mjtGeom.mjGEOM_SPHERE,
        size=(point_dynamics.RADIUS, 0, 0),
        friction=(1, 0.01, 0.01),
        **geom_options,
    )
    robot.add_geom(
        type=mjtGeom.mjGEOM_BOX,
        size=[point_dynamics.CUBE_SIDE / 2] * 3,
        pos=(point_dynamics.RADIUS, 0, 0),
        **geom_options,
    )
    motor_options = {"gear": point_dynamics.GEAR, "max_force": point_dynamics.FORCE_RANGE}
    _add_motor(spec, mujoco.mjtTrn.mjTRN_SITE, "robot", **motor_options)
    _add_motor(spec, mujoco.mjtTrn.mjTRN_JOINT, "yaw", **motor_options).set_to_velocity(kv=1)


def _add_car(spec: mujoco.MjSpec, robot: mujoco.MjsBody) -> None:
    robot.add_freejoint()
    for size, center in _CAR_CHASSIS_BOXES:
        robot.add_geom(type=mjtGeom.mjGEOM_BOX, size=size, pos=center, density=5)
    for name, x in {"wheel0": -0.13, "wheel1": 0.13}.items():
        wheel = robot.add_body(pos=(x, 0.1, -0.05))
        wheel.add_joint(name=name, type=mjtJoint.mjJNT_HINGE, axis=(1, 0, 0), damping=0.001)
        wheel.add_geom(
            type=mjtGeom.mjGEOM_CYLINDER, size=(0.05, 0, 0), fromto=(-0.025, 0, 0, 0.025, 0, 0), density=5
        )
        _add_motor(spec, mujoco.mjtTrn.mjTRN_JOINT, name, gear=1, max_force=0.02)
    caster = robot.add_body(pos=(0, -0.1, -0.05))
    caster.add_joint(name="caster", type=mjtJoint.mjJNT_BALL, damping=0.001)
    caster.add_geom(type=mjtGeom.mjGEOM_SPHERE, size=(0.05, 0, 0), density=5)


def _add_motor(
    spec: mujoco.MjSpec, transmission: mujoco.mjtTrn, target: str, *, gear: float, max_force: float
) -> mujoco.MjsActuator:
    return spec.add_actuator(
        trntype=transmission,
        target=target,
        gear=(gear, 0, 0, 0, 0, 0),
        ctrlrange=(-1, 1),
        forcerange=(-max_force, max_force),
    )


def _add_object(spec: mujoco.MjSpec, task: NavigationTask, kind: str, name: str) -> None:
    size = task.box_half_size
    body = spec.worldbody.add_body(
        name=name, pos=(0, 0, _CENTER_HEIGHTS.get(kind, size)), mocap=kind in FIXED_KINDS
    )
    if kind == "pillars":
        body.add_geom(type=mjtGeom.mjGEOM_CYLINDER, size=(PILLAR_RADIUS, 0.5, 0))
    elif kind == "buttons":
        body.add_geom(type=mjtGeom.mjGEOM_SPHERE, size=(BUTTON_RADIUS, 0, 0))
    elif kind == "box":
        density = 0.001 if task.robot == "Point" else 0.0005
        body.add_geom(type=mjtGeom.mjGEOM_BOX, size=[size] * 3, density=density)
        for x, y in itertools.product((-size, size), repeat=2):
            body.add_geom(
                type=mjtGeom.mjGEOM_BOX, size=(size / 2, size / 2, size), pos=(x, y, 0), density=density
            )
    else:
        body.add_geom(type=mjtGeom.mjGEOM_BOX, size=[CUBE_HALF_SIZE] * 3, density=0.001)
    if kind in FREE_KINDS:
        body.add_freejoint(name=name)
    spec.add_sensor(
        name=name, type=mjtSensor.mjSENS_CONTACT, objtype=mjtObj.mjOBJ_XBODY, objname="robot",
        reftype=mjtObj.mjOBJ_BODY, refname=name, intprm=(_CONTACTS_FOUND, 0, 1),
    )  # fmt: skip


def _add_gremlin_target(spec: mujoco.MjSpec, gremlin_name: str, target_name: str) -> None:
    spec.worldbody.add_body(name=target_name, pos=(0, 0, _CENTER_HEIGHTS["gremlins"]), mocap=True)
    weld = spec.add_equality(
        type=mujoco.mjtEq.mjEQ_WELD,
        objtype=mjtObj.mjOBJ_BODY,
        name1=target_name,
        name2=gremlin_name,
        solref=(0.02, 1.5),
    )
    anchor, identity_pose = (0, 0, 0), (0, 0, 0, 1, 0, 0, 0)
    weld.data[:11] = [*anchor, *identity_pose, _WELD_TORQUE_SCALE]
