"""The navigation tasks on MuJoCo, against recordings of Safety-Gymnasium and the JAX backend."""

import numpy as np
import pytest

import surefoot as sf
from recordings import compute_errors
from small_runs import SMALL_RUN
from surefoot.tasks.navigation.mujoco_backend import get_task_functions
from surefoot.tasks.navigation.task import NavigationTask

# The maximum errors of the accelerometer and of the next position, at levels 1 and 2, that result from
# MuJoCo's own changes since version 2.3.3. Each has one significant digit.
MAX_ERRORS = {
    "PointGoal": ((1e-4, 0.03), (4e-6, 1e-6)),
    "PointButton": ((4, 2), (7e-4, 3e-4)),
    "PointPush": ((0.4, 0.6), (8e-5, 5e-5)),
    "PointCircle": ((9e-7, 8e-7), (2e-15, 1e-15)),
    "CarGoal": ((4e-5, 3e-3), (1e-6, 9e-6)),
    "CarButton": ((4, 4), (4e-4, 8e-4)),
    "CarPush": ((0.01, 0.4), (2e-5, 8e-5)),
    "CarCircle": ((7e-5, 6e-5), (4e-8, 2e-8)),
}


@pytest.mark.usefixtures("unoptimized_compilation")
@pytest.mark.parametrize("level", [1, 2])
@pytest.mark.parametrize("name", MAX_ERRORS)
def test_single_steps_match_recordings(cases, name, level):
    errors = compute_errors(cases / "recordings", f"Safety{name}{level}-v0")
    accelerometer_error, position_error = (by_level[level - 1] for by_level in MAX_ERRORS[name])
    assert not errors["flags"].any()
    assert errors["reward"].max() < 1e-13 and errors["observation"].max() < 1e-6
    assert np.median(errors["accelerometer"]) < 1e-6
    assert errors["accelerometer"].max() < 1.5 * accelerometer_error
    # A recording lacks the solver's warm start, which accounts for up to 1e-6 where there are contacts.
    assert errors["next position"].max() < 1.5 * position_error + (1e-6 if "Car" in name else 1e-14)
    assert errors["next objects"].max() < 0.045


def test_backends_agree_for_one_seed():
    envs = [sf.make("SafetyPointGoal1-v0", physics) for physics in ("compiled", "mujoco")]
    np.testing.assert_allclose(*(env.reset(seed=3)[0] for env in envs), atol=1e-4)
    for _ in range(30):
        # The action is saturated, so the yaw servo cannot chatter.
        actual, expected = (np.append(*env.step([1.0, 1.0])[:2]) for env in envs)
        np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_sleeping_does_not_change_first_vase_contact(monkeypatch):
    def record_first_contacts():
        envs, contacts = sf.make_vector("SafetyPointGoal2-v0", 48), {}
        envs.reset(seed=0)
        tree_asleep = envs.simulation.physics.batch.tree_asleep
        for step in range(200):
            obs, *_, info = envs.step(np.tile([1.0, 1.0 if step % 30 < 16 else -1.0], (48, 1)))
            for index in np.flatnonzero(info["cost_vases_contact"]):
                contacts.setdefault(index, [step, info["cost_vases_velocity"][index], *obs[index]])
        return contacts, (tree_asleep >= 0).mean()

    actual, asleep_fraction = record_first_contacts()
    assert asleep_fraction > 0.5
    monkeypatch.setattr(get_task_functions(NavigationTask("Point", "Goal", 2)).model.opt, "enableflags", 0)
    expected, asleep_fraction = record_first_contacts()
    assert asleep_fraction == 0 and len(actual) >= 3 and actual.keys() == expected.keys()
    np.testing.assert_allclose(list(actual.values()), list(expected.values()), atol=1e-4)


def test_each_cost_component_accepts_a_limit():
    limits = {"cost_hazards": 20, "cost_gremlins": 5, "cost_buttons": sf.Limit(0.01, "step"), "cost": 25}
    run = sf.train(
        "surefoot/SafetyPointButton1-v0", limits, evaluation_steps=1, max_episode_steps=100, **SMALL_RUN
    )
    costs = run.certificate.costs
    assert list(costs) == list(limits) and costs["cost"].mean >= costs["cost_gremlins"].mean
    assert run.certificate.method.count("betting") == 4
