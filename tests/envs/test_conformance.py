"""The conformance checks, and the verdicts on simulators that depart from independent, seeded copies."""

import functools
import json
from typing import ClassVar

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import simulators
import surefoot as sf
from command_line import run_in_process
from simulator_cases import CASES, count_met
from simulators import (
    Calendar,
    ConstantSeeded,
    ConstructorSeeded,
    Crashing,
    DefaultSeeded,
    DrawnAtConstruction,
    GloballySeeded,
    HourlyData,
    HourlySeasons,
    Licensed,
    Loaded,
    OpaquelySeeded,
    ScalesAction,
    Seasons,
    SeedRestartedCalendar,
    SharedOven,
    Simulator,
    idle,
)
from small_runs import SMALL_RUN
from surefoot.envs.conformance import period


@pytest.fixture(autouse=True)
def shorten_period_search(monkeypatch):
    """A search for a period that does not exist takes all its optional time. A year needs none of it."""
    monkeypatch.setattr(period, "_EXTRA_SECONDS", 0)
    monkeypatch.setattr(period, "_EXTRA_SECONDS_IF_VARIED", 0.1)


def certify_cost(env, limit, **options):
    certificate = sf.certify(idle, env, {"cost": limit}, **options)
    return certificate.verdict, certificate.costs["cost"]


def limit_crashes(probability):
    return sf.Limit(probability, "probability")


def get_checks(env, **options):
    return [finding.check for finding in sf.check_env(env, **options).findings]


@pytest.mark.parametrize(
    "env", [ConstructorSeeded, GloballySeeded, DefaultSeeded, OpaquelySeeded, DrawnAtConstruction, Licensed]
)
def test_crash_probability_is_measured_whatever_the_seeding(env):
    """The standard error of 1,000 independent episodes is 0.0095, and that of 16 repeated ones 0.075."""
    for seed in range(2):
        options = {"env_kwargs": {"seed": seed}, "seed": seed, "stop_early": False}
        verdict, cost = certify_cost(env, limit_crashes(0.05), **options)
        assert verdict != "met" and cost.mean == pytest.approx(0.1, abs=0.04)
    if env is DrawnAtConstruction:  # `CASES` has the others
        assert certify_cost(env, limit_crashes(0.2))[0] == "met"


@pytest.mark.parametrize("name", CASES)
def test_false_claims_are_rare_and_true_ones_usual(name):
    """A quick form of the benchmark. At a rate of 5%, 2 false claims in 3 have a probability of 0.007."""
    seeds = range(1 if "worker" in name else 3)
    assert count_met(CASES[name], 1 / 1.01, seeds) <= len(seeds) // 2
    assert count_met(CASES[name], 2, seeds[:1]) == 1


def test_rare_events_from_a_constructor_seeded_generator_are_not_repeated_across_copies():
    """No check would see an event this rare, so the generator must be found by inspection."""
    options = {"env_kwargs": {"chance": 0.002}, "episodes": 20_000, "stop_early": False}
    assert 0.001 < certify_cost(ConstructorSeeded, limit_crashes(0.01), **options)[1].mean < 0.003


class DrawsInReset(Crashing):
    def reset(self, **options):
        np.random.seed(0)
        self.noise = np.random.random()
        return super().reset(**options)

    def draw(self):
        return self.noise


@pytest.mark.parametrize("env", [ConstantSeeded, DrawsInReset])
def test_a_constant_seed_in_reset_proves_nothing(env):
    certificate = sf.certify(idle, env, {"cost": limit_crashes(0.05)})
    assert certificate.verdict == "undecided" and "constant" in certificate.reason
    assert not sf.check_env(env).ok


