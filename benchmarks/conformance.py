"""How often `certify` makes a false claim on simulators that depart from independent, seeded copies."""

import logging
import sys

from benchmarks.harness import ROOT, format_table, get_seeds

sys.path.append(str(ROOT / "tests" / "support"))  # the cases import their simulators as the tests do

from simulator_cases import CASES, count_met

SEED_COUNT = 200


def count_outcomes(name):
    logging.disable(logging.WARNING)
    return [count_met(CASES[name], ratio, get_seeds(SEED_COUNT)) for ratio in (1 / 1.01, 2)]


def figures(bench):
    counts = zip(CASES, bench.each(count_outcomes, [(name,) for name in CASES]), strict=True)
    return format_table(
        ["Simulator", "False claims, just above the limit", "Met, well below"],
        [[name, *(pair or ["not measured"] * 2)] for name, pair in counts],
    )
