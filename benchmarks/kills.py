"""Kill a run at 20 random times, resume it each time, and compare it with an uninterrupted run."""

import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

COMMAND = [sys.executable, "-m", "surefoot"]
TRAIN = [*COMMAND, "train", "SafetyPointCircle1-v0", "--steps", "35M", "--seed", "1000", "--quiet", "--out"]


def read_run_files(directory):
    lines = [
        json.loads(line) | {"seconds": 0} for line in (directory / "metrics.jsonl").read_text().splitlines()
    ]
    return lines, *(
        (directory / name).read_bytes() for name in ("episodes.csv", "policy.safetensors", "certificate.json")
    )


def get_log_mtime(directory):
    log = directory / "metrics.jsonl"
    return log.stat().st_mtime_ns if log.exists() and log.stat().st_size else 0


def compare_killed_run(kill_count=20):
    with tempfile.TemporaryDirectory() as temporary_directory:
        reference, interrupted, rng = (
            Path(temporary_directory, "whole"),
            Path(temporary_directory, "broken"),
            random.Random(0),
        )
        subprocess.run([*TRAIN, reference], stdout=subprocess.DEVNULL)
        for kill_index in range(kill_count):
            previous_mtime, command = (
                get_log_mtime(interrupted),
                [*COMMAND, "resume", interrupted, "--quiet"] if kill_index else [*TRAIN, interrupted],
            )
            with subprocess.Popen(command, stderr=subprocess.DEVNULL) as run:
                while get_log_mtime(interrupted) == previous_mtime and run.poll() is None:
                    time.sleep(0.01)
                # Every fourth process runs long enough to write a periodic checkpoint.
                time.sleep(rng.uniform(0, 3) if kill_index % 4 else rng.uniform(5, 7))
                assert run.poll() is None, "the run finished before its last kill"
                run.kill() if kill_index % 5 else run.terminate()
        subprocess.run([*COMMAND, "resume", interrupted, "--quiet"], stdout=subprocess.DEVNULL)
        return read_run_files(reference) == read_run_files(interrupted)


def figures(bench):
    (is_identical,) = bench.each(compare_killed_run, [()])
    verdict = "are identical" if is_identical else "DIFFER"
    return f"The policy, certificate, episodes and metrics {verdict}, timings aside."
