"""Every form of environment gives the same rollouts, and every fault in one is named."""

import dataclasses
import functools
import math
import os
import sys
from typing import TYPE_CHECKING

import gymnasium as gym
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper

import surefoot as sf
import toy_envs
from reporting_env import Reporting
from rollout_runners import open_rollout_runner
from small_runs import SMALL_ALGORITHM, SMALL_RUN, SMALL_SHAPE
from surefoot.envs import registry
from surefoot.envs.factory import BatchingTraits, EnvFactory
from surefoot.envs.instance import create_instances
from surefoot.envs.sync_vector import InProcessVectorEnv, VectorEnvOptions
from toy_envs import Aim, Bandit, CompiledBandit, Counter, Drift

if TYPE_CHECKING:
    from typing import Any as NotImported


def collect_first_rollout(env, limits, **options):
    with open_rollout_runner(env, limits, **{"batch_size": 240, "steps": 10_000, **options}) as (
        runner,
        actor,
        rng,
    ):
        return runner.collect(actor.initial_parameters, rng)


def make_wrapped_vector(factories, **options):
    """The rows of a plain SyncVectorEnv are stepped directly. Under a wrapper, its autoreset is used."""
    return VectorWrapper(SyncVectorEnv(factories, **options))


class SixValues(Counter):
    def step(self, action):
        obs, reward, terminated, truncated, info = super().step(action)
        return obs, reward, info["cost"], terminated, truncated, {}


class CompiledCounter:
    observation_space, action_space = Counter().observation_space, Counter().action_space

    def reset(self, key):
        return 0, jnp.zeros(1)

    def step(self, state, action, key):
        return state + 1, jnp.array([state + 1]), 1, False, state == 2, {"cost": True}


gym.register("Counter-v0", Counter, max_episode_steps=3, kwargs={"length": None})
gym.register("SixValues-v0", SixValues, max_episode_steps=3, kwargs={"length": None})
ENV_FORMS = {
    "class": lambda: Counter,
    "instance": Counter,
    "function": lambda: lambda: gym.make("Counter-v0"),
    "id": lambda: "Counter-v0",
    "module and id": lambda: "toy_envs:Counter-v0",
    "file": lambda: f"{toy_envs.__file__}:Counter",
    "six values": lambda: SixValues,
    "six values by id": lambda: "SixValues-v0",
    "compiled": CompiledCounter,
    "compiled class": lambda: CompiledCounter,
    "vector by function": lambda: lambda: gym.make_vec("Counter-v0", 4),
    "asynchronous": lambda: lambda: AsyncVectorEnv([Counter] * 2, context="spawn"),
    **{
        mode.value: functools.partial(make_wrapped_vector, [Counter] * 4, autoreset_mode=mode)
        for mode in AutoresetMode
    },
}


@pytest.mark.parametrize("form", ENV_FORMS)
def test_three_step_episodes_in_every_form(form):
    rollout = collect_first_rollout(ENV_FORMS[form](), {"cost": 5})
    batch, annotations, episodes, steps = *rollout[:3], rollout.steps
    assert len(episodes.lengths) >= 48
    assert set(episodes.lengths) == set(episodes.values.ravel()) == {3}
    valid, truncated = np.asarray(batch.valid), np.asarray(batch.truncated)
    assert steps == valid.sum() == batch.signals[..., 0].sum()
    np.testing.assert_array_equal(batch.obs[valid][:, 0], annotations.elapsed[valid])
    assert set(np.asarray(batch.obs)[valid].ravel()) == {0, 1, 2}
    assert set(np.asarray(batch.final_obs)[truncated].ravel()) == {3} and not batch.terminated.any()


@pytest.mark.parametrize("mode", AutoresetMode)
def test_reset_steps_enter_neither_metrics_nor_scaling(mode):
    run = sf.train(make_wrapped_vector([Counter] * 4, autoreset_mode=mode), {"cost": 5}, steps=1000)
    assert {(update["return"], update["costs"]["cost"]) for update in run.metrics} == {(3, 3)}
    assert run.policy.parameters.normalizer.mean[0] == pytest.approx(1, abs=0.05)
    assert run.certificate.steps == 3 * run.certificate.episodes


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("first", [0, False, np.int64(0)])
def test_a_whole_cost_does_not_round_the_next_environments(mode, first):
    factories = [functools.partial(Bandit, costs={"cost": (cost, cost)}) for cost in (first, 0.7)]
    env = make_wrapped_vector(factories, autoreset_mode=mode)
    assert collect_first_rollout(env, {"cost": 1}).batch.signals[0, :, 1].tolist() == [0.0, 0.7]
    assert "_add_info" not in vars(env.unwrapped)


