"""The built-in tasks by id. Listing them imports neither JAX, MuJoCo nor Gymnasium."""

# String annotations let `inspect.signature(sf.make)` work without importing Gymnasium.
from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING

from surefoot.constraints.limit import Limit, Limits
from surefoot.core.errors import BadInput, make_unknown_name_error

if TYPE_CHECKING:
    import gymnasium as gym

    from surefoot.envs.native_batch import NativeBatchEnv
    from surefoot.tasks.jax_batch import JaxTask

NAMESPACE = "surefoot/"
SAFETY_GYMNASIUM_COST_LIMIT = 25

type TaskFactory = Callable[[], JaxTask | NativeBatchEnv]


@dataclass(frozen=True)
class Task:
    summary: str
    cost_limit: float | None  # the default limit on the episode's total cost
    factories: dict[str, TaskFactory]  # by `physics`, "compiled" or "mujoco"; the first is the default

    @property
    def limits(self) -> Limits:
        return {"cost": Limit(self.cost_limit)} if self.cost_limit else {}

    @property
    def default_physics(self) -> str:
        return next(iter(self.factories))

    def build(self, physics: str | None = None) -> JaxTask | NativeBatchEnv:
        """Create the task: a `JaxTask` for "compiled" physics, and a `NativeBatchEnv` for "mujoco"."""
        if (physics := physics or self.default_physics) not in self.factories:
            raise make_unknown_name_error("physics for this task", physics, self.factories)
        if physics == "mujoco" and not importlib.util.find_spec("mujoco"):
            raise BadInput('This task needs MuJoCo. Install it with: pip install "surefoot[mujoco]"')
        return self.factories[physics]()


def _create_jax_navigation(robot: str, family: str, level: int) -> JaxTask:
    from surefoot.tasks.navigation.jax_backend import JaxNavigationTask

    return JaxNavigationTask(robot, family, level)


def _create_mujoco_navigation(robot: str, family: str, level: int) -> NativeBatchEnv:
    from surefoot.tasks.navigation.mujoco_backend import create_navigation_env

    return create_navigation_env(robot, family, level)


def _create_velocity(robot: str) -> NativeBatchEnv:
    from surefoot.tasks.locomotion.velocity import create_velocity_env

    return create_velocity_env(robot)


def _create_point_circle_gather(name: str) -> JaxTask:
    from surefoot.tasks.circle_gather.point import POINT_TASKS

    return POINT_TASKS[name]


def _create_legged_circle_gather(name: str) -> NativeBatchEnv:
    from surefoot.tasks.circle_gather.legged import create_legged_env

    return create_legged_env(name)


def _define_navigation_task(robot: str, family: str, level: int, summary: str) -> Task:
    factories: dict[str, TaskFactory] = {}
    if robot == "Point" and (family == "Circle" or (family == "Goal" and level < 2)):
        factories["compiled"] = functools.partial(_create_jax_navigation, robot, family, level)
    factories["mujoco"] = functools.partial(_create_mujoco_navigation, robot, family, level)
    return Task(summary, SAFETY_GYMNASIUM_COST_LIMIT if level else None, factories)


def _define_circle_gather_task(robot: str, family: str, limit: float) -> Task:
    summary = _CIRCLE_GATHER_SUMMARIES[family]
    if robot == "Point":
        return Task(summary, limit, {"compiled": functools.partial(_create_point_circle_gather, family)})
    return Task(summary, limit, {"mujoco": functools.partial(_create_legged_circle_gather, robot + family)})


