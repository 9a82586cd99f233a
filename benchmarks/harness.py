"""Running each measurement once, in a process of its own, and caching its result."""

import contextlib
import importlib
import json
import os
import platform
import queue
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path
from unittest import mock

ROOT = Path(__file__).parents[1]
IMAGES = ROOT / "docs" / "images"
FIRST_SEED = 1000  # the defaults were tuned on seeds below 100


class Unavailable(Exception):
    """A section needs an option or device that is missing."""


def get_option(name):
    if not (value := os.environ.get(f"BENCHMARK_{name.upper()}")):
        raise Unavailable(f"--{name}")
    return value


def get_seeds(count):
    return range(FIRST_SEED, FIRST_SEED + count)


def make_slug(*parts):
    return re.sub(r"[^\w.]+", "-", " ".join(map(str, parts))).strip("-")


def format_table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def time_call(function, *arguments, **options):
    start = time.perf_counter()
    result = function(*arguments, **options)
    return time.perf_counter() - start, result


@contextlib.contextmanager
def use_empty_cache():
    """Use an empty compilation cache in this process and its children."""
    with tempfile.TemporaryDirectory() as directory, mock.patch.dict(os.environ, XDG_CACHE_HOME=directory):
        os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)
        yield


def measure_command(*arguments, cached=False):
    """Seconds and peak megabytes of `surefoot ...`, with an empty compilation cache unless `cached`."""
    start = time.perf_counter()
    with contextlib.nullcontext() if cached else use_empty_cache():
        process = subprocess.Popen(
            [sys.executable, "-m", "surefoot", *map(str, arguments)], stdout=subprocess.DEVNULL
        )
        _, status, usage = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(status) not in (0, 3):
        raise RuntimeError(f"surefoot {arguments} failed")
    return {"seconds": time.perf_counter() - start, "memory": usage.ru_maxrss / 1024}


class Bench:
    """A job is a module's function whose arguments and result are JSON."""

    def __init__(self, skip_pattern):
        self.machines, self._skip_pattern = set(), skip_pattern

    def alone(self, job, *arguments):
        """Run a timed job, with all cores to itself."""
        return self._measure(job, arguments, None)

    def each(self, job, cases):
        """One case per core at a time. A skipped case gives None."""
        cores = queue.SimpleQueue()
        for core in os.sched_getaffinity(0):
            cores.put(core)

        def measure(arguments):
            core = cores.get()
            try:
                return self._measure(job, arguments, core)
            finally:
                cores.put(core)

        with ThreadPoolExecutor(cores.qsize()) as threads:
            return list(threads.map(measure, cases))

    def _measure(self, job, arguments, core):
        name = make_slug(job.__module__.removeprefix("benchmarks."), job.__name__, *arguments)
        path = Path(get_option("folder"), "results", f"{name}.json")
        if not path.exists():
            if core is not None and self._skip_pattern and re.search(self._skip_pattern, name):
                return None
            print("measuring", name, file=sys.stderr, flush=True)
            request = json.dumps([job.__module__, job.__name__, arguments, str(path), core])
            subprocess.run([sys.executable, "-m", __name__, request], check=True, cwd=ROOT)
        cached = json.loads(path.read_text())
        self.machines.add(cached["machine"])
        return cached["result"]


def _describe_machine():
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    core_count = len(os.sched_getaffinity(0))
    return (
        f"{core_count} core{'s' * (core_count > 1)} of {processor[1] if processor else platform.machine()}, "
        f"Python {platform.python_version()}, JAX {version('jax')}"
    )


def _run_job(module, name, arguments, path, core):
    if core is not None:
        os.sched_setaffinity(0, {core})
    machine, path = _describe_machine(), Path(path)
    result = getattr(importlib.import_module(module), name)(*arguments)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial_path = path.with_suffix(".part")
    partial_path.write_text(json.dumps({"machine": machine, "result": result}, default=lambda x: x.tolist()))
    partial_path.replace(path)


if __name__ == "__main__":
    _run_job(*json.loads(sys.argv[1]))
