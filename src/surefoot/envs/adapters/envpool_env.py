"""The adapter of EnvPool, which ignores the seed of `reset` and may return its rows in any order."""

import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np

from surefoot.core.errors import make_unknown_name_error
from surefoot.envs.adapters.gymnasium_vector import VectorEnvFactory
from surefoot.envs.instance import EnvInstance

if TYPE_CHECKING:
    from envpool.python.protocol import EnvPool

DEFAULT_ENV_COUNT = 16
_SEED_RANGE = 2**30  # EnvPool adds each row's index to a 32-bit seed


def make_envpool(env_id: str, /, **env_kwargs: object) -> EnvPool:
    """Make `envpool:env_id`, with the arguments of `envpool.make_gymnasium`."""
    import envpool

    if env_id not in envpool.list_all_envs():
        raise make_unknown_name_error("EnvPool environment", env_id, envpool.list_all_envs())
    return envpool.make_gymnasium(env_id, **{"num_envs": DEFAULT_ENV_COUNT, **env_kwargs})


@dataclass
class EnvPoolFactory(VectorEnvFactory):
    def __post_init__(self) -> None:
        pool = self.instance.env
        make = functools.partial(SeededEnvPool, type(pool), type(pool.spec), pool.config)
        self.instance.close()
        self.instance = EnvInstance(make(), self.make and make, owned=True)

    @classmethod
    def accepts(cls, env: Any) -> bool:
        return type(env).__name__.endswith("GymnasiumEnvPool")


class SeededEnvPool(gym.vector.VectorEnv):
    """A synchronous pool of the given config, which is rebuilt for each seed."""

    def __init__(self, pool_class: type, spec_class: Any, config: dict[str, object]) -> None:
        self.pool_class, self.spec_class = pool_class, spec_class
        self.config = config | {"batch_size": config["num_envs"], "env_seed": [], "seed": 0}
        self._pool = self._create_pool(0)
        self.num_envs, self.max_episode_steps = self._pool.num_envs, config["max_episode_steps"]
        self.single_observation_space = self._pool.single_observation_space
        self.single_action_space = self._pool.single_action_space
        self.observation_space = gym.vector.utils.batch_space(self.single_observation_space, self.num_envs)
        self.action_space = gym.vector.utils.batch_space(self.single_action_space, self.num_envs)
        self.metadata = {"autoreset_mode": gym.vector.AutoresetMode.NEXT_STEP}

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            # Hashing keeps the rows of nearby seeds apart.
            self._pool = self._create_pool(int(np.random.default_rng(seed).integers(_SEED_RANGE)))
        return self._pool.reset(options=options)

    def step(self, actions: Any) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        return self._pool.step(actions)

    def _create_pool(self, seed: int) -> EnvPool:
        return self.pool_class(self.spec_class(self.spec_class.gen_config(**self.config | {"seed": seed})))