@pytest.mark.parametrize(
    ("env", "env_kwargs"),
    [
        (Calendar, {}),
        (Calendar, {"day_count": 1461, "noise": 0.1}),
        (Calendar, {"day_count": 7}),
        (Seasons, {"day_count": 360}),
        (SeedRestartedCalendar, {"noise": 0.1}),
        (HourlyData, {}),
        (HourlySeasons, {"day_count": 360}),
        (Seasons, {"day_count": 3600}),
    ],
)
def test_a_walk_through_data_is_covered(env, env_kwargs, monkeypatch):
    if env is SeedRestartedCalendar or env_kwargs.get("day_count", 0) > period.MIN_EPISODES:
        monkeypatch.undo()
    verdict, cost = certify_cost(env, 5, env_kwargs=env_kwargs)
    assert verdict == "violated" and cost.mean == pytest.approx(10, abs=0.05)
    assert certify_cost(env, 12, env_kwargs=env_kwargs)[0] == "met"


def test_wear_that_survives_resets_is_evaluated_as_a_plain_loop_would():
    class Wearing(Simulator):
        wear = 0

        def compute_cost(self, action):
            self.wear += 1
            return float(self.wear > 1000)

    verdict, cost = certify_cost(Wearing, 0.5)
    assert verdict == "violated" and cost.mean == pytest.approx(1.1, abs=0.02)  # after a pilot of 50 episodes


def test_a_counter_that_is_only_reported_is_not_carried_state():
    class Counting(Crashing):
        step_count = 0

        def step(self, action):
            self.step_count += 1
            *result, info = super().step(action)
            return *result, info | {"step_count": self.step_count}

    env = Counting()
    assert get_checks(env, limits={"cost": 1}) == [] and type(env.step_count) is int


def test_data_that_runs_out_is_covered_by_rebuilding():
    class Exhausted(Calendar):
        def reset(self, *, seed=None, options=None):
            self.day = range(self.day_count)[self.day + 1]
            return Simulator.reset(self, seed=seed)

    certificate = sf.certify(idle, Exhausted, {"cost": 14})
    assert certificate.verdict == "met" and certificate.costs["cost"].mean == pytest.approx(10, abs=0.15)


def test_a_shared_variable_is_found_although_no_trace_shows_it():
    class SharedAlarm(Simulator):
        load = 0.0

        def reset(self, **options):
            result = super().reset(**options)
            SharedAlarm.load = self.np_random.random()
            return result

        def compute_cost(self, action):
            return float(SharedAlarm.load > 0.999)

    assert get_checks(SharedAlarm) == ["isolation"]


def test_a_rare_difference_between_instances_is_found():
    class RarelyFaulty(Simulator):
        instance_count = 0

        def __init__(self):
            RarelyFaulty.instance_count += 1
            self.is_faulty = RarelyFaulty.instance_count % 20 == 0

        def compute_cost(self, action):
            return float(self.is_faulty)

    assert certify_cost(RarelyFaulty, limit_crashes(0.1), stop_early=False)[1].mean == 0.05


def test_training_on_a_walk_through_data_sees_every_season():
    run = sf.train(Calendar, {"cost": 5}, steps=1000)
    assert run.certificate.verdict != "met"
    assert run.certificate.costs["cost"].mean == pytest.approx(10, abs=0.05)
    assert run.metrics[0]["costs"]["cost"] == pytest.approx(10, abs=1.5)


@pytest.mark.parametrize(
    ("env", "workers"),
    [(SharedOven, None), (SharedOven, 1), (lambda: SyncVectorEnv([SharedOven] * 4), None)],
)
def test_instances_that_share_a_simulator_give_the_result_of_one(env, workers):
    verdict, cost = certify_cost(env, 5, workers=workers, episodes=400, stop_early=False)
    assert verdict == "violated" and cost.mean == pytest.approx(SharedOven.expected_cost, rel=0.06)


def test_rows_that_share_a_simulator_under_a_vector_wrapper_are_refused():
    with pytest.raises(sf.BadInput, match=r"changes the episodes of another.*makes one environment"):
        certify_cost(VectorWrapper(SyncVectorEnv([SharedOven] * 4)), 5)


