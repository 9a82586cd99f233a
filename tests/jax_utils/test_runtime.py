"""JAX's options and compilation cache, each in a fresh interpreter."""

import json
import os
import subprocess
import sys


def run_script(script, cache_directory, **variables):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
    environment |= {"XDG_CACHE_HOME": str(cache_directory)} | variables
    prefix = "import jax, json\nfrom surefoot.jax_utils.runtime import configure_jax\n"
    command = [sys.executable, "-c", prefix + script]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=True)


def test_users_jax_options_are_kept(tmp_path):
    script = """
jax.config.update("jax_persistent_cache_min_compile_time_secs", 7)
configure_jax()
names = "persistent_cache_min_compile_time_secs", "compilation_cache_max_size", "cpu_enable_async_dispatch"
print(json.dumps([jax.config.values[f"jax_{name}"] for name in names]))
"""
    variables = {"JAX_COMPILATION_CACHE_MAX_SIZE": "-1", "JAX_CPU_ENABLE_ASYNC_DISPATCH": "1"}
    assert json.loads(run_script(script, tmp_path, **variables).stdout) == [7, -1, True]


def test_truncated_cache_entry_is_replaced(tmp_path):
    script = "configure_jax()\nprint(jax.jit(lambda x: 2 * x + 1)(3.0))"
    variables = {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    run_script(script, tmp_path, **variables)
    (entry,) = tmp_path.rglob("*-cache")
    truncated_size = entry.stat().st_size // 2
    os.truncate(entry, truncated_size)
    result = run_script(script, tmp_path, **variables)
    assert result.stdout == "7.0\n" and "cache" not in result.stderr
    assert entry.stat().st_size > 1.5 * truncated_size
