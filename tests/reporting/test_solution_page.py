"""The report page of a finite model's solution."""

import numpy as np

import surefoot as sf


def test_title_and_labels_are_shown(tmp_path):
    model = sf.FiniteCMDP(np.ones((1, 2, 1)), [[0, 1]], {"c0": [[0, 2]]}, discount=0.5)
    labels = {"return": "profit", "c0": "tool wear"}
    path = sf.report(sf.solve(model, {"c0": 2}), out=tmp_path / "page.html", title="Lathe 4", labels=labels)
    page = path.read_text("utf-8")
    assert "<title>Lathe 4" in page and "The best profit within the limits is 1<" in page
    assert page.count("tool wear") == 2  # its cost, and its price
