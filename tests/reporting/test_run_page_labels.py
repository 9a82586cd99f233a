"""The user's labels in the training tables of a run's page."""

from surefoot.constraints.limit import normalize_limits
from surefoot.reporting.run_page import render_run_page
from surefoot.reporting.run_record import RunRecord


def test_training_costs_are_labelled_in_each_scenario():
    columns = {"c0@cold": 0.0, "c0@hot": 1.0}
    metrics = [
        {"update": 1, "steps": 10, "status": "feasible", "total_costs": columns, "share_above": columns}
    ]
    run = RunRecord("run", "Tank", "cpo", normalize_limits({"c0": 1}), {}, metrics, None, [], ("cold", "hot"))
    page = render_run_page(run, labels={"c0": "wear"})
    assert "wear in cold" in page and "wear in hot" in page and "c0@" not in page
