"""The time and memory of `sf.solve` with a million states and two limits."""

import resource

from benchmarks.finite import FAMILIES, time_constrained_solve
from benchmarks.harness import format_table


def measure_large_model(family, criterion):
    *_, seconds, solution = time_constrained_solve(family, 10**6, criterion)
    return seconds, solution.gap, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def figures(bench):
    rows = []
    for family, name in FAMILIES.items():
        seconds, gap, memory = bench.alone(measure_large_model, family, "average")
        rows.append([name, f"{seconds:.0f}", f"{memory:,.0f}", f"{gap:.0e}"])
    return format_table(["Model", "Seconds", "Peak MB", "Gap"], rows)
