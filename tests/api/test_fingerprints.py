"""Fingerprints of environments, functions and networks, without training."""

import pickle

import equinox as eqx
import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import surefoot as sf
from surefoot.api.fingerprints import compute_fingerprints
from surefoot.api.run import UserCallables
from surefoot.api.train import create_run_definition
from surefoot.core.action_spec import ActionSpec
from surefoot.core.errors import attach_policy
from surefoot.core.observation_spec import ObservationSpec
from surefoot.inference.policy_file import PolicySpec
from surefoot.policies.neural import Actor, NetworkPolicy
from toy_envs import Bandit, CompiledBandit, Drift

RARE_EVENT_ENV = """
from toy_envs import Bandit

CRASH = {"chance": 1e-9}
CALLS = []
STEPS = 1000

def get_damage():
    return 100.0

class Plant(Bandit):
    '''A plant.'''
    instance_count, scale = 0, 1.0

    def __init__(self):
        super().__init__()
        Plant.instance_count += 1

    def step(self, action):
        CALLS.append(action)
        *result, info = super().step(action)
        if self.np_random.random() < CRASH["chance"]:
            info["cost"] = self.scale * get_damage()
        return *result, info
"""


def get_fingerprints(env, env_kwargs=None, limits=None, cost=None, **settings):
    callables = UserCallables(cost=cost)
    definition = create_run_definition(
        env, limits or {"cost": 1}, "cpo", env_kwargs, callables, None, settings
    )
    return compute_fingerprints(definition, callables)


def define_plant(text):
    namespace = {"__name__": "__main__"}
    exec(text, namespace)
    return namespace["Plant"]


@pytest.mark.parametrize(
    ("old", "new", "is_same"),
    [
        ("1e-9", "1e-8", False),
        ("100.0", "200.0", False),
        ("0, 1.0", "0, 2.0", False),
        ("self.scale *", "self.scale +", False),
        ("STEPS = 1000", "# A comment.\nSTEPS = 2000", True),
        ("A plant.", "Another docstring.", True),
    ],
)
def test_code_fingerprint_detects_edits_to_a_rare_event(old, new, is_same):
    original, edited = (
        get_fingerprints(define_plant(x)) for x in (RARE_EVENT_ENV, RARE_EVENT_ENV.replace(old, new))
    )
    assert (original["code"] == edited["code"]) == is_same
    assert original["behavior"] == edited["behavior"]


def test_code_fingerprint_covers_a_closure_named_like_an_attribute():
    def make_class(chance):
        class Plant(Bandit):
            def __init__(self):
                super().__init__()
                self.chance = chance

        return Plant

    assert get_fingerprints(make_class(1e-9))["code"] != get_fingerprints(make_class(1e-8))["code"]


def test_code_fingerprint_covers_a_factory_in_a_file(tmp_path):
    digests = set()
    for index, length in enumerate((10**6, 10**6, 10**7)):
        path = tmp_path / f"plant{index}.py"
        path.write_text(f"from toy_envs import Bandit\ndef make(): return Bandit(length={length})")
        digests.add(get_fingerprints(f"{path}:make")["code"])
    assert len(digests) == 2


def test_fingerprints_ignore_state_and_run_settings():
    plant = define_plant(RARE_EVENT_ENV)
    assert get_fingerprints(plant) == get_fingerprints(plant, seed=5, log_info=["other"])
    assert get_fingerprints(Drift, limits={"effort": 1}) == get_fingerprints(
        Drift, limits={"effort": 1}, seed=5
    )
    instance = Bandit(length=3)
    assert get_fingerprints(instance) == get_fingerprints(instance) == get_fingerprints(Bandit(length=3))


CONFIGURABLE_ENV = """
import functools
from toy_envs import Bandit

RATE = 0.0

def assign_rate(env, rate):
    env.rate = rate

def logged(method):
    @functools.wraps(method)
    def wrapper(*args):
        return method(*args)
    return wrapper

class Plant(Bandit):
    class_rate = 0.0

    def __init__(self):
        super().__init__()
        self.rates, self.wear, self._level = {"fault": 0.0}, 0, 0.0
        self.set_rate(0.0)

    def set_rate(self, rate): self.rate = rate
    def set_entry(self, rate): self.rates["fault"] = rate
    def set_by_helper(self, rate): assign_rate(self, rate)
    def set_property(self, rate): self.level = rate

    def set_global(self, rate):
        global RATE
        RATE = rate

    @classmethod
    def set_class_rate(cls, rate): cls.class_rate = rate

    @logged
    def set_decorated(self, rate): self.rate = rate

    @property
    def level(self): return self._level

    @level.setter
    def level(self, rate): self._level = rate

    @logged
    def add_wear(self): self.wear += 1

    def step(self, action):
        self.add_wear()
        *result, info = super().step(action)
        if self.np_random.random() < self.rate + self.rates["fault"] + self.level + self.class_rate + RATE:
            info["cost"] = 500.0
        return *result, info
"""