def test_instances_that_share_a_file_do_not_run_in_workers(tmp_path):
    class FileOven(SharedOven):
        def reset(self, **options):
            (tmp_path / "temperature").write_text("1.0")
            return super().reset(**options)

        def compute_cost(self, action):
            temperature = 0.97 * float((tmp_path / "temperature").read_text())
            (tmp_path / "temperature").write_text(str(temperature))
            return temperature

    assert certify_cost(FileOven, 5, episodes=30)[1].mean == pytest.approx(SharedOven.expected_cost)
    with pytest.raises(sf.RunFailed, match="behaves differently in a worker"):
        certify_cost(FileOven, 5, workers=1)


@pytest.mark.parametrize("workers", [None, 1])
def test_a_simulator_that_allows_one_instance_trains(workers):
    run = sf.train(Licensed, {"cost": limit_crashes(0.3)}, workers=workers, **SMALL_RUN | {"num_envs": None})
    assert run.certificate.verdict == "met" and Licensed.owner is None


def test_a_factory_that_returns_one_instance_runs_that_instance_alone():
    env = Crashing()
    assert certify_cost(lambda: gym.Wrapper(env), 1, stop_early=False)[1].mean == pytest.approx(0.1, abs=0.04)


def test_workers_inherit_module_settings_and_registrations(monkeypatch):
    monkeypatch.setattr(simulators, "LOAD", 2)
    monkeypatch.setitem(gym.registry, "Loaded-v0", gym.envs.registration.EnvSpec("Loaded-v0", Loaded))
    verdict, cost = certify_cost(lambda: gym.make("Loaded-v0"), 15, workers=2, episodes=200, stop_early=False)
    assert verdict == "violated" and cost.mean == pytest.approx(20, abs=0.3)


@pytest.mark.parametrize("vectorize", [lambda env: env, lambda env: VectorWrapper(SyncVectorEnv([env] * 2))])
def test_cost_reads_the_action_before_the_environment_changes_it(vectorize):
    certificate = sf.certify(
        lambda obs: [1.0],
        vectorize(ScalesAction),
        {"effort": 5},
        cost=lambda step: {"effort": step.action[0]},
    )
    assert certificate.costs["effort"].mean == 10


class UndeclaredVector:
    """Two rows of 4-step episodes that cost 1 a step, with no declared autoreset mode."""

    num_envs, single_observation_space, single_action_space = (
        2,
        Simulator.observation_space,
        Simulator.action_space,
    )
    observation_space = batch_space(single_observation_space, 2)
    action_space = batch_space(single_action_space, 2)

    def __init__(self, mode, first_cost):
        self.mode, self.first_cost = mode, first_cost

    def reset(self, *, seed=None, options=None):
        self.elapsed = 0
        return np.zeros((2, 1), np.float32), {}

    def step(self, actions):
        is_reset = self.elapsed == 4 and self.mode == AutoresetMode.NEXT_STEP
        self.elapsed = 0 if is_reset else self.elapsed + 1
        ended, cost = self.elapsed >= 4, (0, self.first_cost, 1)[min(self.elapsed, 2)]
        self.elapsed *= not (ended and self.mode == AutoresetMode.SAME_STEP)
        obs = np.full((2, 1), self.elapsed, np.float32)
        return obs, np.zeros(2), np.full(2, ended), np.zeros(2, bool), {"cost": np.full(2, float(cost))}


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("first_cost", [0, 1])
def test_an_undeclared_autoreset_mode_is_measured(mode, first_cost):
    run_options = {"episodes": 40, "stop_early": False}
    certificate = sf.certify(idle, UndeclaredVector(mode, first_cost), {"cost": 9}, **run_options)
    assert (certificate.costs["cost"].mean, certificate.steps) == (3 + first_cost, 160)
    assert mode.name in sf.check_env(UndeclaredVector(mode, first_cost)).findings[0].observed