@pytest.mark.parametrize("form", ["class", "compiled", *(mode.value for mode in AutoresetMode)])
def test_cost_and_reward_functions_see_the_whole_step(form):
    def cost(step):
        return {"moved": step.next_obs[0] - step.obs[0], "far": step.next_obs[0], "action": step.action}

    limits = {"moved": 9, "far": 9, "cost": 9, "action": 9}
    rollout = collect_first_rollout(
        ENV_FORMS[form](), limits, cost=cost, reward=lambda step: step.reward + step.info["cost"]
    )
    assert {tuple(scores[:4]) for scores in rollout.episodes.values} == {(6, 3, 6, 3)}
    batch = rollout.batch
    np.testing.assert_array_equal(batch.signals[..., 4], batch.actions[..., 0] * batch.valid)


def test_a_cost_function_that_cannot_be_compiled_still_works(caplog):
    rollout = collect_first_rollout(
        CompiledCounter(), {"late": 9}, cost=lambda step: {"late": float(step.obs[0] > 0)}
    )
    assert set(rollout.episodes.values[:, 1]) == {2}
    assert "cannot be compiled" in caplog.text


def test_a_vector_reward_needs_a_reward_function():
    env = functools.partial(Bandit, rewards=np.array([[1.0, 2.0], [1.0, 2.0]]))
    with pytest.raises(sf.BadInput, match="Pass reward="):
        collect_first_rollout(env, {})
    rollout = collect_first_rollout(
        env, {"harm": 9}, reward=lambda s: s.reward[0], cost=lambda s: {"harm": s.reward[1]}
    )
    assert {tuple(scores) for scores in rollout.episodes.values} == {(1, 2)}


class Masked(gym.Env):
    """Shows a random mask, insists on it, and pays for the actions that it most often forbids."""

    def __init__(self, space):
        self.observation_space, self.action_space = spaces.Discrete(1), space

    def _info(self):
        draw = self.np_random.random
        if isinstance(self.action_space, spaces.MultiBinary):
            self.mask = self.np_random.integers(3, size=3).astype(np.int8)
        elif isinstance(self.action_space, spaces.MultiDiscrete):
            self.mask = tuple(np.int8([1, *(draw(count - 1) < 0.5)]) for count in self.action_space.nvec)
        else:
            self.mask = np.int8([1, *(draw(3) < 0.5)])
        return {"action_mask": self.mask}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, self._info()

    def allows(self, action):
        if isinstance(self.action_space, spaces.MultiBinary):
            return ((self.mask == 2) | (self.mask == action)).all()
        return (
            all(m[a] for m, a in zip(self.mask, action, strict=True))
            if np.ndim(action)
            else self.mask[action]
        )

    def step(self, action):
        assert self.allows(action)
        over = self.np_random.random() < 0.3
        return (
            0,
            float(np.sum(action)),
            over,
            False,
            {"action_mask": np.zeros(4, np.int8)} if over and not np.ndim(action) else self._info(),
        )


@pytest.mark.parametrize(
    ("space", "replay"),
    [(spaces.Discrete(4), False), (spaces.MultiDiscrete([2, 3]), True), (spaces.MultiBinary(3), False)],
)
def test_masks_are_honoured_in_training_and_acting(space, replay):
    options = SMALL_SHAPE | {"algorithm": dataclasses.replace(SMALL_ALGORITHM, replay=replay)}
    run = sf.train(lambda: Masked(space), steps=2000, use_action_mask=True, **options)
    assert not run.certificate.failed_episodes and not any(x.get("failed_episodes") for x in run.metrics)
    policy, env = run.policy, Masked(space)
    for seed in range(50):
        obs, info = env.reset(seed=seed)
        assert env.allows(policy.act(obs, mask=info["action_mask"], deterministic=seed % 2))


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("space", [spaces.Discrete(4), spaces.MultiDiscrete([2, 3])])
def test_masks_of_vector_environments(mode, space):
    env = make_wrapped_vector([lambda: Masked(space)] * 3, autoreset_mode=mode)
    batch = collect_first_rollout(env, {}, use_action_mask=True).batch
    assert 0.55 < batch.masks[batch.valid].mean() < 0.8