@pytest.mark.parametrize(
    "setter",
    [
        "set_rate",
        "set_entry",
        "set_by_helper",
        "set_property",
        "set_global",
        "set_class_rate",
        "set_decorated",
    ],
)
def test_code_fingerprint_covers_parameters_assigned_by_a_setter(setter):
    env = define_plant(CONFIGURABLE_ENV)()
    original = get_fingerprints(env)
    env.add_wear()  # state, since step calls it
    assert get_fingerprints(env) == original
    getattr(env, setter)(1e-9)
    assert get_fingerprints(env)["code"] != original["code"]


def test_fingerprints_distinguish_cost_functions_and_limits():
    def make_cost(scale):
        return lambda step: {"cost": scale * step.action}

    for env in (Bandit, CompiledBandit):
        first, same, other = (get_fingerprints(env, cost=make_cost(scale)) for scale in (1.0, 1.0, 2.0))
        assert first == same and first["behavior"] != other["behavior"]
    limits = [sf.Limit(0.1, "probability", cost="cost", above=above) for above in (1, 2)]
    assert len({get_fingerprints(CompiledBandit, limits={"x": limit})["limits"] for limit in limits}) == 2


@pytest.mark.parametrize("wrap", [lambda function: function, jax.jit])
def test_compiled_fingerprint_covers_constants(wrap):
    def make_env(last_price):
        prices = np.append(np.ones(5000), last_price)

        class Priced(CompiledBandit):
            def step(self, state, action, key):
                *result, _ = super().step(state, action, key)
                index = jax.random.randint(key, (), 0, len(prices))
                return *result, {"cost": wrap(lambda i: jax.nn.relu(jnp.asarray(prices)[i]))(index)}

        return Priced

    first, same, other = (get_fingerprints(make_env(price))["behavior"] for price in (1, 1, 2))
    assert first == same != other


def test_finite_model_fingerprint_covers_its_arrays():
    def make_model(cost):
        return sf.FiniteCMDP([[[1], [1]]], [[0, 1]], {"cost": [[0, cost]]}, 0.9)

    first, same, other = (get_fingerprints(make_model(cost)) for cost in (1, 1, 2))
    assert first == same and first["behavior"] != other["behavior"]


class Indexed(eqx.Module):
    network: eqx.nn.MLP
    order: np.ndarray

    def __call__(self, inputs):
        return self.network(inputs[self.order])


def make_network_factory(activation=jax.nn.relu, order=(0, 1, 2), seed=None):
    return lambda inputs, outputs, key: Indexed(
        eqx.nn.MLP(inputs, outputs, 8, 1, activation, key=jax.random.key(seed) if seed else key),
        np.array(order),
    )


def test_load_refuses_another_activation_or_integer_buffer(tmp_path):
    specs = (
        ObservationSpec.from_space(gym.spaces.Box(0, 1, (3,))),
        ActionSpec.from_space(gym.spaces.Discrete(2)),
    )
    actor = Actor.create(PolicySpec(*specs, None, 0.7, 0), make_network_factory())
    policy = NetworkPolicy(actor, actor.initial_parameters)
    policy.save(tmp_path / "policy")
    # The initial weights are replaced on loading, so another initialization is the same network.
    assert sf.load(tmp_path / "policy", network=make_network_factory(seed=7)).sha256 == policy.sha256
    for changes in ({"activation": jnp.tanh}, {"activation": jax.nn.leaky_relu}, {"order": (0, 2, 1)}):
        with pytest.raises(sf.BadInput, match="not the one that was trained"):
            sf.load(tmp_path / "policy", network=make_network_factory(**changes))


def test_error_with_a_policy_can_be_pickled():
    error = KeyError("valve")
    error.add_note("A note.")
    attach_policy(error, lambda obs: 0)
    restored = pickle.loads(pickle.dumps(error))
    assert (type(restored), restored.args, restored.__notes__) == (KeyError, ("valve",), ["A note."])
