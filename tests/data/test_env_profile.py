from types import SimpleNamespace

import pytest

from surefoot.data import env_profile


@pytest.mark.parametrize(
    ("waits", "expected"),
    [([0.0] * 99 + [500.0], (1.0, 1.0)), ([3.0] * 100, (4.0, 0.25))],
    ids=["preempted once", "waits at every step"],
)
def test_step_timing_excludes_preemption(monkeypatch, waits, expected):
    clocks = {"cpu": 0.0, "wall": 0.0}
    fake_time = SimpleNamespace(thread_time=lambda: clocks["cpu"], perf_counter=lambda: clocks["wall"])
    monkeypatch.setattr(env_profile, "time", fake_time)
    timer = env_profile._StepTimer()
    step = timer.wrap(lambda wait: clocks.update(cpu=clocks["cpu"] + 1, wall=clocks["wall"] + 1 + wait))
    for wait in waits:
        step(wait)
    assert timer.get_timing() == pytest.approx(expected)