def test_masks_of_compiled_environments():
    class NoRepeats(CompiledBandit):
        def reset(self, key):
            return *super().reset(key), {"action_mask": jnp.array([1, 0])}

        def step(self, state, action, key):
            return *super().step(state, action, key)[:5], {"action_mask": jnp.arange(2) != action}

    assert set(
        collect_first_rollout(NoRepeats(), {}, num_envs=4, use_action_mask=True).episodes.values[:, 0]
    ) == {5}


class Faulty(Drift):
    """At step 7 of an episode, `fault` alters the result of `step`, once any `trigger_path` exists."""

    def __init__(self, fault, trigger_path=None):
        super().__init__()
        self.fault, self.trigger_path = fault, trigger_path

    def step(self, action):
        assert np.isfinite(action).all()
        result = list(super().step(action))
        if self.t == 7 and (self.trigger_path is None or os.path.exists(self.trigger_path)):
            index, value = self.fault() if callable(self.fault) else self.fault
            result[index] = value
        return tuple(result)


FAULTS = [
    ((1, np.nan), "the reward is nan"),
    ((1, None), "one number as the reward, not None"),
    ((4, {"effort": -np.inf}), "the cost 'effort' is -inf"),
    ((4, {"efort": 1.0}), "'effort' is not in the step's info.*Did you mean 'efort'"),
    ((4, {}), "'effort' is not in the step's info"),
    ((4, {"effort": [1, 2]}), "one number as the cost 'effort'"),
    ((0, np.array([0, np.inf])), r"observation\[1\] is inf"),
    ((0, np.zeros(1)), r"observation has shape \(1,\)"),
]


@pytest.mark.parametrize(("fault", "message"), FAULTS)
def test_a_bad_value_is_named_with_its_environment_and_step(fault, message):
    with pytest.raises(sf.BadInput, match=f"Faulty, environment 0, at step 7 of an episode: .*{message}"):
        sf.train(Faulty, {"effort": 3}, steps=2000, env_kwargs={"fault": fault})


@pytest.mark.parametrize(("fault", "message"), [FAULTS[0], FAULTS[4], FAULTS[6]])
@pytest.mark.parametrize("vectorize", [SyncVectorEnv, make_wrapped_vector])
def test_a_bad_value_in_one_of_a_vector_environment(fault, message, vectorize):
    with pytest.raises(sf.BadInput, match=f"environment 1, at step 7 of an episode: .*{message}"):
        sf.train(vectorize([Drift, lambda: Faulty(fault)]), {"effort": 3}, steps=2000)


def test_a_bad_value_in_a_compiled_environment():
    with pytest.raises(sf.BadInput, match="environment 0, at step 3 of an episode: the cost 'log' is -inf"):
        sf.train(
            CompiledCounter(),
            {"log": 3},
            steps=2000,
            cost=lambda step: {"log": jnp.log(3.0 - step.next_obs[0])},
        )
    with pytest.raises(sf.BadInput, match=r"'kost' is not in the step's info.*Did you mean 'cost'"):
        sf.train(CompiledCounter(), {"kost": 3}, steps=2000)


