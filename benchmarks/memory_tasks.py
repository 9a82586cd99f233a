"""Partially observed tasks, each with a fully observed form. It imports no Surefoot, so a peer can use it."""

import gymnasium as gym

PENDULUM = "Pendulum without velocity"
#: The limits and the steps of training.
TASKS = {
    PENDULUM: ({"effort": 60}, 1_000_000),
    "PositionOnlyCartPoleEasy": ({}, 200_000),
    "RepeatPreviousEasy": ({}, 200_000),
    "RepeatFirstEasy": ({}, 200_000),
}


class _Pendulum(gym.Wrapper):
    def __init__(self, is_fully_observed):
        super().__init__(gym.make("Pendulum-v1", disable_env_checker=True))
        self._size = 3 if is_fully_observed else 2
        high = self.env.observation_space.high[: self._size]
        self.observation_space = gym.spaces.Box(-high, high)

    def reset(self, *, seed=None, options=None):
        obs, info = self.env.reset(seed=seed, options=options)
        return obs[: self._size], info

    def step(self, action):
        obs, reward, terminated, truncated, _ = self.env.step(action)
        return obs[: self._size], reward, terminated, truncated, {"effort": min(abs(float(action[0])), 2.0)}


class _FullState(gym.ObservationWrapper):
    """Observes the Markov state that a POPGym task provides."""

    def __init__(self, env):
        super().__init__(env)
        self.observation_space = env.state_space

    def observation(self, observation):
        return self.env.get_state()


def make_task(name, is_fully_observed=False):
    if name == PENDULUM:
        return _Pendulum(is_fully_observed)
    import popgym.envs

    env = getattr(popgym.envs, name)()
    return _FullState(env) if is_fully_observed else env
