"""Task ids, and the Gymnasium interfaces of the tasks."""

import copy
import subprocess
import sys

import gymnasium as gym
import jax
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import surefoot as sf
from surefoot.tasks.registry import TASKS

# Each navigation task on MuJoCo compiles three programs. This subset has each robot and each level of each
# family; `test_navigation_observation_matches_space` traces them all.
NAVIGATION_IDS = [
    f"Safety{name}-v0"
    for name in (
        "PointGoal0", "PointGoal1", "CarGoal2", "CarButton0", "PointButton1", "CarButton2",
        "PointPush0", "CarPush1", "PointPush2", "PointCircle0", "CarCircle1", "PointCircle2",
    )
]  # fmt: skip
ALL_NAVIGATION_IDS = [task_id for task_id in TASKS if task_id.startswith(("SafetyPoint", "SafetyCar"))]
OTHER_IDS = [task_id for task_id in TASKS if task_id not in ALL_NAVIGATION_IDS]


@pytest.mark.usefixtures("unoptimized_compilation")
@pytest.mark.filterwarnings("ignore:.*(infinity|normalized)")
@pytest.mark.parametrize("task_id", NAVIGATION_IDS + OTHER_IDS)
def test_task_passes_gymnasium_checks_and_renders(task_id):
    env = gym.make(f"surefoot/{task_id}", render_mode="rgb_array")
    check_env(env.unwrapped)
    env.reset(seed=0)
    first_frame = env.render()
    assert all("cost" in env.step(env.action_space.high)[4] for _ in range(12))
    assert (env.render() != first_frame).any()


@pytest.mark.parametrize("task_id", sorted(set(ALL_NAVIGATION_IDS) - set(NAVIGATION_IDS)))
def test_navigation_observation_matches_space(task_id):
    envs = gym.make_vec(f"surefoot/{task_id}", 1, physics="mujoco")
    functions, data = envs.simulation.functions, envs.simulation.read_sensor_data()
    key_bits = np.zeros((1, 2), np.uint32)
    states, obs = jax.eval_shape(functions.reset_task_states, data, None, np.ones(1, bool), key_bits)
    _, next_obs, *_, info = jax.eval_shape(functions.evaluate_steps, data, data, states, key_bits)
    assert obs.shape == next_obs.shape == envs.observation_space.shape
    assert info.keys() - {"goal_met"} == envs.cost_ranges.keys()


@pytest.mark.parametrize("task_id", ["PointGather-v0", "SafetyHopperVelocity-v1"])
def test_vector_env_uses_next_step_autoreset(task_id):
    envs = gym.make_vec(f"surefoot/{task_id}", 5)
    envs.reset(seed=0)
    envs.action_space.seed(0)
    steps = [envs.step(envs.action_space.sample()) for _ in range(80)]
    done = np.array([terminated | truncated for _, _, terminated, truncated, _ in steps])
    assert done.sum() >= 10 and all(envs.observation_space.contains(obs) for obs, *_ in steps)
    for was_done, (_, reward, _, _, info) in zip(done[:-1], steps[1:], strict=True):
        assert not reward[was_done].any() and (info["_cost"] == ~was_done).all()


def test_vector_env_applies_reset_mask():
    envs = sf.make_vector("SafetyHopperVelocity-v1", 2)
    before, after = envs.reset(seed=0)[0], envs.reset(options={"reset_mask": np.array([True, False])})[0]
    assert (before == after).all(axis=1).tolist() == [False, True]


def test_single_env_supports_deepcopy():
    env = sf.make("SafetyHopperVelocity-v1")
    np.testing.assert_array_equal(copy.deepcopy(env).reset(seed=1)[0], env.reset(seed=1)[0])


@pytest.mark.parametrize("modules", ["surefoot, gymnasium", "gymnasium, surefoot"])
def test_ids_are_registered_in_either_import_order_without_jax_or_mujoco(modules):
    code = f"""
import sys, {modules}
gymnasium.spec("surefoot/SafetyCarGoal1-v0")
from surefoot.tasks.registry import TASKS
assert all(task.default_physics and task.limits is not None for task in TASKS.values())
assert not {{"jax", "mujoco"}} & sys.modules.keys()"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_missing_mujoco_error_gives_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "mujoco", None)
    with pytest.raises(sf.BadInput, match=r"pip install .surefoot\[mujoco\]"):
        sf.train("SafetyHopperVelocity-v1")


def test_unknown_id_error_suggests_closest_match():
    with pytest.raises(sf.BadInput, match="Did you mean 'SafetyPointGoal1-v0'"):
        sf.make("SafetyPointGaol1-v0")
