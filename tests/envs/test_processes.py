"""Child processes: the state that they inherit, and their lifetime."""

import importlib
import multiprocessing
import subprocess
import sys
import threading

import gymnasium as gym
import numpy as np
import psutil
import pytest

from process_assertions import assert_processes_exit
from surefoot.envs.processes import capture_process_state, kill_process, start_process

SETTINGS_MODULE = """
import dataclasses, enum, threading
import numpy as np

np.random.seed(0)

class Mode(enum.Enum):
    LOW, HIGH = 1, 2

@dataclasses.dataclass
class Config:
    gain: float = 1.0

class Plant:
    rate = 1

LOAD, MODE, CONFIG, TABLE, LOCK = 1, Mode.LOW, Config(), np.zeros(2), threading.Lock()
PRICES = {"peak": 1}
DEFAULTS = ACTIVE = [1]
INSTANCE_EXISTS = False

def get_settings(prices=PRICES):
    scalars = [LOAD, MODE.name, CONFIG.gain, Plant.rate]
    return [*scalars, TABLE.tolist(), prices, DEFAULTS, ACTIVE, INSTANCE_EXISTS]
"""


def call_in_process(function, state):
    reader, writer = multiprocessing.Pipe(duplex=False)
    process = start_process(lambda connection: connection.send(function()), (writer,), state)
    writer.close()
    try:
        return reader.recv()
    finally:
        kill_process(process)


@pytest.fixture
def settings(tmp_path, monkeypatch):
    (tmp_path / "plant_settings.py").write_text(SETTINGS_MODULE)
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("plant_settings")
    del sys.modules["plant_settings"]


def test_child_inherits_module_state_as_of_capture(settings):
    settings.LOAD, settings.MODE, settings.ACTIVE = 2, settings.Mode.HIGH, [6]
    settings.CONFIG.gain, settings.Plant.rate, settings.TABLE[1], settings.PRICES["peak"] = 3.0, 4, 7, 5
    state = capture_process_state()
    settings.INSTANCE_EXISTS = True
    expected = [2, "HIGH", 3.0, 4, [0, 7], {"peak": 5}, [1], [6], False]
    assert call_in_process(settings.get_settings, state) == expected


def test_state_is_applied_lazily_and_passed_on(settings, monkeypatch):
    settings.LOAD = 2
    spec = gym.envs.registration.EnvSpec("Plant-v0", settings.Plant, max_episode_steps=7)
    monkeypatch.setitem(gym.registry, spec.id, spec)

    def inspect_child():
        passed_on = "plant_settings" in capture_process_state().module_states
        imported, spec = "plant_settings" in sys.modules, gym.spec("Plant-v0")
        class_name = type(spec.entry_point()).__name__
        return passed_on, imported, spec.max_episode_steps, class_name, sys.modules["plant_settings"].LOAD

    assert call_in_process(inspect_child, capture_process_state()) == (True, False, 7, "Plant", 2)


def test_global_generator_is_reseeded_after_imports(settings):
    get_settings = settings.get_settings
    _, sample = call_in_process(lambda: (get_settings, np.random.random()), capture_process_state())
    assert sample != np.random.RandomState(0).random()


def test_child_of_daemonic_parent_outlives_starting_thread(monkeypatch):
    monkeypatch.setitem(multiprocessing.current_process()._config, "daemon", True)
    ours, theirs = multiprocessing.Pipe()
    processes = []

    def start_echo_process():
        arguments = (theirs,), capture_process_state()
        processes.append(start_process(lambda pipe: [pipe.send(0), pipe.send(pipe.recv())], *arguments))
        theirs.close()
        ours.recv()

    thread = threading.Thread(target=start_echo_process)
    thread.start()
    thread.join()
    ours.send("request")
    assert ours.recv() == "request"
    assert multiprocessing.current_process().daemon
    processes[0].join()


@pytest.mark.skipif(sys.platform != "linux", reason="needs F_SETSIG")
def test_child_holding_the_gil_exits_when_parent_is_killed():
    script = """
import ctypes, time
from surefoot.envs.processes import capture_process_state, start_process

def block():
    print("started", flush=True)
    ctypes.PyDLL(None).sleep(60)

start_process(block, (), capture_process_state())
time.sleep(60)
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True) as parent:
        assert parent.stdout.readline() == "started\n"
        children = psutil.Process(parent.pid).children(recursive=True)
        parent.kill()
    assert children
    assert_processes_exit(children)
