import csv

import numpy as np
import pytest

import surefoot as sf
from surefoot.core.trajectory import EpisodeStatistics
from surefoot.storage import metrics_log
from surefoot.storage.metrics_log import MetricsLog, read_max_costs

LIMITS = {"wear": sf.Limit(1.0), "output": sf.Limit(0.0, "step", at_least=True)}
INTERVAL_BYTES, EPISODES_PER_UPDATE, UPDATE_COUNT = 100_000, 1000, 100


@pytest.fixture(autouse=True)
def use_small_interval(monkeypatch):
    monkeypatch.setattr(metrics_log, "SAMPLING_INTERVAL_BYTES", INTERVAL_BYTES)


def create_episodes(update):
    rng, indices = np.random.default_rng([1, update]), np.arange(EPISODES_PER_UPDATE)
    values, flags = rng.normal(size=(len(indices), 3)), np.zeros(len(indices), bool)
    return EpisodeStatistics(values, rng.integers(1, 4, len(indices)), indices % 10, flags, flags)


def write_log(directory, start=0, stop=UPDATE_COUNT, **options):
    log = MetricsLog(directory, LIMITS, (), start, **options)
    for update in range(start + 1, stop + 1):
        log.log_update({"update": update}, create_episodes(update))
    return (directory / "episodes.csv").read_text()


def read_column(text, name):
    return np.array([int(row[name]) for row in csv.DictReader(text.splitlines())])


def test_large_episode_log_is_a_uniform_sample_with_the_worst_costs(tmp_path, caplog):
    text = write_log(tmp_path)
    assert len(text) < 3 * INTERVAL_BYTES  # every episode would take 7 MB
    row_counts = np.bincount(read_column(text, "update"))[1:]
    assert row_counts[:2].tolist() == [EPISODES_PER_UPDATE] * 2
    assert 100 <= row_counts[2] <= 102 and 10 <= row_counts[-1] <= 12
    assert caplog.text.count("From update 3,") == 1
    # Every tenth episode would always be of the same environment.
    env_counts = np.bincount(read_column(text, "env")[2 * EPISODES_PER_UPDATE :])
    assert env_counts == pytest.approx(np.full(10, env_counts.mean()), rel=0.3)
    episodes = list(map(create_episodes, range(1, UPDATE_COUNT + 1)))
    assert read_max_costs(tmp_path, LIMITS) == [
        max(x.values[:, 1].max() for x in episodes),
        -min((x.values[:, 2] / x.lengths).min() for x in episodes),
    ]


@pytest.mark.parametrize("checkpoint_update", [1, 2, 30])
def test_sampled_episode_log_is_identical_after_resume(tmp_path, checkpoint_update):
    expected = write_log(tmp_path)
    assert write_log(tmp_path, start=checkpoint_update) == expected


def test_one_update_writes_a_bounded_number_of_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(metrics_log, "MAX_ROWS_PER_UPDATE", 50)
    assert 50 <= len(read_column(write_log(tmp_path, stop=1), "update")) <= 52


def test_log_all_episodes(tmp_path, caplog):
    text = write_log(tmp_path, stop=5, log_all_episodes=True)
    assert len(read_column(text, "update")) == 5 * EPISODES_PER_UPDATE
    assert not caplog.text
