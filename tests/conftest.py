import compileall
import os
import signal
import tempfile
from pathlib import Path

import pytest

import surefoot

CASES = Path(__file__).resolve().parents[2] / "shared" / "cases"


def pytest_configure(config):
    """One cache of compiled programs for the tests and their subprocesses, unless the caller names one."""
    if hasattr(config, "workerinput"):
        return
    # Under PYTHONDONTWRITEBYTECODE, each subprocess would compile an editable installation's source again.
    compileall.compile_dir(Path(surefoot.__file__).parent, quiet=2)
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        cache = tempfile.TemporaryDirectory()
        config.add_cleanup(cache.cleanup)
        os.environ |= {
            "JAX_COMPILATION_CACHE_DIR": cache.name,
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0.02",
        }


@pytest.fixture(scope="session", autouse=True)
def handle_sigint():
    """A shell's background job inherits an ignored SIGINT, on which the tests of Ctrl-C would hang."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def unoptimized_compilation():
    """Halve the compilation time of programs that a test calls only a few times. Not for tests that train."""
    import jax

    previous = jax.config.values["jax_disable_most_optimizations"]
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", previous)


@pytest.fixture(scope="session")
def cases():
    """Reference data that is kept outside the repository."""
    if not CASES.is_dir():
        pytest.skip(f"the reference cases are not at {CASES}")
    return CASES
