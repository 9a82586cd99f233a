"""A simulator that raises, hangs or dies is rebuilt, and its failed episodes count as the worst case."""

import ctypes
import functools
import logging
import os
import sys
import threading

import pytest
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorWrapper

import surefoot as sf
from simulators import Calendar, Crashing, Flaky, idle, raise_error, sleep_forever
from surefoot.envs import watchdog

CRASHES = {"cost": sf.Limit(0.01, "probability")}


def certify_flaky(fail=None, failure_chance=0.005, **options):
    make = functools.partial(Flaky, fail, failure_chance)
    return sf.certify(idle, make, CRASHES, **{"stop_early": False} | options)


@pytest.mark.parametrize("workers", [0, 1])
def test_failed_episodes_count_as_the_worst_case(workers):
    """No episode crashes, and 4.9% of them fail."""
    certificate = certify_flaky(workers=workers)
    assert certificate.failed_episodes == pytest.approx(49, abs=25)
    assert certificate.verdict == "undecided" and certificate.costs["cost"].upper > 0.03


def test_training_finishes_on_a_simulator_that_sometimes_raises(caplog):
    run = sf.train(Flaky, {"cost": sf.Limit(0.2, "probability")}, steps=2000)
    assert run.metrics[-1]["steps"] >= 2000 and run.certificate.verdict == "met"
    assert "raised ArithmeticError: the solver diverged" in caplog.text


def test_a_failed_reset_counts_as_a_failed_episode():
    class FailsAtReset(Crashing):
        def reset(self, *, seed=None, options=None):
            if seed % 5 == 0:
                raise_error()
            return super().reset(seed=seed)

    certificate = sf.certify(idle, functools.partial(FailsAtReset, 0.0), CRASHES, stop_early=False)
    assert certificate.failed_episodes == pytest.approx(200, abs=50)


def test_a_rebuilt_simulator_goes_on_through_its_data():
    class FlakyCalendar(Calendar):
        step_count = 0

        def compute_cost(self, action):
            self.step_count += 1
            return raise_error() if self.step_count == 101 and is_evaluating else super().compute_cost(action)

    is_evaluating = False

    def act(obs):
        nonlocal is_evaluating
        is_evaluating = True
        return [0.0]

    # Each instance lasts 50 days. Had each started from day 0, the mean would be under 3.
    assert sf.certify(act, FlakyCalendar, {"cost": 5}, episodes=365).costs["cost"].mean > 9.5


def test_a_vector_environment_that_raises_is_rebuilt():
    make = lambda: VectorWrapper(SyncVectorEnv([Flaky] * 2))  # noqa: E731
    assert sf.certify(idle, make, CRASHES, stop_early=False).failed_episodes == pytest.approx(39, abs=28)


def test_a_ready_made_asynchronous_vector_environment_is_rebuilt():
    env = AsyncVectorEnv([functools.partial(Flaky, None, 0.0005)] * 2, context="forkserver")
    assert sf.certify(idle, env, CRASHES, episodes=200, stop_early=False).episodes == 200


@pytest.mark.parametrize(
    "can_construct", [lambda count, open_count: count % 5, lambda count, open_count: open_count < 4]
)
def test_a_constructor_that_sometimes_raises(can_construct):
    class Limited(Crashing):
        count = open_count = 0

        def __init__(self):
            Limited.count += 1
            if not can_construct(Limited.count, Limited.open_count):
                raise_error()
            Limited.open_count += 1
            super().__init__(0.0)

        def close(self):
            Limited.open_count -= 1

    assert sf.certify(idle, Limited, CRASHES).verdict == "met" and Limited.open_count == 0


def test_a_simulator_that_always_fails_is_an_error():
    with pytest.raises(sf.RunFailed, match=r"at step 1 .* the solver diverged. It failed 10 times in a row"):
        certify_flaky(failure_chance=1)


def test_an_error_in_a_cost_function_is_not_a_failure_of_the_simulator():
    with pytest.raises(sf.RunFailed, match="raised ZeroDivisionError"):
        sf.certify(idle, Crashing, {"ratio": 1}, cost=lambda step: {"ratio": 1 / (step.info["cost"] < 1)})


def test_sys_exit_in_a_step_is_an_error():
    with pytest.raises(sf.RunFailed, match=r"called sys.exit\(0\)"):
        certify_flaky(functools.partial(sys.exit, 0))


def spin_forever():
    while True:
        try:
            sum(range(1000))
        except Exception:  # as simulators do; the timeout must get past it
            continue


@pytest.mark.parametrize("hang", [sleep_forever, spin_forever])
def test_a_step_that_hangs_times_out(hang, caplog, monkeypatch):
    monkeypatch.setattr(watchdog, "WARNING_SECONDS", 0.05)
    with caplog.at_level(logging.WARNING):
        certificate = certify_flaky(hang, 0.001, step_timeout=0.4, workers=0, episodes=400)
    assert certificate.failed_episodes > 0
    assert "has not returned" in caplog.text and "step_timeout=0.4" in caplog.text


def test_a_step_times_out_outside_the_main_thread():
    results = []
    options = {"step_timeout": 0.2, "workers": 0, "episodes": 400}
    thread = threading.Thread(
        target=lambda: results.append(certify_flaky(spin_forever, 0.001, **options)), daemon=True
    )
    thread.start()
    thread.join(120)
    assert results[0].failed_episodes > 0


def fail_once_in_a_worker(fail, marker, parent_pid):
    if os.getpid() != parent_pid and not marker.exists():
        marker.touch()
        fail()
    raise_error()


def deadlock_in_native_code():
    mutex = ctypes.create_string_buffer(64)
    for _ in range(2):
        ctypes.CDLL(None).pthread_mutex_lock(mutex)


@pytest.mark.skipif(sys.platform != "linux", reason="it uses glibc's mutexes")
@pytest.mark.parametrize(
    ("fail", "options", "cause"),
    [
        (functools.partial(os._exit, 9), {"workers": 1}, "died with exit code 9"),
        (deadlock_in_native_code, {"step_timeout": 1.0}, "no result within step_timeout"),
    ],
)
def test_a_worker_that_dies_or_deadlocks_is_replaced(fail, options, cause, tmp_path, caplog):
    marker = tmp_path / "failed"
    certificate = certify_flaky(
        functools.partial(fail_once_in_a_worker, fail, marker, os.getpid()), 0.001, **options
    )
    assert marker.exists() and cause in caplog.text and certificate.episodes == 1000
