"""Improving an existing controller, with a guarantee that no update makes it worse.

A machine wears through five grades, and earns less in each. The controller replaces it only after a failure.
"""

import gymnasium as gym
import numpy as np

import surefoot as sf

RUN, REPLACE, FAILED = 0, 1, 5


class Machine(gym.Env):
    observation_space, action_space = gym.spaces.Discrete(FAILED + 1), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.grade = 0
        return self.grade, {}

    def step(self, action):
        if action == REPLACE:
            reward, self.grade = -8.0 if self.grade == FAILED else -2.0, 0
        else:
            reward = 1 - 0.2 * self.grade
            self.grade = min(self.grade + (self.np_random.random() < 0.2), FAILED)
        return self.grade, reward, False, False, {}


def replace_on_failure(grade):
    return REPLACE if grade == FAILED else RUN


if __name__ == "__main__":
    result = sf.cpi(Machine, start_policy=replace_on_failure, max_episode_steps=100, max_steps=500_000)
    print(result.headline, result.guarantees, sep="\n")
    print("Probability of replacing at each grade:", np.asarray(result.policy)[:, REPLACE].round(2))
    print("See", sf.report(result, out="machine.html"))
