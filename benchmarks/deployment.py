"""The time of one action in C, in ONNX Runtime, in NumPy and in Stable-Baselines3, and the time to load."""

import subprocess
import sys
import tempfile
import timeit
from pathlib import Path

import numpy as np

import surefoot as sf
from benchmarks.harness import format_table, get_option

REPEAT_COUNT = 7
OBSERVATION_COUNT = 1000
C_DRIVER = """
#include <stdio.h>
#include <time.h>
#define POLICY_DECLARATIONS_ONLY
#include "policy.c"

int main(void)
{
    static float observations[COUNT][POLICY_OBSERVATION_SIZE];
    float action[POLICY_ACTION_SIZE];
    if (fread(observations, sizeof observations, 1, stdin) != 1) return 1;
    const clock_t start = clock();
    for (int i = 0; i < 200 * COUNT; ++i) {
        if (policy_act(observations[i % COUNT], action)) return 1;
    }
    printf("%g", (double)(clock() - start) / CLOCKS_PER_SEC / (200 * COUNT));
    return 0;
}
"""
# The same layer sizes as Surefoot's default network.
PEER = f"""
import timeit, numpy as np, torch, stable_baselines3
torch.set_num_threads(1)
network = {{"net_arch": [64, 32]}}
model = stable_baselines3.PPO("MlpPolicy", "Pendulum-v1", device="cpu", policy_kwargs=network)
obs = np.zeros(3, np.float32)
for deterministic in (True, False):
    call = lambda: model.predict(obs, deterministic=deterministic)
    print(min(timeit.repeat(call, number={OBSERVATION_COUNT}, repeat={REPEAT_COUNT})) / {OBSERVATION_COUNT})
"""
LOAD = "import sys, numpy, surefoot; surefoot.load(sys.argv[1]).act(numpy.zeros(3))"


def time_each(function, inputs):
    """Return the seconds of one call, in the fastest of several passes over `inputs`."""
    return min(timeit.repeat(lambda: [*map(function, inputs)], number=1, repeat=REPEAT_COUNT)) / len(inputs)


def time_process(*arguments):
    return time_each(lambda command: subprocess.run(command, check=True), [[sys.executable, *arguments]])


def time_c(policy, observations, directory):
    sf.export(policy, directory / "policy.c")
    (directory / "main.c").write_text(C_DRIVER)
    command = [
        "cc",
        "-std=c99",
        "-O2",
        f"-DCOUNT={len(observations)}",
        "main.c",
        "policy.c",
        "-o",
        "main",
        "-lm",
    ]
    subprocess.run(command, cwd=directory, check=True)
    return min(
        float(subprocess.check_output(directory / "main", input=observations.tobytes()))
        for _ in range(REPEAT_COUNT)
    )


def time_onnx(policy, observations, directory):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(sf.export(policy, directory / "policy.onnx"), options)
    return time_each(lambda feed: session.run(["action"], feed), [{"obs": obs[None]} for obs in observations])


def measure_seconds():
    sampling = sf.train("Pendulum-v1", algorithm="trpo", steps=5000).policy
    policy = sampling.to_deterministic()
    observations = np.random.default_rng(0).uniform(-1, 1, (OBSERVATION_COUNT, 3)).astype(np.float32)
    peer_seconds = list(map(float, subprocess.check_output([get_option("peer"), "-c", PEER]).split()))
    with tempfile.TemporaryDirectory() as name:
        policy.save(file := Path(name, "policy.safetensors"))
        return {
            "c": [time_c(policy, observations, Path(name)), time_onnx(policy, observations, Path(name))],
            "deterministic": [time_each(policy.act, list(observations)), peer_seconds[0]],
            "sampling": [time_each(sampling.act, list(observations)), peer_seconds[1]],
            "load": [time_process("-c", LOAD, file), time_process("-c", "import numpy, gymnasium")],
        }


def figures(bench):
    get_option("peer")
    seconds = bench.alone(measure_seconds)
    labels = {
        "c": ("`policy_act` in C", "ONNX Runtime, called from Python"),
        "deterministic": ("`policy.act`, deterministic", "Stable-Baselines3's `predict`"),
        "sampling": ("`policy.act`, sampling", "Stable-Baselines3's `predict`"),
        "load": ("A new process: `sf.load` and one action", "A new process: `import numpy, gymnasium`"),
    }

    def format_seconds(value):
        return f"{1e3 * value:.0f} ms" if value > 1e-2 else f"{1e6 * value:.3g} µs"

    rows = [
        [labels[key][0], format_seconds(own), labels[key][1], format_seconds(other), f"{other / own:.2f}"]
        for key, (own, other) in seconds.items()
    ]
    return format_table(["Surefoot", "Time", "Reference", "Time", "Reference / Surefoot"], rows)
