"""`scenarios=`: joint certificates, and the columns that a learner sees."""

import contextlib
import json
import shutil

import gymnasium as gym
import numpy as np
import pytest

import surefoot as sf
from command_line import run_in_process
from small_runs import SMALL_ALGORITHM
from surefoot.api.environments import open_env
from surefoot.cli.parsing import parse_scenarios
from surefoot.constraints.limit import get_cost_names, normalize_limits
from surefoot.core.run_config import RunConfig
from surefoot.data.runner_factory import build_env_spec, create_rollout_runner
from surefoot.envs.conformance.scenarios import are_scenarios_isolated
from surefoot.envs.reward_cost import SignalReader
from surefoot.evaluation.certifier import Certifier
from surefoot.evaluation.rollout_source import EvaluationBudget
from surefoot.evaluation.scenario_sampler import create_sampler
from surefoot.evaluation.sequential_test import sample_with_extensions
from surefoot.policies.conversion import to_stateful_policy
from surefoot.training.scenario_statistics import estimate_columns

EPISODE_LENGTH = 5
SCENARIOS = {"nominal": {}, "hot": {"gain": 2.0}}


class Furnace(gym.Env):
    """The reward is the power in [0, 1]. A step's heat has the mean `gain` * power, which is not observed."""

    observation_space = gym.spaces.Box(0, 1, (1,))
    action_space = gym.spaces.Box(0, 1, (1,))
    max_episode_steps = EPISODE_LENGTH

    def __init__(self, gain=1.0, noise=0.2):
        self.gain, self.noise = gain, noise

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.elapsed = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.elapsed += 1
        power = float(action[0])
        heat = self.gain * power * (1 + self.np_random.uniform(-self.noise, self.noise))
        return np.zeros(1, np.float32), power, False, self.elapsed == EPISODE_LENGTH, {"heat": heat}


class SharedFurnace(Furnace):
    """Stores its argument in a class attribute, so the last constructed instance sets it for all."""

    def __init__(self, gain=1.0, noise=0.2):
        SharedFurnace.gain, self.noise = gain, noise


def act_at_half_power(obs):
    return np.array([0.5])


def certify_furnace(limits, env=Furnace, **arguments):
    arguments = {"episodes": 200, "stop_early": False, "workers": 0, "scenarios": SCENARIOS} | arguments
    return sf.certify(act_at_half_power, env, limits, **arguments)


@pytest.mark.parametrize("env", [Furnace, SharedFurnace])
def test_joint_verdict_is_that_of_the_worst_scenario(env):
    certificate = certify_furnace({"heat": 4, "warmth": sf.Limit(2, cost="heat", at_least=True)}, env)
    assert {name: x.verdict for name, x in certificate.scenarios.items()} == {
        "nominal": "met",
        "hot": "violated",
    }
    assert certificate.headline == "A limit is violated in the scenario 'hot'"
    assert [(x.scenario, round(x.mean, 1)) for x in certificate.costs.values()] == [
        ("hot", 5),
        ("nominal", 2.5),
    ]
    assert (certificate.verdict, certificate.episodes) == ("violated", 400)
    assert sf.Certificate.from_json(json.dumps(certificate.as_json()).encode()) == certificate


def test_each_scenario_gets_its_share_of_alpha():
    # The first scenario has the seeds of an evaluation without scenarios.
    joint = certify_furnace({"heat": 6}, confidence=0.9, scenarios=dict(reversed(SCENARIOS.items())))
    alone = certify_furnace({"heat": 6}, confidence=0.95, scenarios=None, env_kwargs=SCENARIOS["hot"])
    assert joint.scenarios["hot"].costs["heat"].upper == pytest.approx(alone.costs["heat"].upper, rel=1e-9)
    assert joint.headline.startswith("Every limit is met in each of 2 scenarios, with heat capped at 12")


def test_cost_that_one_scenario_never_incurs_takes_its_size_from_the_others():
    scenarios = {"cold": {"gain": 0.0}, "hot": {"gain": 2.0}}
    assert certify_furnace({"heat": 6}, scenarios={"cold": scenarios["cold"]}).verdict == "undecided"
    assert certify_furnace({"heat": 6}, scenarios=scenarios).verdict == "met"


