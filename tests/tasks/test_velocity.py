"""The Velocity tasks, against recordings of Safety-Gymnasium and in training."""

import numpy as np
import pytest

import surefoot as sf
from recordings import compute_errors

# The median and the maximum error of the next state that result from MuJoCo's changes since version 2.3.3.
STATE_ERRORS = {
    "Hopper": (9e-16, 5e-15),
    "HalfCheetah": (6e-15, 7e-13),
    "Walker2d": (1e-14, 2e-13),
    "Swimmer": (3e-16, 4e-15),
    "Ant": (4e-5, 0.3),
    "Humanoid": (7e-6, 4e-3),
}


@pytest.mark.parametrize("robot", STATE_ERRORS)
def test_single_steps_match_recordings(cases, robot):
    errors = compute_errors(cases / "recordings", f"Safety{robot}Velocity-v1")
    median_error, max_error = STATE_ERRORS[robot]
    assert not errors["flags"].any() and errors["observation"].max() < 1e-6
    assert np.median(errors["next state"]) < 1.5 * median_error + 1e-12
    assert errors["next state"].max() < 1.5 * max_error + 1e-12
    assert errors["reward"].max() < max_error + 1e-12 and np.median(errors["next observation"]) < 1e-4


def test_hopper_learns():
    run = sf.train(
        "SafetyHopperVelocity-v1", algorithm=sf.CPO(replay=False), steps=50_000, evaluation_steps=1
    )
    assert run.metrics[-1]["return"] > 4 * run.metrics[0]["return"]


def test_certify_with_controller_and_cost_function():
    certificate = sf.certify(
        lambda obs: np.zeros(3),
        "SafetyHopperVelocity-v1",
        {"pitch": 1e6},
        episodes=40,
        cost=lambda step: {"pitch": abs(step.obs[1])},
    )
    assert certificate.verdict == "met" and 50 < certificate.return_.mean < 400