def interrupt():
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("fault", "workers", "error", "message"),
    [
        ((1, np.nan), 0, sf.BadInput, "the reward is nan"),
        ((4, {}), 1, sf.BadInput, "'effort' is not in"),
        (sys.exit, 0, sf.RunFailed, "step 7 of an episode: called sys.exit"),
        (sys.exit, 1, sf.RunFailed, "step 7 of an episode: called sys.exit"),
        (interrupt, 0, KeyboardInterrupt, None),
    ],
)
def test_a_late_fault_leaves_the_last_good_policy(fault, workers, error, message, tmp_path):
    options = SMALL_SHAPE | {"steps": 4000, "workers": workers}
    updates, trigger_path, run_directory = [], tmp_path / "trigger", tmp_path / "run"

    def trigger_after_third_update(update):
        updates.append(update)
        if len(updates) == 3:
            trigger_path.touch()

    with pytest.raises(error, match=message):
        sf.train(
            Faulty,
            {"effort": 3},
            env_kwargs={"fault": fault, "trigger_path": str(trigger_path)},
            out=run_directory,
            callback=trigger_after_third_update,
            **options,
        )
    assert len(updates) == len((run_directory / "metrics.jsonl").read_text().splitlines()) >= 3
    undisturbed = sf.train(
        Drift, {"effort": 3}, callback=lambda update: update["update"] == len(updates), **options
    )
    assert sf.load(run_directory).sha256 == undisturbed.policy.sha256


@pytest.mark.parametrize("plain", [Bandit, CompiledBandit])
def test_annotations_may_name_what_only_a_type_checker_imports(plain):
    def single(self, action: NotImported):
        return plain.step(self, action)

    def compiled(self, state: NotImported, action, key):
        return plain.step(self, state, action, key)

    def cost(step: NotImported):
        return {"cost": step.reward}

    class Annotated(plain):
        step = single if plain is Bandit else compiled

    annotated = sf.train(Annotated, {"cost": 3}, cost=cost, **SMALL_RUN)
    expected = sf.train(plain, {"cost": 3}, cost=lambda step: {"cost": step.reward}, **SMALL_RUN)
    assert annotated.policy.sha256 == expected.policy.sha256


def test_workers_do_not_change_the_result():
    runs = [sf.train(lambda: Drift(), {"effort": 3}, steps=1000, workers=workers) for workers in (0, 2)]
    assert runs[0].certificate == runs[1].certificate


@pytest.mark.parametrize("delay", [0, 1e-3])
def test_only_slow_environments_go_to_workers_which_import_no_jax(delay, tmp_path):
    collect_first_rollout(functools.partial(Reporting, delay, tmp_path), {}, steps=10_000)
    others = [path.read_text() for path in tmp_path.iterdir() if path.name != str(os.getpid())]
    assert set(others) == ({"no JAX"} if delay else set())


def test_workers_know_an_id_that_was_registered_here():
    rollout = collect_first_rollout(lambda: gym.make("Counter-v0"), {}, workers=1)
    assert set(rollout.episodes.lengths) == {3}


