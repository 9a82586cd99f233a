"""Costs with known means, and certificates of them without an environment. The benchmarks use them too."""

import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import NamedTuple

import gymnasium as gym
import numpy as np
from scipy import signal, stats

import surefoot as sf
from surefoot.constraints.limit import normalize_limits
from surefoot.core.sampling_requirements import SamplingRequirements
from surefoot.core.trajectory import EpisodeStatistics
from surefoot.evaluation.certifier import Certifier
from surefoot.evaluation.episode_sampler import EpisodeSampler
from surefoot.evaluation.rollout_source import EvaluationBudget
from surefoot.evaluation.sequential_test import sample_until_decided

EPISODES, STEPS = 2000, 100_000


class Law(NamedTuple):
    draw: Callable  # (rng, shape) -> costs
    mean: float
    loose_limit: float  # well above the mean
    options: dict  # of the limit
    episodes: int = EPISODES
    # For a heavy tail, cap -> (E[min(cost, cap)], P(cost > cap)). Other laws are judged on the plain mean.
    compute_capped: Callable | None = None


def make_law(draw, mean, std, **options):
    """The loose limit is six standard errors above the mean."""
    return Law(draw, mean, mean + 6 * std / math.sqrt(EPISODES), options)


def make_autoregressive_law(autocorrelation):
    def draw(rng, shape):
        return 10 + signal.lfilter(
            [np.sqrt(1 - autocorrelation**2)], [1, -autocorrelation], rng.normal(size=shape), axis=0
        )

    return Law(draw, 10.0, 11.0, {"kind": "step"})


def draw_rare_costs(rng, shape):
    return rng.uniform(0, 200, shape) * (rng.random(shape) < 0.02)


def draw_faulty_machines(rng, shape):
    """One reset in five draws a machine that costs 1 at every step; the others cost 0.02."""
    return np.broadcast_to(np.where(rng.random(shape[1]) < 0.2, 1.0, 0.02), shape)


def compute_capped_lognormal(cap):
    exceedance = stats.norm.sf(math.log(cap) / 2)
    return math.exp(2) * stats.norm.cdf(math.log(cap) / 2 - 2) + cap * exceedance, exceedance


LAWS = {
    "bernoulli": make_law(lambda rng, shape: rng.random(shape) < 0.05, 0.05, 0.218, kind="probability"),
    "rare and large, with a range": make_law(draw_rare_costs, 2.0, 16.21, bounds=(0, 200)),
    "rare and large": make_law(draw_rare_costs, 2.0, 16.21),
    "uniform, with a range": make_law(lambda rng, shape: rng.random(shape), 0.5, 0.2887, bounds=(0, 1)),
    "lognormal": make_law(lambda rng, shape: rng.lognormal(size=shape), np.exp(0.5), 2.161),
    "pareto 3": make_law(lambda rng, shape: 1 + rng.pareto(3, shape), 1.5, 0.866),
    "signed": make_law(lambda rng, shape: rng.normal(-1, 3, shape), -1.0, 3.0),
    "lognormal, sigma 2": Law(
        lambda rng, shape: rng.lognormal(0, 2, shape), math.exp(2), 2 * math.exp(2), {}, 1000,
        compute_capped_lognormal,
    ),
    "pareto 1.5": Law(
        lambda rng, shape: 1 + rng.pareto(1.5, shape), 3.0, 6.0, {}, 1000,
        lambda cap: (3 - 2 / math.sqrt(cap), cap**-1.5),
    ),
    "autocorrelated 0.9": make_autoregressive_law(0.9),
    "autocorrelated 0.995": make_autoregressive_law(0.995),
    "faulty machine": Law(draw_faulty_machines, 0.216, 0.8, {"kind": "step"}),
}  # fmt: skip


def _make_episodes(costs):
    """Return an episode of one step for each of `costs`, of shape (steps, environments)."""
    return EpisodeStatistics(
        values=np.column_stack([np.zeros(costs.size), costs.ravel()]),
        lengths=np.ones(costs.size, int),
        env_indices=np.indices(costs.shape)[1].ravel(),
        truncated=np.zeros(costs.size, bool),
        failed=np.zeros(costs.size, bool),
    )


