"""Controllers with memory, against a plain loop over one environment with a new controller per episode."""

import collections
import functools
import importlib
import sys
import threading
import tracemalloc

import jax
import numpy as np
import pytest

import surefoot as sf
from small_envs import EPISODE_LENGTH, Tank
from surefoot.policies.controllers import Controller, ControllerPool

integral = 0.0


class PIWithoutReset:
    def __init__(self, integral=0.0):
        self.integral = integral

    def __call__(self, obs):
        self.integral += obs[0]
        return [0.3 * obs[0] + 0.4 * self.integral]


class PI(PIWithoutReset):
    def reset(self):
        self.integral = 0.0

    def compute_action(self, obs, unused=None):
        return self(obs)


class ClassAttributePI:
    integral = 0.0

    def __call__(self, obs):
        type(self).integral += obs[0]
        return [0.3 * obs[0] + 0.4 * self.integral]


class LockedPI(PI):
    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()

    def __call__(self, obs):
        with self.lock:
            return super().__call__(obs)


class CoroutinePI:
    """Its memory is in a generator's frame, which cannot be copied."""

    def __init__(self):
        self.reset()

    def reset(self):
        def accumulate(total=0.0):
            while True:
                total += yield total

        self.accumulator = accumulate()
        next(self.accumulator)

    def __call__(self, obs):
        return [0.3 * obs[0] + 0.4 * self.accumulator.send(obs[0])]


class ArrayViewPI:
    def __init__(self):
        self.state = np.zeros(2)
        self.integral = self.state[1:]

    def __call__(self, obs):
        self.integral += obs
        return [0.3 * obs[0] + 0.4 * self.state[1]]


def create_closure():
    total = 0.0

    def control(obs):
        nonlocal total
        total += obs[0]
        return [0.3 * obs[0] + 0.4 * total]

    return control


def create_history_closure():
    errors = []
    append = errors.append
    return lambda obs: append(obs[0]) or [0.3 * obs[0] + 0.4 * sum(errors)]


def create_large_table_closure(table):
    def control(obs):
        table[7] += obs[0]
        return [0.3 * obs[0] + 0.4 * table[7]]

    return control


def wrap_in_lambda(controller):
    return lambda obs: controller(obs)


def control_with_default(obs, errors=collections.deque()):  # noqa: B006
    errors.append(obs[0])
    return [0.3 * obs[0] + 0.4 * sum(errors)]


def control_with_attribute(obs):
    control_with_attribute.total = getattr(control_with_attribute, "total", 0.0) + obs[0]
    return [0.3 * obs[0] + 0.4 * control_with_attribute.total]


def control_with_global(obs):
    global integral
    integral += obs[0]
    return [0.3 * obs[0] + 0.4 * integral]


def control_with_module_attribute(obs, module=sys.modules[__name__]):
    module.integral += obs[0]
    return [0.3 * obs[0] + 0.4 * module.integral]


CONTROLLERS = {
    "reset": lambda: PI(integral=50.0),
    "bound_method": lambda: PI(integral=50.0).compute_action,
    "partial": lambda: functools.partial(PI(integral=50.0).compute_action, unused=1),
    "no_reset": PIWithoutReset,
    "lambda": lambda: wrap_in_lambda(PIWithoutReset()),
    "closure": create_closure,
    "history": create_history_closure,
    "default": lambda: control_with_default,
    "function_attribute": lambda: control_with_attribute,
    "global": lambda: control_with_global,
    "module_attribute": lambda: control_with_module_attribute,
    "class_attribute": ClassAttributePI,
    "lock": LockedPI,
    "coroutine": CoroutinePI,
    "array_view": ArrayViewPI,
    "large_array": lambda: create_large_table_closure(np.zeros(100_000)),
    "large_list": lambda: create_large_table_closure([0.0] * 2000),
}


def compute_episode_cost(controller):
    env, total = Tank(), 0.0
    obs, _ = env.reset()
    for _ in range(EPISODE_LENGTH):
        obs, _, _, _, info = env.step(controller(obs))
        total += info["cost"]
    return total


def run_episodes(function, episodes):
    """Run `episodes`, lists of observations of equal length, interleaved. Return the second run's actions."""
    pool, indices = ControllerPool(Controller(function)), range(len(episodes))
    for _ in range(2):
        pool.start_episodes(indices)
        steps = [pool.compute_actions(indices, observations) for observations in zip(*episodes, strict=True)]
    return np.transpose(steps).tolist()


