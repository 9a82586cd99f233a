"""Rejax's PPO on gymnax's Pendulum-v1, with the settings of its repository's configs/gymnax/pendulum.yaml.

Its argument is the seed, and it prints its result as JSON. It runs in Rejax's own virtual environment.
"""

import json
import sys
import time

# Rejax runs at least one iteration of 10,000 steps for each `eval_freq`, so it takes 750,000 steps.
SETTINGS = {
    "agent_kwargs": {"activation": "swish"},
    "num_envs": 100,
    "num_steps": 100,
    "num_epochs": 10,
    "num_minibatches": 10,
    "learning_rate": 0.001,
    "max_grad_norm": 10,
    "total_timesteps": 150_000,
    "eval_freq": 2000,
    "gamma": 0.995,
    "ent_coef": 0.0,
    "normalize_observations": True,
}
FINAL_EPISODES = 10_000


def train_ppo(seed):
    start = time.perf_counter()
    import jax
    from gymnax.environments import Pendulum
    from rejax import PPO
    from rejax.evaluate import evaluate

    class LegacyPendulum(Pendulum):
        """Returns the five values of gymnax 0.x. Rejax cannot copy gymnax's own wrapper for this."""

        def step(self, *arguments):
            obs, state, reward, terminated, truncated, info = super().step(*arguments)
            return obs, state, reward, terminated | truncated, info

    env = LegacyPendulum()
    params = env.default_params
    ppo = PPO.create(env=env, skip_initial_evaluation=True, **SETTINGS)
    # Its own evaluations would take more steps than its training.
    ppo = ppo.replace(eval_callback=lambda ppo, state, key: ())
    state, _ = jax.block_until_ready(jax.jit(ppo.train)(jax.random.PRNGKey(seed)))
    result = {"seconds": time.perf_counter() - start, "cpu_seconds": time.process_time()}
    _, returns = evaluate(ppo.make_act(state), jax.random.PRNGKey(0), env, params, FINAL_EPISODES)
    return result | {"steps": int(state.global_step), "return": float(returns.mean())}


print(json.dumps(train_ppo(int(sys.argv[1]))))
