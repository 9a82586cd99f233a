"""The adapters of gymnax, Brax, MuJoCo Playground and EnvPool, against plain loops over the real packages."""

from unittest import mock

import brax.envs
import envpool
import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnax.wrappers.purerl import GymnaxWrapper, LogWrapper
from mujoco_playground import registry

import surefoot as sf
from surefoot.envs.adapters.gymnax_env import make_gymnax_env


def push_right(obs):
    return 1


def assert_same_mean(bounds, samples):
    samples = np.asarray(samples, float)
    standard_error = np.std(samples) / np.sqrt(len(samples))
    assert bounds.mean == pytest.approx(np.mean(samples), abs=6 * standard_error + 1e-4)


def run_gymnax_episode(env, params, key):
    """Return the length of an episode of `push_right`, and its pole's last angle."""
    (_, state), length, terminated = env.reset(key, params), 0, False
    while not terminated:
        _, state, _, terminated, _, info = env.step(key, state, 1, params)
        length += 1
    return length, abs(info["final_observation"][2])


def get_angle_at_failure(step):
    angle = jnp.abs(step.next_obs[2])
    return {"angle": angle * (angle > 12 * 2 * np.pi / 360)}


@pytest.mark.parametrize("form", ["id", "pair", "wrapped"])
def test_gymnax_matches_a_plain_loop(form):
    env, params = gymnax.make("CartPole-v1")
    params = params.replace(force_mag=2.0)
    lengths, angles = np.transpose([run_gymnax_episode(env, params, jax.random.key(n)) for n in range(100)])
    given, env_kwargs = {
        "id": ("gymnax:CartPole-v1", {"force_mag": 2.0}),
        "pair": ((env, params), None),
        "wrapped": (lambda: (LogWrapper(env), params), None),
    }[form]
    certificate = sf.certify(
        push_right, given, {"angle": 1}, cost=get_angle_at_failure, env_kwargs=env_kwargs, episodes=300
    )
    assert_same_mean(certificate.return_, lengths)
    assert_same_mean(certificate.costs["angle"], angles)


def test_gymnax_id_builds_one_environment_and_routes_its_arguments():
    with mock.patch.object(gymnax, "make", wraps=gymnax.make) as make:
        assert make_gymnax_env("CartPole-v1", force_mag=2.0)[1].force_mag == 2.0
    assert make.call_count == 1
    env, params = make_gymnax_env("Catch-bsuite", rows=7, max_steps_in_episode=9)
    assert (env.rows, params.max_steps_in_episode) == (7, 9)


def test_gymnax_wrapper_that_skips_the_final_observation_is_refused():
    class Doubled(GymnaxWrapper):
        def step(self, *arguments):
            obs, *rest = self._env.step(*arguments)
            return 2 * obs, *rest

    with pytest.raises(sf.BadInput, match=r"Doubled.*final_observation"):
        sf.certify(push_right, Doubled(gymnax.make("CartPole-v1")[0]), {})


def test_gymnax_trains_within_a_limit_on_its_state():
    run = sf.train(
        "gymnax:CartPole-v1",
        {"off_center": sf.Limit(0.1, "step")},
        cost=lambda step: {"off_center": jnp.abs(step.info["state"].x) > 0.5},
        steps=1_000_000,
    )
    assert run.certificate.verdict == "met" and run.certificate.return_.mean > 400


def run_brax_episodes(env, action, step_count, metric):
    def run_episode(key):
        def step(state, _):
            state = env.step(state, action)
            return state, (state.reward, state.metrics[metric])

        return jax.lax.scan(step, env.reset(key), length=step_count)[1]

    rewards, metrics = jax.jit(jax.vmap(run_episode))(jax.random.split(jax.random.PRNGKey(0), 100))
    return rewards.sum(1), metrics.sum(1)


def test_brax_sums_repeated_actions_and_removes_training_wrappers():
    action = np.float32([0.3, -0.2])
    bare = brax.envs.get_environment("reacher", backend="spring")
    returns, distances = run_brax_episodes(bare, action, 12, "reward_dist")
    env = brax.envs.create("reacher", episode_length=12, action_repeat=2, batch_size=4, backend="spring")
    certificate = sf.certify(lambda obs: action, env, {"reward_dist": 0}, episodes=300)
    assert certificate.steps == 6 * certificate.episodes
    assert_same_mean(certificate.return_, returns)
    assert_same_mean(certificate.costs["reward_dist"], distances)


