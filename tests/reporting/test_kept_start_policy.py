"""What the pages say about runs whose result is their start policy."""

import dataclasses

from surefoot.constraints.limit import normalize_limits
from surefoot.evaluation.certificate import Bounds, Certificate, CostBounds
from surefoot.evaluation.comparison import compare_exactly
from surefoot.reporting.comparison_page import render_comparison_page
from surefoot.reporting.run_page import render_run_page
from surefoot.reporting.run_record import RunRecord, remove_duplicate_runs


def make_certificate(policy_sha256, return_mean):
    cost = CostBounds(0.5, 0.4, 0.6, limit=1.0, kind="episode", verdict="met")
    return_, fingerprints = Bounds(return_mean, None, None), {"policy": policy_sha256}
    return Certificate(
        "met", 0.95, 100, 1000, "betting", policy_sha256, return_, "episode", {"cost": cost},
        fingerprints=fingerprints,
    )  # fmt: skip


def make_kept_run(seed, start_certificate):
    comparison = compare_exactly(make_certificate(f"trained-{seed}", 1.0), start_certificate)
    limits = normalize_limits({"cost": 1})
    return RunRecord(
        f"run-{seed}", "Tank", "cpo", limits, {"seed": seed}, [], start_certificate, [],
        start_comparison=comparison, kept_start_policy=True,
    )  # fmt: skip


def test_seeds_that_keep_one_start_policy_are_distinct_runs():
    runs = [make_kept_run(seed, make_certificate("start", 2.0)) for seed in (0, 1, 2)]
    distinct_runs = remove_duplicate_runs([*runs, runs[0]._replace(name="copy")])
    assert [run.settings["seed"] for run in distinct_runs] == [0, 1, 2]
    page = render_comparison_page(distinct_runs, [])
    assert "3 of 3 runs met every limit" in page and "3 kept the start policy" in page
    assert '<header class="undecided"' in page


def test_kept_controller_is_identified_by_its_code():
    network = make_certificate("file-digest", 2.0)
    page = render_run_page(make_kept_run(0, network))
    assert "file-digest" in page and "with its action noise" in page
    # A controller's file holds only the spaces, so every controller of one environment has the same hash.
    controller = dataclasses.replace(network, fingerprints={"policy": "code-digest"})
    page = render_run_page(make_kept_run(0, controller))
    assert "code-digest" in page and "file-digest" not in page and "action noise" not in page
