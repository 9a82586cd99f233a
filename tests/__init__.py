"""A regular package, so that the benchmarks find `tests.support` before another distribution's `tests`."""