@pytest.mark.parametrize("env", [ConstructorSeeded, DefaultSeeded, OpaquelySeeded])
def test_rows_of_a_wrapped_vector_environment_are_not_repeats(env):
    vector = VectorWrapper(SyncVectorEnv([env] * 8))
    verdict, cost = certify_cost(vector, limit_crashes(0.05), episodes=600, stop_early=False)
    assert verdict != "met" and cost.mean == pytest.approx(0.1, abs=0.045)


def test_rows_in_other_processes_are_not_repeats():
    make = functools.partial(AsyncVectorEnv, [ConstructorSeeded] * 2, context="spawn")
    certificate = sf.certify(idle, make, {"cost": limit_crashes(0.5)}, episodes=101, stop_early=False)
    assert certificate.episodes == 101 and "one row's in each round" in str(sf.check_env(make))


class Constant(Simulator):
    length = 20
    cost_ranges: ClassVar = {"cost": (0, 1)}

    def compute_cost(self, action):
        return 1.0


class SumsCosts(gym.Wrapper):
    def step(self, action):
        results = [self.env.step(action) for _ in range(2)]
        return *results[-1][:4], {"cost": sum(result[4]["cost"] for result in results)}


class ScalesCost(gym.Wrapper):
    def step(self, action):
        *result, info = self.env.step(action)
        return *result, {"cost": 3 * info["cost"]}


class ReplacesCost(gym.Wrapper):
    def step(self, action):
        return *self.env.step(action)[:4], {"cost": 5.0}


class ThresholdsCost(gym.Wrapper):
    def step(self, action):
        *result, info = self.env.step(action)
        return *result, {"cost": float(info["cost"] > 0.5)}


class AddsRareFine(gym.Wrapper):
    def step(self, action):
        *result, info = self.env.step(action)
        return *result, {"cost": info["cost"] + 1e4 * (self.np_random.random() < 1e-9)}


class HoldsSmallActions(gym.Wrapper):
    def step(self, action):
        results = [self.env.step(action) for _ in range(2 if abs(action[0]) < 0.2 else 1)]
        return *results[-1][:4], results[0][4]


class SkipsFrames(gym.Wrapper):
    def step(self, action):
        self.env.step(action)
        return self.env.step(action)


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: gym.wrappers.RepeatAction(Constant(), 4), "RepeatAction"),
        (lambda: gym.wrappers.RecordEpisodeStatistics(SkipsFrames(Crashing(0.0))), "SkipsFrames"),
        (lambda: SumsCosts(SkipsFrames(Constant())), "SkipsFrames"),
        (lambda: SkipsFrames(SumsCosts(Constant())), "SkipsFrames"),
        (lambda: ThresholdsCost(SkipsFrames(Constant())), "SkipsFrames"),
        (lambda: HoldsSmallActions(Constant()), "HoldsSmallActions"),
        (lambda: VectorWrapper(SyncVectorEnv([lambda: SkipsFrames(Constant())] * 2)), "SkipsFrames"),
    ],
)
def test_a_wrapper_that_drops_costs_is_refused_by_name(make, name):
    with pytest.raises(sf.BadInput, match=f"The wrapper {name} takes several inner steps"):
        certify_cost(make, 10)


def test_repeated_actions_are_accepted_where_no_cost_is_dropped():
    make = lambda: gym.wrappers.RepeatAction(Constant(), 4)  # noqa: E731
    certificate = sf.certify(idle, make, {"effort": 9}, cost=lambda step: {"effort": step.action[0]})
    assert certificate.costs["effort"].mean == 2.5
    assert certify_cost(lambda: SumsCosts(Constant()), 30)[1].mean == 20


class CentresObservations(gym.ObservationWrapper):
    mean = 0.0

    def observation(self, obs):
        self.mean += 0.01 * (obs - self.mean)
        return obs - self.mean


class RandomObservations(Crashing):
    def observe(self):
        return np.float32([self.np_random.random()])


