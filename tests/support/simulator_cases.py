"""One case with a known expected cost for each kind of imperfect simulator. The benchmarks use them too."""

import functools
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import gymnasium as gym

import simulators
import surefoot as sf
from simulators import Simulator, idle


class Case(NamedTuple):
    make: Callable  # seed -> the environment, as `certify` takes it
    expected_cost: float
    kind: str = "episode"
    policy: Callable = idle
    options: dict | None = None


def with_seed(env, **env_kwargs):
    return lambda seed: functools.partial(env, seed=seed, **env_kwargs)


class Noisy(Simulator):
    """Costs the action times a noise of mean 1."""

    length = 4
    cost_ranges = {"cost": (0, 2)}  # noqa: RUF012

    def compute_cost(self, action):
        return action[0] * self.np_random.uniform(0, 2)


class LowPassFilter:
    """Rises from 0 towards 1, halving the distance at each step."""

    state = 0.0

    def __call__(self, obs):
        self.state += 0.5 * (1 - self.state)
        return [self.state]


class FaultyMachine(Simulator):
    """A continuing task. One reset in five draws a machine that costs 0.5 a step; the others cost 0.1."""

    length = None

    def reset(self, *, seed=None, options=None):
        result = super().reset(seed=seed)
        self.rate = 0.5 if self.np_random.random() < 0.2 else 0.1
        return result

    def compute_cost(self, action):
        return self.rate


CASES = {
    "generator seeded in the constructor": Case(with_seed(simulators.ConstructorSeeded), 0.1, "probability"),
    "global generator seeded in the constructor": Case(
        with_seed(simulators.GloballySeeded), 0.1, "probability"
    ),
    "default seed in reset": Case(with_seed(simulators.DefaultSeeded), 0.1, "probability"),
    "generator that cannot be found": Case(with_seed(simulators.OpaquelySeeded), 0.1, "probability"),
    "a year of data in order": Case(with_seed(simulators.Calendar, noise=1.0), 10),
    "one process-wide simulator": Case(with_seed(simulators.SharedOven), simulators.SharedOven.expected_cost),
    "a second instance raises": Case(with_seed(simulators.Licensed), 0.1, "probability"),
    "module setting, in a worker": Case(with_seed(simulators.Loaded), 20, options={"workers": 1}),
    "action changed in place": Case(
        lambda seed: simulators.ScalesAction,
        2.5,
        options={"cost": lambda x: {"cost": x.action[0] * x.info["cost"]}},
    ),
    "undeclared autoreset mode": Case(lambda seed: simulators.SameStepVector(Noisy), 2),
    "range behind a wrapper": Case(lambda seed: lambda: gym.wrappers.TimeLimit(gym.Wrapper(Noisy()), 4), 2),
    "controller with memory": Case(lambda seed: Noisy, 0.5 + 0.75 + 0.875 + 0.9375, policy=LowPassFilter()),
    "raises in 2% of episodes": Case(with_seed(simulators.Flaky, chance=0.1), 0.1, "probability"),
    "continuing, one machine in five faulty": Case(
        lambda seed: FaultyMachine, 0.18, "step", options={"steps": 6000}
    ),
}


def count_met(case, limit_ratio, seeds):
    """Count the verdicts of "met" with a limit of `limit_ratio` times the expected cost."""
    limits = {"cost": sf.Limit(limit_ratio * case.expected_cost, case.kind)}
    with mock.patch.object(simulators, "LOAD", 2):
        certificates = (
            sf.certify(case.policy, case.make(seed), limits, seed=seed, **(case.options or {}))
            for seed in seeds
        )
        return sum(certificate.verdict == "met" for certificate in certificates)