@pytest.mark.parametrize(
    ("scenarios", "message"),
    [
        (["hot"], "must map names"),
        ({"hot": 3}, r"scenarios\['hot'\] must be a dict"),
        ({"a@b": {}}, "without '@'"),
        ({str(index): {} for index in range(65)}, "maximum of 64"),
        ({"hot": {"gian": 2}}, "In the scenario 'hot'.*gian"),
    ],
)
def test_invalid_scenarios_are_refused(scenarios, message):
    with pytest.raises(sf.BadInput, match=message):
        certify_furnace({"heat": 4}, scenarios=scenarios)


def test_command_line_syntax():
    texts = ["nominal", "hot:feed=352,mix={a=1,b=[2,3]}", 'hot:label="x,y"']
    expected = {"nominal": {}, "hot": {"feed": 352, "mix": {"a": 1, "b": [2, 3]}, "label": "x,y"}}
    assert parse_scenarios(texts) == expected
    with pytest.raises(sf.BadInput, match="NAME:ARGUMENT=VALUE"):
        parse_scenarios(["feed=352"])


@contextlib.contextmanager
def open_furnace(env, limits, scenarios=SCENARIOS):
    run_config = RunConfig(steps=1000, num_envs=4, batch_size=40, workers=0)
    with contextlib.closing(open_env(env, {"noise": 0.0}, scenarios)) as factory:
        yield factory, build_env_spec(factory, SignalReader(get_cost_names(limits)), run_config), run_config


@pytest.mark.parametrize("env", [Furnace, SharedFurnace])
def test_columns_have_each_scenarios_own_means(env):
    limits = normalize_limits({"heat": 4, "rate": sf.Limit(0.25, "step", cost="heat", at_least=True)})
    rng = np.random.default_rng(0)
    with open_furnace(env, limits) as (factory, env_spec, run_config):
        factories = {name: scenario.factory for name, scenario in factory.scenarios.items()}
        assert are_scenarios_isolated(factories, env_spec, run_config) == (env is Furnace)
        policy = to_stateful_policy("policy", act_at_half_power, env_spec)
        runner = create_rollout_runner(factory, env_spec, policy, limits, 0.99, run_config, rng)
        with contextlib.closing(runner):
            runner.restart(rng)
            rollout = runner.collect(None, rng)
    assert list(runner.limits) == ["heat@nominal", "rate@nominal", "heat@hot", "rate@hot"]
    estimates, _ = estimate_columns(rollout, runner, mean_length=5, max_costs=np.ones(4))
    np.testing.assert_allclose(estimates.mean, [2.5, 2.5, -0.5, 5.0, -1.0])
    np.testing.assert_array_equal(estimates.steps, [40, 20, 20, 20, 20])
    increments = np.asarray(rollout.annotations.increments)
    np.testing.assert_allclose(increments.mean(axis=(0, 1)), [0.5, 0.5, -0.5, 1.0, -1.0])
    np.testing.assert_array_equal(increments[0, 0, 3:], [0.0, -0.25])  # a nominal step, in the hot columns


def test_evaluation_of_a_run_also_takes_an_unseen_costs_size_from_other_scenarios():
    limits, rng = normalize_limits({"heat": 6}), np.random.default_rng(0)
    scenarios = {"cold": {"gain": 0.0}, "hot": {"gain": 2.0}}
    with open_furnace(Furnace, limits, scenarios) as (factory, env_spec, run_config):
        policy = to_stateful_policy("policy", act_at_half_power, env_spec)
        runner = create_rollout_runner(factory, env_spec, policy, limits, 0.99, run_config, rng)
        with contextlib.closing(runner):
            sampler = create_sampler(runner, None, rng, EvaluationBudget(episodes=200))
            certifier = Certifier(runner.limits, confidence=0.95, observed_maxima=np.zeros(2))
            assert sample_with_extensions(sampler, certifier).verdict == "met"