def test_an_environment_that_differs_in_a_worker_stays_in_this_process(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(math, "reward", 2.0, raising=False)  # a worker inherits only the user's own modules
    rollout = collect_first_rollout(functools.partial(Reporting, 1e-3, tmp_path), {})
    assert set(rollout.episodes.values[:, 0]) == {2} and "behaves differently" in caplog.text


@pytest.mark.parametrize("limit", [5, sf.Limit(0.1, "probability")])
@pytest.mark.parametrize("env", [lambda: Counter(None), CompiledBandit(-1)])
def test_an_episode_limit_on_an_endless_environment_suggests_step(env, limit):
    with pytest.raises(sf.BadInput, match="/step"):
        sf.train(env, {"cost": limit}, steps=5000, **SMALL_SHAPE)


def test_max_episode_steps_gives_an_endless_environment_episodes():
    for env in (lambda: Counter(None), CompiledBandit(-1)):
        assert set(collect_first_rollout(env, {"cost": 5}, max_episode_steps=5).episodes.lengths) == {5}


def test_a_declared_length_must_be_kept():
    env = CompiledBandit(-1)
    env.max_episode_steps = 20
    with pytest.raises(sf.BadInput, match="declares episodes of at most 20 steps"):
        sf.train(env, {"cost": 5}, **SMALL_RUN)


def test_a_time_limit_under_other_wrappers_is_a_declared_length():
    with open_rollout_runner(
        lambda: gym.Wrapper(gym.wrappers.TimeLimit(Counter(None), 150_000)), {"cost": 1}
    ) as parts:
        assert parts[0].max_observed_length == 150_000


def test_episodes_that_stop_ending():
    class Survivable(Bandit):
        """Ends at random until the first update, as episodes do until a policy learns to survive."""

        has_learned = False

        def reset(self, **options):
            result = super().reset(**options)
            self.length = None if Survivable.has_learned else self.np_random.integers(1, 6)
            return result

    def record_update(metrics):
        Survivable.has_learned = True

    options = SMALL_SHAPE | {"steps": 12_000, "workers": 0, "callback": record_update}
    with pytest.raises(sf.BadInput, match="/step"):
        sf.train(Survivable, {"cost": 5}, **options)
    Survivable.has_learned = False
    certificate = sf.train(Survivable, {"cost": sf.Limit(0.2, "step")}, **options).certificate
    assert certificate.return_unit == "step" and 0.1 < certificate.costs["cost"].mean < 0.2


def test_an_adapter_is_one_class_and_a_registry_entry(monkeypatch):
    class Countdown:
        """A form of environment that no built-in adapter accepts."""

        length = 3

    class CountdownFactory(EnvFactory):
        batching = BatchingTraits(max_env_count=4)
        spaces = Counter().observation_space, Counter().action_space

        @classmethod
        def accepts(cls, env):
            return isinstance(env, Countdown)

        def create_vector_env(self, env_spec, request):
            instances = create_instances(functools.partial(Counter, self.env.length), request.env_count)
            return InProcessVectorEnv(instances, env_spec, VectorEnvOptions())

    monkeypatch.setattr(registry, "ADAPTERS", [CountdownFactory, *registry.ADAPTERS])
    assert sf.certify(lambda obs: 0, Countdown(), {"cost": 5}, episodes=50).costs["cost"].mean == 3


def test_a_ready_made_environment_is_the_one_stepped_and_stays_open():
    env = gym.wrappers.RecordEpisodeStatistics(Counter())
    env.close = lambda: pytest.fail("it is not Surefoot's to close")
    sf.train(env, {"cost": 5}, **SMALL_RUN | {"num_envs": 1})
    assert env.episode_count > 200


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_make_vec_with_a_longer_time_limit(mode):
    options = {"vectorization_mode": mode, "vector_kwargs": {"context": "spawn"} if mode == "async" else {}}
    make = functools.partial(gym.make_vec, "Pendulum-v1", 2, max_episode_steps=400, **options)
    assert sf.certify(lambda obs: [0.0], make, {}, episodes=2).steps == 800


@pytest.mark.parametrize("to_flag", [lambda flag: [flag], lambda flag: np.array([flag]), int])
def test_the_end_of_an_episode_may_be_any_one_value(to_flag):
    class Flags(Counter):
        def step(self, action):
            obs, reward, terminated, truncated, info = super().step(action)
            return obs, reward, to_flag(terminated), to_flag(truncated), info

    assert sf.certify(lambda obs: 0, Flags, {}, episodes=10).steps == 30


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        ("SafetyPointGoal1-v1", {}, "Did you mean 'SafetyPointGoal1-v0'"),
        ("CartPol-v1", {}, "Did you mean 'CartPole-v1'"),
        ("no_such_module:Id-v0", {}, "no_such_module"),
        ("missing.py:Env", {}, "missing.py does not exist"),
        (f"{toy_envs.__file__}:Dirft", {}, "Did you mean 'Drift'"),
        (42, {}, "not an environment"),
        (Counter, {"env_kwargs": {"lenght": 3}}, "lenght"),
        (Counter(), {"env_kwargs": {"length": 3}}, "already made"),
        (Counter(), {"num_envs": 4}, "needs a class or function"),
        (Counter, {"use_action_mask": True}, "no 'action_mask'"),
        (Drift, {"use_action_mask": True}, "needs a discrete action space"),
        (Aim(spaces.Text(3), 0), {}, "action space Text"),
        (Aim(spaces.Discrete(10**9), 0), {}, "1,000,000,000"),
        (Counter, {"network": lambda inputs, outputs, key: lambda x: x}, r"shape \(1,\)"),
    ],
)
def test_bad_environments(env, options, message, tmp_path):
    with pytest.raises(sf.BadInput, match=message):
        sf.train(env, steps=1000, out=tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()
