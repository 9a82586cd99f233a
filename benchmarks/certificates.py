"""The error rate and power of 2,000 simulated certificates, at 95% confidence, for costs with known means."""

from benchmarks.harness import FIRST_SEED, format_table
from tests.support.cost_laws import LAWS, count_false_claims, count_met


def count_outcomes(law):
    return [count(law, 2000, seed=FIRST_SEED) for count in (count_false_claims, count_met)]


def figures(bench):
    counts = zip(LAWS, bench.each(count_outcomes, [(law,) for law in LAWS]), strict=True)
    return format_table(
        ["Costs", "False claims, just above the limit", "Met, well below"],
        [[law, *(f"{count:,}" for count in pair)] for law, pair in counts],
    )