@pytest.mark.parametrize("name", CONTROLLERS)
def test_certify_runs_each_episode_with_its_own_memory(name):
    expected = compute_episode_cost(PI())
    certificate = sf.certify(CONTROLLERS[name](), Tank, {"cost": 0.9 * expected}, episodes=200)
    assert certificate.costs["cost"].mean == pytest.approx(expected) and certificate.verdict != "met"
    assert integral == ClassAttributePI.integral == 0 and not vars(control_with_attribute)


def test_compare_leaves_the_controller_unchanged():
    controller = PIWithoutReset(integral=1.0)
    comparison = sf.compare(controller, PI(), Tank, {"cost": 1}, episodes=100)
    assert controller.integral == 1.0
    means = [certificate.costs["cost"].mean for certificate in (comparison.first, comparison.second)]
    assert means == pytest.approx([compute_episode_cost(controller), compute_episode_cost(PI())])


@pytest.mark.parametrize("size", [1, 100_000])
def test_rarely_written_state_is_not_shared_between_episodes(size):
    latch = np.zeros(size)

    def control(obs):
        if obs == 9:
            latch[0] = 1
        return latch[0]

    assert run_episodes(control, [[0, 9, 0], [0, 0, 0]]) == [[0, 1, 1], [0, 0, 0]] and not latch.any()


def test_copies_draw_different_random_numbers():
    rng, key = np.random.default_rng(0), jax.random.key(0)

    def draw_with_jax(obs):
        nonlocal key
        key, subkey = jax.random.split(key)
        return float(jax.random.uniform(subkey))

    for function in (
        lambda obs: rng.random(),
        functools.partial(lambda draw, obs: draw(), rng.random),
        draw_with_jax,
    ):
        assert len(np.unique(run_episodes(function, [[0, 0]] * 3))) == 6


def test_write_only_variables_keep_their_side_effects():
    log, totals, call_count = [], {"sum": 0}, 0

    def control(obs):
        nonlocal call_count
        call_count += 1
        totals["sum"] += obs
        log.append(obs)
        return 0

    run_episodes(control, [[1], [2]])
    assert (log, totals, call_count) == ([1, 2, 1, 2], {"sum": 6}, 4)


def test_write_only_class_attributes_are_shared():
    class LoggingPI(PI):
        reset_count, errors = 0, collections.deque()

        def reset(self):
            LoggingPI.reset_count += 1

        def __call__(self, obs):
            self.errors.append(obs)
            return 0

    run_episodes(LoggingPI(), [[1], [2]])
    assert (LoggingPI.reset_count, list(LoggingPI.errors)) == (4, [1, 2, 1, 2])


def test_large_read_only_data_is_not_copied_for_each_episode():
    controller = PI()
    controller.weights, controller.table = np.ones(500_000), {x: [x] for x in range(5000)}
    pool = ControllerPool(Controller(controller))
    tracemalloc.start()
    pool.compute_actions(range(50), [[1.0]] * 50)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < controller.weights.nbytes / 4


def test_function_can_read_the_environment_instance():
    env = Tank()
    certificate = sf.certify(lambda obs: [3 - env.level], env, {"cost": 1}, episodes=20)
    assert certificate.costs["cost"].mean == pytest.approx(compute_episode_cost(lambda obs: [2 + obs[0]]))


def test_memory_in_an_installed_package_is_found(tmp_path, monkeypatch):
    (directory := tmp_path / "site-packages").mkdir()
    (directory / "vendor_pi.py").write_text(
        "errors = []\n"
        "def control(obs):\n"
        "    errors.append(obs[0])\n"
        "    return [0.3 * obs[0] + 0.4 * sum(errors)]"
    )
    monkeypatch.syspath_prepend(directory)
    vendor = importlib.import_module("vendor_pi")
    for function in (vendor.control, lambda obs: vendor.control(obs)):
        certificate = sf.certify(function, Tank, {"cost": 1}, episodes=100)
        assert certificate.costs["cost"].mean == pytest.approx(compute_episode_cost(PI()))


def test_error_in_reset_is_reported():
    controller = PI()
    controller.reset = lambda: 1 / 0
    with pytest.raises(sf.RunFailed, match="The policy raised ZeroDivisionError"):
        sf.certify(controller, Tank, {"cost": 1})


def test_is_deterministic_and_memoryless():
    observations, gains, rng = list(np.arange(5.0)[:, None]), np.ones(1), np.random.default_rng(0)

    def is_deterministic_and_memoryless(function):
        return Controller(function).is_deterministic_and_memoryless(observations)

    assert is_deterministic_and_memoryless(lambda obs: gains @ obs)
    assert not is_deterministic_and_memoryless(lambda obs: rng.random() < 1e-9)
    assert not is_deterministic_and_memoryless(lambda obs: np.random.random() < 1e-9)
    assert not any(is_deterministic_and_memoryless(create()) for create in CONTROLLERS.values())
