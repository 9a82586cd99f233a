"""Whole runs with replay: known optima, the choice of the learner, and checkpoints."""

import dataclasses
import shutil
import tomllib

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import surefoot as sf
from learning import train
from surefoot.algorithms.off_policy.selection import REPLAY_SETTINGS, select_learner
from surefoot.core.action_spec import ActionSpec
from surefoot.core.config import ALGORITHMS
from surefoot.core.observation_spec import ObservationSpec
from surefoot.core.run_config import RunConfig
from surefoot.envs.registry import open_env_factory
from surefoot.policies.neural import Actor, PolicySpec
from toy_envs import Bandit, CompiledBandit

RECURRENT_POLICY = {"history": 1, "recurrent_size": 8}


class Trade(gym.Env):
    """A continuing task. Buying a at a random price p pays −p·a − a²/2, and the signed cost is a.

    With E[a] <= 0 and p uniform on [−0.9, 0.1], the optimum is a = −0.4 − p, which pays Var(p)/2 = 1/24.
    """

    observation_space = action_space = spaces.Box(-1, 1, (1,))

    def _observe(self):
        self.price = self.np_random.uniform(-0.9, 0.1)
        return np.float32([self.price])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._observe(), {}

    def step(self, action):
        amount = float(action[0])
        reward = -self.price * amount - amount**2 / 2
        return self._observe(), reward, False, False, {"position": amount}


class Deposit(gym.Env):
    """Three steps, ended by a truncation. Action 0 pays 1 at once, and action 1 pays 3 a step later.

    Action 2 would pay 9 but is masked. Without the time limit, action 1 would be best at the last step too.
    """

    observation_space, action_space = spaces.MultiDiscrete([4, 2]), spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        self.step_count = self.deposit = 0
        return np.array([0, 0]), {"action_mask": np.int8([1, 1, 0])}

    def step(self, action):
        reward = (1, 0, 9)[action] + 3 * self.deposit
        self.step_count, self.deposit = self.step_count + 1, int(action == 1)
        info = {"action_mask": np.int8([1, 1, 0]), "deposits": self.deposit}
        return np.array([self.step_count, self.deposit]), reward, False, self.step_count == 3, info


def train_deposit(steps=6000, **options):
    limits = {"deposits": sf.Limit(0.5, "probability", above=1)}
    return train(Deposit, limits, steps=steps, evaluation_steps=6000, use_action_mask=True, **options)


@pytest.fixture(scope="module")
def deposit_run(tmp_path_factory):
    return train_deposit(out=tmp_path_factory.mktemp("replay") / "run")


def test_a_probability_limit_with_masks_and_a_time_limit_is_solved(deposit_run):
    """One deposit returns 5 and two return 7, so the optimum makes the second in half of the episodes."""
    certificate = deposit_run.certificate
    assert certificate.verdict == "met" and 5.5 < certificate.return_.mean < 6.05
    assert (
        np.mean(deposit_run.policy.act(np.tile([2, 1], (500, 1)), mask=np.tile([1, 1, 0], (500, 1)))) < 0.05
    )
    chosen = tomllib.loads((deposit_run.folder / "config.toml").read_text())["chosen"]
    assert chosen["replay"] is True and chosen["replay_ratio"] == 0.25


def test_a_checkpoint_restores_the_buffer_and_the_choice_of_the_learner(deposit_run, tmp_path):
    shutil.copytree(deposit_run.folder, tmp_path / "run")
    stored_count, rows = len(deposit_run.metrics), []
    # A new run of this length would be on-policy.
    sf.resume(tmp_path / "run", env=Deposit, steps=1_100_000, callback=lambda row: rows.append(row) or True)
    assert rows[0]["update"] == stored_count + 1 and rows[0]["status"] != "warmup"
    assert rows[0]["buffer_steps"] > deposit_run.metrics[-1]["buffer_steps"] > 256
    chosen = tomllib.loads((tmp_path / "run" / "config.toml").read_text())["chosen"]
    assert chosen["replay_ratio"] == 16 / chosen["batch_size"]  # the minimum: one round per update


def test_a_resume_with_another_reward_starts_an_empty_buffer(deposit_run, tmp_path):
    shutil.copytree(deposit_run.folder, tmp_path / "run")
    run = sf.resume(
        tmp_path / "run", env=Deposit, reward=lambda step: -step.reward, steps=8000, callback=lambda row: True
    )
    assert run.metrics[-1]["buffer_steps"] == deposit_run.metrics[0]["buffer_steps"]


