"""Divergence handling and threading of MuJoCo batches."""

import mujoco
import numpy as np
import pytest

import surefoot as sf
from small_runs import SMALL_SHAPE
from surefoot.tasks.locomotion.velocity import VelocitySimulation
from surefoot.tasks.mujoco_batch import BatchedPhysics


@pytest.mark.usefixtures("unoptimized_compilation")
@pytest.mark.parametrize("task_id", ["SafetyHumanoidVelocity-v1", "SafetyCarButton1-v0", "AntGather-v0"])
def test_divergence_truncates_only_its_own_episode(task_id, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    reference_envs, envs = (sf.make_vector(task_id, 3) for _ in range(2))
    reference_envs.reset(seed=0)
    initial_obs, actions = envs.reset(seed=0)[0], np.zeros(envs.action_space.shape)
    envs.simulation.physics.batch.qvel[1, 0] = np.nan
    expected = reference_envs.step(actions)[0]
    obs, reward, _, truncated, info = envs.step(actions)
    np.testing.assert_array_equal(obs, [expected[0], initial_obs[1], expected[2]])
    assert truncated.tolist() == info["diverged"].tolist() == [False, True, False]
    assert np.isfinite(reward).all()
    envs.step(actions)
    obs, *_, info = envs.step(actions)
    assert np.isfinite(obs).all() and not info["diverged"].any()
    assert not list(tmp_path.iterdir())  # no MUJOCO_LOG.TXT


def test_training_counts_divergences_and_continues(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    original_step = VelocitySimulation.step

    def diverge_at_step_70(self, actions, rng):
        self.robots.qvel[self.robots.step_counts == 70, 0] = 1e30
        return original_step(self, actions, rng)

    monkeypatch.setattr(VelocitySimulation, "step", diverge_at_step_70)
    metrics = sf.train("SafetyHalfCheetahVelocity-v1", steps=4000, evaluation_steps=1, **SMALL_SHAPE).metrics
    assert sum(line["diverged"] for line in metrics) == sum(line["episodes"] for line in metrics) > 20
    assert all(line["status"] != "failed" for line in metrics)


def test_thread_count_is_limited_to_available_cores(monkeypatch):
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")
    assert BatchedPhysics(mujoco.MjModel.from_xml_string("<mujoco/>"), num_envs=8).batch.nthread == 1