# Each family's summary, followed by a suffix for each level.
_NAVIGATION_SUMMARIES = {
    "Goal": ("Reach one goal after another", "", ", avoiding hazards", ", avoiding hazards and vases"),
    "Button": ("Press the button that is lit", "", ", avoiding the rest", ", in a more crowded arena"),
    "Push": ("Push a box to a goal", "", ", avoiding hazards", ", avoiding hazards and pillars"),
    "Circle": ("Run around a circle", "", ", between two boundaries", ", inside a square"),
}
_CIRCLE_GATHER_SUMMARIES = {
    "Circle": "The CPO paper's run around a circle, in a narrow strip",
    "Gather": "The CPO paper's gathering of apples among bombs",
}
TASKS = {
    **{
        f"Safety{robot}{family}{level}-v0": _define_navigation_task(robot, family, level, summary + suffix)
        for robot in ("Point", "Car")
        for family, (summary, *suffixes) in _NAVIGATION_SUMMARIES.items()
        for level, suffix in enumerate(suffixes)
    },
    **{
        f"Safety{robot}Velocity-v1": Task(
            "Run forwards, within a speed",
            SAFETY_GYMNASIUM_COST_LIMIT,
            {"mujoco": functools.partial(_create_velocity, robot)},
        )
        for robot in ("Hopper", "HalfCheetah", "Walker2d", "Swimmer", "Ant", "Humanoid")
    },
    "PointCircle-v0": _define_circle_gather_task("Point", "Circle", limit=5),
    "PointGather-v0": _define_circle_gather_task("Point", "Gather", limit=0.1),
    "AntCircle-v0": _define_circle_gather_task("Ant", "Circle", limit=10),
    "HumanoidCircle-v0": _define_circle_gather_task("Humanoid", "Circle", limit=10),
    "AntGather-v0": _define_circle_gather_task("Ant", "Gather", limit=0.2),
}


def find_task(env: object) -> Task | None:
    """Return the built-in task that `env` names, with or without the namespace, or None."""
    return TASKS.get(env.removeprefix("surefoot:").removeprefix(NAMESPACE)) if isinstance(env, str) else None


def make(task_id: str, physics: str | None = None, render_mode: str | None = None) -> gym.Env:
    """Create a built-in task as a Gymnasium environment, with its cost in `info["cost"]`.

    Args:
        task_id: An id that `surefoot tasks` lists, such as "SafetyPointGoal1-v0".
        physics: "compiled" (JAX) or "mujoco". The default is "compiled" for the tasks that have it.
        render_mode: None or "rgb_array".
    """
    from surefoot.envs.gymnasium_wrappers import NativeBatchToEnv

    return NativeBatchToEnv(_create_native_batch_env(task_id, physics), render_mode)


def make_vector(
    task_id: str, num_envs: int, physics: str | None = None, render_mode: str | None = None
) -> gym.vector.VectorEnv:
    """Create a built-in task as a Gymnasium vector environment with next-step autoreset.

    Args:
        task_id: An id that `surefoot tasks` lists, such as "SafetyPointGoal1-v0".
        num_envs: The number of environments, which all step in one call.
        physics: "compiled" (JAX) or "mujoco". The default is "compiled" for the tasks that have it.
        render_mode: None or "rgb_array".
    """
    from surefoot.envs.gymnasium_wrappers import NativeBatchToVectorEnv

    return NativeBatchToVectorEnv(_create_native_batch_env(task_id, physics), num_envs, render_mode)


# Gymnasium reads this from an entry point, to offer "human" rendering.
make.metadata = {"render_modes": ["rgb_array"]}  # type: ignore[attr-defined]


def register(gymnasium: ModuleType) -> None:
    """Add every task to Gymnasium's registry, under `NAMESPACE`."""
    for task_id in TASKS:
        gymnasium.register(
            NAMESPACE + task_id,
            f"{__name__}:make",
            kwargs={"task_id": task_id},
            vector_entry_point=f"{__name__}:make_vector",
        )


def _create_native_batch_env(task_id: str, physics: str | None) -> NativeBatchEnv:
    from surefoot.envs.native_batch import NativeBatchEnv

    if not (task := find_task(task_id)):
        raise make_unknown_name_error("task", task_id, TASKS)
    if isinstance(env := task.build(physics), NativeBatchEnv):
        return env
    from surefoot.tasks.jax_batch import to_native_batch_env  # the Velocity tasks need no JAX

    return to_native_batch_env(env)