def test_a_resume_with_a_tighter_limit_never_raises_the_violated_cost(deposit_run, tmp_path):
    shutil.copytree(deposit_run.folder, tmp_path / "run")
    limits = {"deposits": sf.Limit(0.3, "probability", above=1)}
    run = sf.resume(tmp_path / "run", env=Deposit, limits=limits, steps=14_000)
    costs = [row["costs"]["deposits"] for row in run.metrics[len(deposit_run.metrics) :]]
    assert max(np.convolve(costs, np.ones(4) / 4, "valid")) < 0.55 and run.certificate.verdict == "met"


def test_a_start_policy_waits_for_the_critics_and_keeps_its_return(deposit_run):
    rows = []
    train_deposit(start_policy=deposit_run.policy, callback=lambda row: rows.append(row) or len(rows) == 8)
    assert [row["status"] == "warmup" for row in rows] == [True] * 5 + [False] * 3
    assert min(row["return"] for row in rows) > 5.2  # a random policy returns 4.5


def test_the_warmup_of_a_long_run_is_a_twentieth_of_its_steps():
    rows = []
    train_deposit(steps=80 * 1024, callback=lambda row: rows.append(row) or row["status"] != "warmup")
    assert 4096 <= rows[-2]["steps"] < rows[-1]["steps"] <= 4096 + 2 * rows[0]["steps"]


@pytest.mark.parametrize("algorithm", ["cpo", "sac-lagrangian"])
def test_a_zero_limit_on_a_signed_cost_is_solved_in_a_continuing_task(algorithm):
    run = train(
        Trade, {"position": sf.Limit(0, "step")}, algorithm=algorithm, steps=10_000, evaluation_steps=2000
    )
    prices = np.linspace(-0.9, 0.1, 1001, dtype=np.float32)[:, None]
    amounts = run.policy.act(prices)
    assert abs(amounts.mean()) < 0.12  # 0.4 without the limit
    assert np.mean((amounts - amounts.mean() + 0.4 + prices) ** 2) < 0.01  # 0.083 for a constant


def select(algorithm=None, env=Bandit, stored_replay=None, policy=None, **settings):
    factory = open_env_factory(env, {})
    observation_space, action_space = factory.spaces
    fields = {
        "observations": ObservationSpec.from_space(observation_space),
        "actions": ActionSpec.from_space(action_space),
        "hidden_sizes": (64, 32),
        "initial_noise": 0.7,
        "seed": 0,
    }
    actor = Actor(PolicySpec(**fields | (policy or {})))
    run_config = RunConfig(**{"steps": 10_000} | settings)
    return select_learner(algorithm or sf.CPO(), run_config, factory, actor, stored_replay)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"steps": 1_000_000}, True),
        ({"steps": 1_000_001}, False),
        ({"steps": 5_000_000, "time_limit": 60}, True),
        ({"env": CompiledBandit}, False),
        ({"env": CompiledBandit, "algorithm": sf.CPO(replay=True)}, True),
        ({"batch_size": 1000}, False),
        ({"algorithm": sf.CPO(max_kl=0.1, caution=2)}, True),
        ({"algorithm": sf.CPO(gae_lambda=0.5)}, False),
        ({"algorithm": ALGORITHMS["cpo-paper"]}, False),
        ({"stored_replay": False}, False),
        ({"policy": {"hidden_sizes": (256, 256)}}, False),
        ({"policy": RECURRENT_POLICY}, False),
        ({"policy": {"actions": ActionSpec.from_space(spaces.Discrete(200))}}, False),
        (
            {
                "policy": {
                    "observations": ObservationSpec.from_space(spaces.Box(0, 255, (16, 16, 3), np.uint8))
                }
            },
            False,
        ),
    ],
)
def test_the_rule_for_replay(options, expected):
    assert select(**options)[0].uses_replay is expected


def test_replay_settings_are_fields_of_the_config():
    assert {field.name for field in dataclasses.fields(sf.CPO)} > REPLAY_SETTINGS


def test_a_longer_run_on_a_small_plant_keeps_its_gradient_steps_per_update():
    (short, short_run), (long, long_run) = select(steps=10_000), select(steps=1_000_000)
    assert long.replay_ratio < short.replay_ratio / 4
    assert long.replay_ratio * long_run.batch_size == pytest.approx(short.replay_ratio * short_run.batch_size)
    assert select(sf.CPO(replay_ratio=2), steps=1_000_000)[0].replay_ratio == 2


def test_replay_refuses_a_recurrent_policy():
    with pytest.raises(sf.BadInput, match="history="):
        select(sf.CPO(replay=True), policy=RECURRENT_POLICY)


def test_batch_shape_ignores_steps_that_a_time_limit_estimated():
    selections = [select(steps=steps, time_limit=60) for steps in (10_000, 900_000)]
    assert len({(config, run.num_envs, run.batch_size) for config, run in selections}) == 1