def test_brax_wrapper_over_an_autoreset_is_refused():
    with pytest.raises(sf.BadInput, match="AutoResetWrapper"):
        sf.certify(push_right, brax.envs.Wrapper(brax.envs.create("fast")), {})


def test_brax_run_resumes(tmp_path):
    run = sf.train("brax:fast", {}, steps=20_000, env_kwargs={"episode_length": 10}, out=tmp_path)
    assert run.certificate.return_.mean > 0
    assert sf.resume(tmp_path, steps=30_000).metrics[-1]["steps"] >= 30_000


def test_privileged_observations_are_hidden():
    seen = set()

    class Privileged(brax.envs.Wrapper):
        def reset(self, key):
            return self.add_entry(self.env.reset(key))

        def step(self, state, action):
            return self.add_entry(self.env.step(state, action))

        def add_entry(self, state):
            return state.replace(obs={"state": state.obs["state"], "privileged_state": jnp.ones(2)})

    def record_keys(obs):
        seen.update(obs)
        return np.ones(1)

    env = Privileged(brax.envs.get_environment("fast", obs_mode="dict_state"))
    sf.certify(record_keys, env, {}, max_episode_steps=3, episodes=30)
    assert seen == {"state"}


def test_playground_matches_a_plain_loop_and_trains():
    env_kwargs, metric = {"episode_length": 20}, "reward/centered"
    bare = registry.load("CartpoleBalance", config_overrides={"impl": "jax"})
    returns, centered = run_brax_episodes(bare, np.ones(1, np.float32), 20, metric)
    env, limits = "mujoco_playground:CartpoleBalance", {metric: 25}
    certificate = sf.certify(lambda obs: np.ones(1), env, limits, env_kwargs=env_kwargs, episodes=300)
    assert_same_mean(certificate.return_, returns)
    assert_same_mean(certificate.costs[metric], centered)
    run = sf.train(env, limits, env_kwargs=env_kwargs, steps=20_000)
    assert run.certificate.return_.mean > certificate.return_.mean


def test_playground_on_warp_is_refused():
    with pytest.raises(sf.BadInput, match="impl"):
        sf.certify(push_right, "mujoco_playground:CartpoleBalance", {}, env_kwargs={"impl": "warp"})


@pytest.mark.parametrize("batch_size", [8, 3])
def test_envpool_follows_the_seed_and_keeps_its_rows_in_order(batch_size):
    def balance(obs):
        return int(obs[2] + obs[3] > 0)

    def certify(policy, seed):
        pool = envpool.make_gymnasium("CartPole-v1", num_envs=8, batch_size=batch_size, max_episode_steps=50)
        cost = lambda step: {"angle": abs(step.next_obs[2])}  # noqa: E731
        return sf.certify(policy, pool, {"angle": 9}, cost=cost, episodes=200, seed=seed)

    first, repeated, other = (certify(balance, seed) for seed in (0, 0, 1))
    assert first == repeated and first.costs["angle"].mean != other.costs["angle"].mean
    assert first.return_.mean == 50
    expected = sf.certify(push_right, "CartPole-v1", {}, episodes=500).return_.mean
    assert certify(push_right, 0).return_.mean == pytest.approx(expected, abs=0.3)


def test_envpool_trains():
    run = sf.train("envpool:CartPole-v1", {}, env_kwargs={"max_episode_steps": 100}, steps=20_000)
    assert run.certificate.return_.mean > 60


@pytest.mark.parametrize(
    ("name", "suggestion"),
    [
        ("gymnax:CartPol-v1", "CartPole-v1"),
        ("brax:hoper", "hopper"),
        ("mujoco_playground:CartpoleBalanse", "CartpoleBalance"),
        ("envpool:Pendulm-v1", "Pendulum-v1"),
    ],
)
def test_unknown_id_gets_a_suggestion(name, suggestion):
    with pytest.raises(sf.BadInput, match=suggestion):
        sf.check_env(name)