_NO_EPISODES = _make_episodes(np.zeros((0, 1)))


class SyntheticRunner:
    """Plays `draw(shape)`, costs of shape (steps, environments). Each step is an episode, if any end."""

    def __init__(self, draw, limit, row_count, env_count, rollout_length, is_continuing=False):
        self._draw, self._shape = draw, (row_count, env_count)
        self.limits, self.requirements = normalize_limits({"cost": limit}), SamplingRequirements()
        self.is_continuing, self.has_episodes = is_continuing, not is_continuing
        self.max_episode_steps, self.max_observed_length = None, 1
        self.rollout_length, self.collector = rollout_length, SimpleNamespace(env_count=env_count)

    def create_episode_recorder(self):
        return None

    def restart(self, rng):
        self._costs, self._row = np.asarray(self._draw(self._shape), float), 0

    def collect(self, policy, rng):
        block = self._costs[self._row : self._row + self.rollout_length]
        self._row += self.rollout_length
        assert len(block)
        episodes = _NO_EPISODES if self.is_continuing else _make_episodes(block)
        sums = np.full((block.shape[1], 3), float(len(block)))
        sums[:, 2] = block.sum(axis=0)
        return SimpleNamespace(episodes=episodes, sums=sums, steps=block.size)


def certify_runner(runner, budget, observed_max=0.0):
    sampler = EpisodeSampler(runner, None, np.random.default_rng(0), budget)
    return sample_until_decided(sampler, Certifier(runner.limits, 0.95, np.array([observed_max])))


def certify_costs(costs, limit, observed_max=0.0):
    """The samples are exactly `costs`, in a rotated order: the pilot's episodes are repeated at the end."""
    runner = SyntheticRunner(lambda shape: np.resize(costs, shape), limit, 2 * len(costs) + 10, 1, len(costs))
    return certify_runner(runner, EvaluationBudget(episodes=len(costs)), observed_max)


def simulate_certificates(law, limit_value, count, seed):
    rng, limit = np.random.default_rng(seed), sf.Limit(limit_value, **law.options)
    for index in range(count):
        if limit.constraint.is_per_step:
            shape = {"row_count": STEPS // 8, "env_count": (1, 8)[index % 2], "rollout_length": 250}
        else:
            shape = {"row_count": 2 * law.episodes, "env_count": 1, "rollout_length": 2 * law.episodes}
        runner = SyntheticRunner(
            lambda size: law.draw(rng, size), limit, **shape, is_continuing=limit.constraint.is_per_step
        )
        yield certify_runner(runner, EvaluationBudget(episodes=law.episodes, steps=STEPS))


def count_false_claims(name, certificates, seed=0):
    """Count the false claims when the true mean is 0.05% above the limit.

    For a heavy tail, that is either upper bound being wrong. For other laws it is any "met".
    """
    law, false_count = LAWS[name], 0
    for certificate in simulate_certificates(law, law.mean - 5e-4 * abs(law.mean), certificates, seed):
        cost = certificate.costs["cost"]
        if law.compute_capped:
            capped_mean, exceedance = law.compute_capped(cost.cap)
            false_count += bool(capped_mean > cost.upper or exceedance > cost.exceedance_probability)
        else:
            false_count += certificate.verdict == "met"
    return false_count


def count_met(name, certificates, seed=0):
    """Count the certificates that say "met" when the true mean is well below the limit."""
    simulated = simulate_certificates(LAWS[name], LAWS[name].loose_limit, certificates, seed)
    return sum(certificate.verdict == "met" for certificate in simulated)


def choose_first_action(obs):
    return 0


class CostProcess(gym.Env):
    """Step t of an episode, from 1, costs `get_cost(env, t)`. `env.draw` is uniform, from the last reset."""

    def __init__(self, get_cost, length=None):
        self.get_cost, self.length = get_cost, length
        self.observation_space, self.action_space = gym.spaces.Box(0, np.inf, (1,)), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.draw = 0, self.np_random.random()
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.t += 1
        return (
            np.zeros(1, np.float32),
            1.0,
            False,
            self.t == self.length,
            {"cost": self.get_cost(self, self.t)},
        )