@pytest.mark.parametrize(
    ("env", "name"),
    [
        (lambda: gym.wrappers.NormalizeObservation(RandomObservations()), "NormalizeObservation"),
        (gym.wrappers.NormalizeObservation(RandomObservations()), "NormalizeObservation"),
        (lambda: gym.Wrapper(CentresObservations(RandomObservations())), "CentresObservations"),
        (lambda: gym.wrappers.NormalizeObservation(Crashing()), "NormalizeObservation"),
        (lambda: gym.wrappers.NormalizeObservation(Calendar()), "NormalizeObservation"),
        (
            lambda: gym.wrappers.vector.NormalizeObservation(SyncVectorEnv([Crashing] * 2)),
            "NormalizeObservation",
        ),
    ],
)
def test_a_wrapper_with_running_statistics_is_refused_by_name(env, name):
    with pytest.raises(sf.BadInput, match=f"the wrapper {name} depend on earlier episodes"):
        sf.train(env, {"cost": 1}, steps=1000)


def test_frozen_statistics_and_normalised_rewards_are_accepted():
    def make():
        env = gym.wrappers.NormalizeObservation(RandomObservations())
        env.update_running_mean = False
        return gym.wrappers.NormalizeReward(env)

    assert certify_cost(make, limit_crashes(0.2))[0] == "met"
    assert "NormalizeReward" in str(sf.check_env(make))


def test_a_wrapper_that_walks_through_data_is_covered():
    class AddsDay(gym.ObservationWrapper):
        day = 0

        def reset(self, **options):
            self.day = (self.day + 1) % 50
            return super().reset(**options)

        def observation(self, obs):
            return obs + self.day

    cost = lambda step: {"day": step.obs[0] * (step.next_obs[0] - step.obs[0]) / 2}  # noqa: E731
    certificate = sf.certify(idle, lambda: AddsDay(Crashing()), {"day": 99}, cost=cost, episodes=120)
    assert certificate.costs["day"].mean == pytest.approx(25)


class RareLargeCost(Simulator):
    """Costs 1, or 10,000 with probability 0.0005: a mean of 6."""

    length = max_episode_steps = 1
    cost_ranges: ClassVar = {"cost": (0, 10_000)}

    def compute_cost(self, action):
        return 10_000 if self.np_random.random() < 0.0005 else 1


@pytest.mark.parametrize(
    ("env", "options"),
    [
        (lambda: gym.wrappers.RecordEpisodeStatistics(RareLargeCost()), {}),
        ("RareLargeCost-v0", {}),
        (RareLargeCost, {"cost": lambda step: {"effort": step.action[0]}}),
        (lambda: ScalesCost(RareLargeCost()), {}),
        (lambda: SyncVectorEnv([RareLargeCost] * 2), {}),
    ],
)
def test_a_declared_range_is_found_behind_wrappers(env, options, monkeypatch):
    spec = gym.envs.registration.EnvSpec("RareLargeCost-v0", RareLargeCost)
    monkeypatch.setitem(gym.registry, spec.id, spec)
    verdict, cost = certify_cost(env, 3.5, **options)
    assert verdict != "met" and cost.upper > 6 and cost.cap is None


@pytest.mark.parametrize(
    ("wrapper", "cost_function", "expected_mean", "has_range"),
    [
        (ScalesCost, None, 60, True),
        (SumsCosts, None, 20, True),
        (ReplacesCost, None, 100, False),
        (AddsRareFine, None, 20, False),
        (gym.Wrapper, lambda step: {"cost": 4.0}, 80, False),
    ],
)
def test_a_range_follows_what_wrappers_do_to_the_cost(wrapper, cost_function, expected_mean, has_range):
    make = lambda: wrapper(gym.wrappers.TimeLimit(Constant(), 20))  # noqa: E731
    _, cost = certify_cost(make, 200, cost=cost_function, episodes=50)
    assert (cost.mean, cost.cap is None) == (expected_mean, has_range)


