"""Environments and helpers for the tests of CPI."""

import gymnasium as gym
import numpy as np

import surefoot as sf
from surefoot.algorithms.cpi.acceptance import UpdateSearch
from surefoot.algorithms.cpi.chooser import FunctionChooser
from surefoot.algorithms.cpi.criterion import Criterion
from surefoot.algorithms.cpi.loop import CPIConfig, CPIHooks, CPIOutcome, run_cpi_loop
from surefoot.algorithms.cpi.paired_bounds import PairedEvaluator
from surefoot.algorithms.cpi.paired_sampler import PairedSampler
from surefoot.algorithms.cpi.sampled import SampledCPIProblem
from surefoot.algorithms.cpi.sampled_result import ResultBuilder
from surefoot.algorithms.cpi.simulator import MeteredSimulator
from surefoot.algorithms.cpi.state import SamplingCounters, SamplingState
from surefoot.constraints.limit import get_cost_names, normalize_limits
from surefoot.core.action_spec import ActionSpec
from surefoot.core.observation_spec import ObservationSpec
from surefoot.envs.base import EnvSpec, ObservationBatch
from surefoot.envs.reward_cost import SignalReader
from surefoot.policies.mixture import Component, Mixture


class Guess(gym.Env):
    """Three steps. action[0] should be the sign of obs[0]; action[1] adds reward and the cost "risk"."""

    observation_space, action_space = gym.spaces.Box(-1, 1, (2,), np.float64), gym.spaces.MultiBinary(2)
    reset_count = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        Guess.reset_count, self.remaining_steps, self.obs = (
            Guess.reset_count + 1,
            3,
            self.np_random.uniform(-1, 1, 2),
        )
        return self.obs, {}

    def step(self, action):
        reward = float(action[0] == (self.obs[0] > 0)) + 0.5 * action[1] - 1
        self.remaining_steps, self.obs = self.remaining_steps - 1, self.np_random.uniform(-1, 1, 2)
        return self.obs, reward, not self.remaining_steps, False, {"risk": float(action[1])}


class Choice(gym.Env):
    """Five steps, whose reward is the action. Action 1 raises with probability `failure_rate`."""

    observation_space, action_space = gym.spaces.Discrete(5), gym.spaces.Discrete(2)
    is_broken = False

    def __init__(self, failure_rate=0.0, reward_scale=1.0):
        self.failure_rate, self.reward_scale = failure_rate, reward_scale

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return 0, {}

    def step(self, action):
        if Choice.is_broken or (action and self.np_random.random() < self.failure_rate):
            raise RuntimeError("The solver diverged.")
        self.step_count += 1
        return self.step_count % 5, self.reward_scale * action, self.step_count == 5, False, {"crash": 0.0}


def run_small_cpi(env=Choice, **options):
    return sf.cpi(
        env, **{"workers": 0, "discount": 0.8, "reward_range": (0, 1), "max_steps": 40_000} | options
    )


def record_policies(model, **options):
    """Return the result of `sf.cpi`, and the policy of each iteration."""
    policies = []
    return sf.cpi(model, callback=lambda record, policy: policies.append(policy), **options), policies


class Corridor(gym.Env):
    """Four cells to cross. A fast step pays more, and may crash, which ends the episode.

    `evaluate` returns the exact values of a table of probabilities.
    """

    observation_space, action_space = gym.spaces.Discrete(5), gym.spaces.Discrete(2)
    CRASH_PROBABILITIES, FAST_REWARDS = np.array([0.01, 0.04, 0.1, 0.2]), np.array([2.0, 2.0, 2.0, 4.0])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cell = 0
        return 0, {}

    def step(self, action):
        noise, crash_sample = self.np_random.random(2)
        crash = bool(action and crash_sample < self.CRASH_PROBABILITIES[self.cell])
        reward = (self.FAST_REWARDS[self.cell] if action else 1.0) + noise - 0.5
        self.cell += 1
        return (
            self.cell,
            reward,
            crash or self.cell == 4,
            False,
            {"crash": float(crash), "slow": 1.0 - action},
        )

    @classmethod
    def evaluate(cls, policy, discount=1.0):
        """Return the expected sums of the reward, of each cost and of the steps."""
        fast = np.asarray(policy)[:4, 1]
        crashes = fast * cls.CRASH_PROBABILITIES
        weights = np.cumprod([1, *(discount * (1 - crashes[:-1]))])
        signals = {"return": 1 + fast * (cls.FAST_REWARDS - 1), "crash": crashes, "slow": 1 - fast}
        return {name: weights @ x for name, x in signals.items()} | {"steps": weights.sum()}


class Valve(gym.Env):
    """Five steps. The reward is −(action − obs)² plus Gaussian noise, and "wear" is |action|."""

    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))
    max_episode_steps = 5

    def __init__(self, noise=10.0):
        self.noise = noise

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count, self.obs = 0, self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return self.obs, {}

    def step(self, action):
        reward = -float((action[0] - self.obs[0]) ** 2) + self.noise * self.np_random.normal()
        self.step_count, self.obs = self.step_count + 1, self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return self.obs, reward, False, self.step_count == 5, {"wear": abs(float(action[0]))}


class OneStepArrayEnv:
    """A fast `ResettableVectorEnv` of one-step episodes. `sample_signals(actions, rng)` returns (N, K)."""

    env_count, failed = 4096, ()

    def __init__(self, sample_signals):
        self._sample_signals = sample_signals

    def reset(self, seeds):
        self._rng = np.random.default_rng(seeds[0])

    def get_observations(self):
        return ObservationBatch(np.zeros((self.env_count, 1), np.float32), None)

    def step_envs(self, indices, actions):
        return np.column_stack(self._sample_signals(actions, self._rng)).astype(float), indices, []


def run_array_cpi(sample_signals, limits, *, seed, delta=0.05, max_steps=20_000):
    """Run CPI from action 0 with a chooser that proposes action 1. Return the result and P(action 1)."""
    limits = normalize_limits(limits)
    env_spec = EnvSpec(
        name="OneStepArrayEnv",
        observations=ObservationSpec.from_space(gym.spaces.Discrete(1)),
        actions=ActionSpec.from_space(gym.spaces.Discrete(2)),
        signals=SignalReader(get_cost_names(limits)),
        uses_masks=False,
        max_episode_steps=1,
    )
    simulator = MeteredSimulator(
        OneStepArrayEnv(sample_signals),
        env_spec,
        declared_ranges=np.full((2, 1 + len(limits)), np.nan),
        max_samples=np.inf,
        max_steps=max_steps,
    )
    criterion = Criterion(
        discount=None, limit_discount=0.99, episode_length=1, max_rollout_steps=1, has_time_limit=True
    )
    search = UpdateSearch(
        PairedSampler(simulator, criterion, limits, seed=seed, shares_seeds=True),
        PairedEvaluator(simulator, criterion, limits, delta),
        SamplingState(SamplingCounters(remaining_delta=delta, round_steps=max_steps // 20), simulator),
    )
    config = CPIConfig(delta=delta)
    problem = SampledCPIProblem(search, FunctionChooser(lambda policy: [1]), None, config, max_steps)
    start = Mixture(env_spec.observations, env_spec.actions, [Component("table", np.array([[1.0, 0.0]]))])
    outcome = run_cpi_loop(problem, CPIOutcome(start), config, problem.initial_epsilon, CPIHooks())
    if outcome.error:
        raise outcome.error
    result = ResultBuilder(problem, start, 1, None).build_final_result(outcome)
    return result, result.table[0, 1]