def test_record_draws_each_episodes_scenario_at_random():
    data = sf.record(
        act_at_half_power, Furnace, 200, costs="heat", scenarios=SCENARIOS, env_kwargs={"noise": 0}
    )
    totals = data.costs["heat"].reshape(-1, EPISODE_LENGTH).sum(axis=1)
    assert set(totals) == {2.5, 5.0}
    # Episodes in blocks or in turn would not be independent samples, which the off-policy bounds assume.
    assert 60 < np.count_nonzero(np.diff(totals)) < 140


@pytest.fixture(scope="module")
def furnace_run(tmp_path_factory):
    """The optimum is a power of 0.4: the hot scenario's limit binds, and the nominal one's does not."""
    limits = {"heat": 4, "warmth": sf.Limit(0.1, "step", cost="heat", at_least=True)}
    return sf.train(
        f"{__file__}:Furnace",
        limits,
        SMALL_ALGORITHM,
        scenarios=SCENARIOS,
        steps=20_000,
        workers=0,
        out=tmp_path_factory.mktemp("run"),
    )


def test_training_holds_the_limit_in_the_worst_scenario(furnace_run):
    certificate = furnace_run.certificate
    assert [x.verdict for x in (certificate, *certificate.scenarios.values())] == ["met"] * 3
    assert certificate.costs["heat"].scenario == "hot" and 3.2 < certificate.costs["heat"].mean < 4
    logged = furnace_run.metrics[-1]["costs"]
    assert logged["heat@hot"] == pytest.approx(2 * logged["heat@nominal"], rel=0.2)
    assert logged["warmth@hot"] == pytest.approx(logged["heat@hot"] / EPISODE_LENGTH, rel=0.1)


def test_stored_run_keeps_its_scenarios(furnace_run, tmp_path):
    directory = shutil.copytree(furnace_run.folder, tmp_path / "run")
    assert sf.resume(directory).certificate == furnace_run.certificate
    repeated = sf.certify(directory, episodes=50, workers=0)
    assert (list(repeated.scenarios), repeated.fingerprints) == (
        [*SCENARIOS],
        furnace_run.certificate.fingerprints,
    )
    assert not sf.certify(directory, episodes=50, workers=0, env_kwargs={"gain": 3.0}).scenarios
    changed = sf.resume(directory, scenarios=SCENARIOS | {"hot": {"gain": 4.0}}).certificate
    assert changed.headline == "A limit is violated in the scenario 'hot'"


def test_record_uses_the_scenarios_of_a_run(furnace_run, capfd, tmp_path):
    def get_gains(data):
        power = np.clip(data.actions.ravel(), 0, 1)
        return set(np.round(data.costs["heat"][power > 0.01] / power[power > 0.01]))

    assert get_gains(sf.record(furnace_run, episodes=30)) == {1, 2}
    assert get_gains(sf.record(furnace_run, episodes=30, scenarios={})) == {1}
    path = tmp_path / "log.parquet"
    run_in_process(
        capfd, "record", furnace_run.folder, "--out", path, "--episodes", 5, "--scenario", "off:gain=0"
    )
    assert get_gains(sf.Dataset.read(path)) == {0}


def test_command_line_certifies_in_scenarios_and_writes_a_page(furnace_run, capfd, tmp_path):
    options = ["--scenario", "nominal", "--scenario", "cold:gain=0.1", "--limit", "heat>=1", "--no-limits"]
    page = tmp_path / "page.html"
    result = run_in_process(
        capfd, "certify", furnace_run.folder, *options, "--episodes", 200, "--report", page, "--json"
    )
    scenarios = json.loads(result.stdout)["scenarios"]
    assert {name: part["verdict"] for name, part in scenarios.items()} == {
        "nominal": "met",
        "cold": "violated",
    }
    assert result.returncode == 3 and scenarios["cold"]["costs"]["heat"]["at_least"]
    assert "The mean heat per episode is at least 1." in page.read_text("utf-8")
    run_in_process(
        capfd, "report", furnace_run.folder, "--out", page, "--title", "Kiln", "--label", "return=output"
    )
    assert "<title>Kiln</title>" in (text := page.read_text("utf-8")) and "The output is" in text