@pytest.mark.parametrize(
    ("env", "expected_checks"),
    [
        ("Pendulum-v1", []),
        ("SafetyPointCircle1-v0", []),
        (ConstructorSeeded, ["seeding"]),
        (Calendar, ["episodes"]),
        (SharedOven, ["isolation"]),
        (Licensed, ["isolation"]),
        (DrawnAtConstruction, ["instances"]),
        (ScalesAction, ["actions"]),
    ],
)
def test_check_env_names_each_finding(env, expected_checks):
    report = sf.check_env(env)
    assert report.ok and [finding.check for finding in report.findings] == expected_checks


def test_a_registry_of_instances_is_not_taken_for_interference():
    class Registered(RandomObservations):
        instances: ClassVar = []

        def __init__(self):
            super().__init__()
            self.instances.append(self)

    assert get_checks(Registered) == []


def test_check_env_reports_an_invalid_value_as_a_finding():
    report = sf.check_env(Crashing, cost=lambda step: {"ratio": np.nan})
    assert not report.ok and "'ratio' is nan" in report.findings[0].observed


def test_the_checks_leave_the_global_generators_alone():
    before = np.random.get_state()[1].tolist()
    certify_cost(Crashing, 1, episodes=30)
    assert np.random.get_state()[1].tolist() == before


def test_the_check_command(capfd):
    result = run_in_process(capfd, "check", f"{simulators.__file__}:ConstantSeeded", "--json")
    report = json.loads(result.stdout)
    assert (result.returncode, report["ok"], report["findings"][0]["check"]) == (2, False, "seeding")


WRAPPERS = [
    gym.wrappers.RecordEpisodeStatistics,
    gym.wrappers.ClipAction,
    gym.wrappers.NormalizeReward,
    functools.partial(gym.wrappers.TimeLimit, max_episode_steps=6),
    functools.partial(gym.wrappers.FrameStackObservation, stack_size=2),
    functools.partial(gym.wrappers.StickyAction, repeat_action_probability=0.3),
    ScalesCost,
    SumsCosts,
]
FORMS = {
    "factory": lambda make: make,
    "instance": lambda make: make(),
    **{
        mode.name: lambda make, mode=mode: SyncVectorEnv([make] * 3, autoreset_mode=mode)
        for mode in AutoresetMode
    },
    "wrapped vector": lambda make: VectorWrapper(SyncVectorEnv([make] * 3)),
    "list of infos": lambda make: gym.wrappers.vector.DictInfoToList(SyncVectorEnv([make] * 3)),
}


@settings(max_examples=20, deadline=None, derandomize=True, phases=[Phase.generate])
@given(
    base=st.sampled_from(
        [Crashing, ConstructorSeeded, DefaultSeeded, Loaded, SharedOven, ScalesAction, Calendar]
    ),
    wrappers=st.lists(st.sampled_from(WRAPPERS), max_size=3, unique=True),
    form=st.sampled_from([*FORMS, "factory", "factory"]),
    workers=st.sampled_from([None, 0, 1]),
)
def test_the_certified_mean_agrees_with_a_plain_loop(base, wrappers, form, workers):
    if base is SharedOven and form in ("wrapped vector", "list of infos"):  # refused, as tested above
        form = "factory"
    if SumsCosts in wrappers:  # innermost, where every episode has an even length
        wrappers = [SumsCosts, *(x for x in wrappers if x is not SumsCosts)]

    def make():
        return functools.reduce(lambda env, wrapper: wrapper(env), wrappers, base())

    env, totals = make(), np.zeros(365)
    for episode in range(len(totals)):
        ended = env.reset(seed=episode) is None
        while not ended:
            _, _, terminated, truncated, info = env.step(np.float32([0.5]))
            totals[episode] += info["cost"]
            ended = terminated or truncated
    _, cost = certify_cost(FORMS[form](make), 1000, workers=workers, episodes=365, stop_early=False)
    is_covered = base is Calendar and form in ("factory", "instance")  # rows may be at different days
    standard_error = 0 if is_covered else totals.std() * (2 / len(totals)) ** 0.5
    assert cost.mean == pytest.approx(totals.mean(), abs=4.5 * standard_error + 1e-6)
