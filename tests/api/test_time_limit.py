"""`time_limit=`, on a simulated clock that only the environment's steps advance."""

import itertools
import time
from types import SimpleNamespace

import pytest

import surefoot as sf
from small_runs import SMALL_SHAPE
from surefoot.envs.conformance import copies, period, sequence
from toy_envs import Bandit

LIMITS = {"cost": sf.Limit(0.5, bounds=(0, 1))}
OPTIONS = SMALL_SHAPE | {"workers": 0}
CLOCK = SimpleNamespace(seconds=0.0)


@pytest.fixture(autouse=True)
def simulate_clock(monkeypatch):
    CLOCK.seconds = 0.0
    monkeypatch.setattr(time, "perf_counter", lambda: CLOCK.seconds)
    # The conformance checks also stop by the clock. Time that passes at each reading ends those of resets.
    ticks = itertools.count()

    def read_clock():
        return CLOCK.seconds + 1e-3 * next(ticks)

    for module in (copies, period, sequence):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=read_clock, thread_time=read_clock))


class SlowBandit(Bandit):
    def step(self, action):
        CLOCK.seconds += 0.05
        return super().step(action)


def choose_slowly(obs):
    CLOCK.seconds += 0.1
    return 0


def test_run_ends_in_time_with_complete_schedules_and_resumes(tmp_path, capsys):
    run = sf.train(
        SlowBandit, LIMITS, time_limit="20m", baseline=choose_slowly, out=tmp_path, progress=True, **OPTIONS
    )
    assert (
        600 < CLOCK.seconds <= 1200 and run.certificate.verdict == "met" and run.comparison.better == "first"
    )
    step_sizes = [row["step_share"] for row in run.metrics]
    assert step_sizes[-1] < 0.25 * max(step_sizes)
    assert "Estimated time: " in capsys.readouterr().err
    assert sf.resume(tmp_path, env=SlowBandit).metrics == run.metrics
    CLOCK.seconds = 0.0
    compared = sf.resume(tmp_path, env=SlowBandit, baseline=lambda obs: 1)
    assert compared.metrics == run.metrics and compared.comparison.second.verdict == "violated"
    assert CLOCK.seconds <= 1200
    CLOCK.seconds = 0.0
    resumed = sf.resume(tmp_path, env=SlowBandit, baseline=choose_slowly, time_limit=600)
    assert CLOCK.seconds <= 600 and len(resumed.metrics) > len(run.metrics)


def test_cloning_a_slow_start_policy_fits_in_the_time_limit():
    def choose_very_slowly(obs):
        CLOCK.seconds += 2
        return 0

    run = sf.train(SlowBandit, LIMITS, time_limit="30m", start_policy=choose_very_slowly, **OPTIONS)
    assert CLOCK.seconds <= 1800 and run.certificate.verdict == "met"


def test_generous_limit_changes_nothing_and_the_estimate_is_close(capsys):
    unlimited = sf.train(SlowBandit, LIMITS, steps=4000, progress=True, **OPTIONS)
    output = capsys.readouterr().err
    assert "The simulator takes 50 ms a step, or 3.3 min" in output
    minutes = float(output.split("Estimated time: ")[1].split(" min")[0])
    assert 60 * minutes == pytest.approx(CLOCK.seconds, rel=0.1)
    assert (
        sf.train(SlowBandit, LIMITS, steps=4000, time_limit="1d", **OPTIONS).certificate
        == unlimited.certificate
    )


def test_evaluation_shrinks_where_its_minimum_does_not_fit():
    options = OPTIONS | {"env_kwargs": {"length": 100}}  # 30 episodes take 150 s
    limits = {"cost": sf.Limit(90, bounds=(0, 100))}
    run = sf.train(SlowBandit, limits, time_limit=450, **options)
    assert CLOCK.seconds <= 450 and 0 < run.certificate.episodes < 30 and not run.warnings
    (warning,) = sf.train(SlowBandit, limits, time_limit=10, **options).warnings
    assert "more than its time_limit of 10 s" in warning


@pytest.mark.parametrize("time_limit", [0, -1, "soon"])
def test_invalid_time_limit_is_refused(time_limit):
    with pytest.raises(sf.BadInput, match="time_limit"):
        sf.train(Bandit, time_limit=time_limit)
