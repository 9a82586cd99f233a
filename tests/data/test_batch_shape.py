"""The batch shape follows the rules of docs/settings.md."""

import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

import surefoot as sf
from surefoot.core.observation_spec import ObservationSpec
from surefoot.core.run_config import RunConfig
from surefoot.data.batch_shape import ACCELERATOR_BATCHING, plan_batches, plan_evaluation
from surefoot.data.staggering import count_groups
from surefoot.envs.factory import BatchingTraits

CPU = BatchingTraits(max_env_count=1024)
SMALL = ObservationSpec.from_space(spaces.Box(0, 1, (8,)))
LARGE = ObservationSpec.from_space(spaces.Box(0, 1, (50_000,)))


def plan(length=None, is_fixed=False, num_envs=None, batching=CPU, observations=SMALL, **run_settings):
    return plan_batches(RunConfig(**run_settings), observations, length, is_fixed, num_envs, batching)


@pytest.mark.parametrize(("steps", "length"), [(100_000, 50), (10_000_000, 1000)])
def test_update_count_grows_with_the_budget(steps, length):
    assert steps / plan(length, steps=steps).batch_size == pytest.approx(3 * steps**0.29, rel=0.02)


def test_a_batch_holds_eight_whole_episodes_if_that_leaves_25_updates():
    shape = plan(1000, is_fixed=True, steps=200_000)
    assert (shape.num_envs, shape.rollout_length) == (8, 1000)
    assert plan(1000, is_fixed=True, steps=20_000).batch_size <= 20_000 / 25


def test_large_observations_shrink_the_batch():
    assert plan(100, observations=LARGE).batch_size * 50_000 * 4 <= 2**26 < plan(100).batch_size * 50_000 * 4


def test_an_accelerator_gets_thousands_of_environments():
    shape = plan(1000, is_fixed=True, batching=ACCELERATOR_BATCHING, steps=500_000_000)
    assert shape.num_envs > 4000 and 500_000_000 / shape.batch_size == pytest.approx(120, abs=1)


@pytest.mark.parametrize("steps", [10**7, 10**8, 5 * 10**8])
def test_an_accelerator_gets_staggered_rollouts_whose_first_episodes_end_early(steps):
    shape = plan(1000, is_fixed=True, batching=ACCELERATOR_BATCHING, steps=steps)
    assert 100 <= shape.rollout_length <= 340 and count_groups(shape.num_envs, shape.rollout_length, 1000) > 1
    assert shape.num_envs <= steps / 1000 / 10
    assert -1000 % shape.rollout_length < 10  # the steps of an episode that a batch covers twice


def test_call_overhead_raises_the_environment_count():
    options = {"length": 1000, "is_fixed": True, "steps": 200_000}
    assert plan(batching=CPU._replace(has_call_overhead=True), **options).num_envs == 16


@pytest.mark.parametrize(
    ("options", "message"),
    [({"steps": 100}, "fewer than one update"), ({"steps": 10**9, "batch_size": 10**8}, "more than 8 GiB")],
)
def test_impossible_shapes_are_refused(options, message):
    with pytest.raises(sf.BadInput, match=message):
        plan(**options)


@settings(derandomize=True)
@given(
    steps=st.integers(10**4, 10**9),
    length=st.none() | st.integers(1, 5000),
    is_fixed=st.booleans(),
    num_envs=st.none() | st.integers(1, 64),
    batch_size=st.none() | st.integers(64, 10**4),
)
def test_the_users_choices_are_kept(steps, length, is_fixed, num_envs, batch_size):
    shape = plan(length, is_fixed and bool(length), num_envs, steps=steps, batch_size=batch_size)
    assert shape.num_envs == (num_envs or shape.num_envs) and 1 <= shape.num_envs <= CPU.max_env_count
    assert shape.batch_size <= steps
    if batch_size:
        assert batch_size - shape.num_envs < shape.batch_size <= batch_size


def test_an_evaluation_gives_each_environment_several_episodes():
    assert plan_evaluation(1000, 0, SMALL, 200, None, CPU).num_envs == 1000 // 16
    assert plan_evaluation(1000, 0, SMALL, 200, None, ACCELERATOR_BATCHING).num_envs == 1000
    assert plan_evaluation(1000, 200_000, SMALL, None, None, CPU).num_envs == 8
