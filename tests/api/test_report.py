"""Report pages, as text and in a browser; and the optional logs of a run."""

import csv
import html
import re
import shutil
import subprocess
import sys

import pytest
from playwright.sync_api import sync_playwright

import surefoot as sf
from small_runs import SMALL_ALGORITHM, SMALL_RUN, sweep_in_thread
from toy_envs import Bandit

MARKUP = '<img src=x onerror="document.title=1">&'
# With limits below 0.5 on both costs, their Lagrange multipliers are 1 and 0.8.
ENV_KWARGS = {"rewards": (1, 0.8, 0), "costs": {MARKUP: (1, 0, 0), "b": (0, 1, 0)}}
HEADLINES = {
    "run": "Every limit is met",
    "infeasible": "A limit is violated",
    "sweep_run": "Every limit is met",
    "sweep": "2 of 2 runs met every limit",
    "comparison": "Worse than the baseline. Every limit is met in each of 2 scenarios",
    "solution": "The best value is 0.542",
    "cpi": "η went from 0.0001236 to 0.00542",
}


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    directory = tmp_path_factory.mktemp("pages")
    # The runs have equal array shapes, so that they share compiled programs.
    options = {
        "env_kwargs": ENV_KWARGS,
        "log_info": ["b"],
        "batch_size": 1000,
        "num_envs": 4,
        "algorithm": SMALL_ALGORITHM,
    }
    run = sf.train(
        Bandit, {MARKUP: 0.2, "b": 0.3}, steps=30_000, out=directory / "run", tensorboard=True, **options
    )
    infeasible = sf.train(Bandit, {MARKUP: 0.2, "b": -1}, steps=3000, out=directory / "infeasible", **options)
    limits = {MARKUP: [0.7, 0.9], "b": 0.9}
    sweep = sweep_in_thread(Bandit, limits, steps=3000, out=directory / "sweep", **options)
    lake = sf.FiniteCMDP.from_gymnasium(
        "FrozenLake-v1", discount=0.99, action_names=["left", "down", MARKUP, "up"]
    )
    scenarios = {MARKUP: {"length": 3}, "long": {"length": 4}}
    limits = {MARKUP: sf.Limit(1, bounds=(0, 4))}
    comparison = sf.compare(
        lambda obs: 2, lambda obs: 1, Bandit, limits, episodes=50, env_kwargs=ENV_KWARGS, scenarios=scenarios
    )
    return {
        "comparison": sf.report(comparison, out=directory / "comparison.html"),
        "run": run.folder / "report.html",
        "infeasible": infeasible.folder / "report.html",
        "sweep_run": sweep.runs[0].folder / "report.html",
        "sweep": sweep.folder / "report.html",
        "solution": sf.report(sf.solve(lake), model=lake, columns=4, out=directory / "solution.html"),
        "cpi": sf.report(sf.cpi(lake), model=lake, out=directory / "cpi.html"),
    }


@pytest.mark.parametrize("name", HEADLINES)
def test_page_text(pages, name):
    text = pages[name].read_text("utf-8")
    assert f"<h1>{HEADLINES[name]}" in text
    assert MARKUP in html.unescape(text) and not re.search("<img|<script", text)
    assert not re.search(r"\bnan\b|\binf\b", text)
    assert name == "solution" or re.search(r'<polyline points="[\d.]+,[\d.]+ ', text)


def test_pages_in_browser(pages):
    chromium = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if not chromium:
        pytest.skip("no Chromium is on the PATH")
    with sync_playwright() as driver:
        page, requests = driver.chromium.launch(executable_path=chromium).new_page(offline=True), []
        page.on("request", lambda request: requests.append(request.url))
        for name, path in pages.items():
            page.goto(path.as_uri())
            assert page.inner_text("h1").startswith(HEADLINES[name])
            assert MARKUP in page.inner_text("body") and not page.locator("img, script").count()
            for color_scheme, width, background in (
                ("light", 1100, "rgb(255, 255, 255)"),
                ("dark", 340, "rgb(20, 23, 28)"),
            ):
                page.emulate_media(color_scheme=color_scheme)
                page.set_viewport_size({"width": width, "height": 800})
                assert page.evaluate("getComputedStyle(document.body).backgroundColor") == background
                assert page.evaluate("document.documentElement.scrollWidth") <= width
                assert all(line.bounding_box()["width"] > 150 for line in page.locator("polyline").all())
            assert name == "solution" or page.locator("polyline").count()
    assert requests == [path.as_uri() for path in pages.values()]


def test_shadow_prices_match_lagrange_multipliers(pages):
    pattern = r"<tr><td>(.*?)</td><td>([\d.]+)</td><td>[\d.]+ to [\d.]+</td></tr>"
    rows = re.findall(pattern, pages["run"].read_text("utf-8"))
    assert [float(price) for _, price in rows] == pytest.approx([1, 0.8], abs=0.1)


def test_report_does_not_import_jax(pages, tmp_path):
    code = """
import sys, surefoot as sf
sf.report(*sys.argv[1:], out="combined.html")
try:
    sf.report(0)  # imports the types of the tabular results
except sf.BadInput:
    sys.exit("jax" in sys.modules)
sys.exit(2)"""
    command = [sys.executable, "-c", code, pages["run"].parent, pages["sweep"].parent]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert "3 runs" in (tmp_path / "combined.html").read_text("utf-8")


def test_other_html_file_is_not_overwritten(pages, tmp_path):
    (tmp_path / "user.html").write_text("<p>text")
    with pytest.raises(sf.BadInput, match="not overwritten"):
        sf.report(pages["run"].parent, out=tmp_path / "user.html")


def test_source_with_attributes_of_a_solution_is_rejected(tmp_path):
    class NotASolution:
        multipliers = guarantees = None

    with pytest.raises(sf.BadInput, match="result of solve or cpi"):
        sf.report(NotASolution(), out=tmp_path / "report.html")


def test_info_values_and_tensorboard_scalars_are_logged(pages):
    with (pages["run"].parent / "episodes.csv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert all(row["info.b"] == row["costs.b"] for row in rows)
    assert {row["info.b"] for row in rows} == {"0.0", "1.0"}
    (event_file,) = (pages["run"].parent / "tensorboard").iterdir()
    events = event_file.read_bytes()
    assert events.count(b"costs/b") == int(rows[-1]["update"]) + events.count(b"total_costs/b")


def test_limit_of_a_new_kind_is_counted_from_the_resume(pages, tmp_path):
    directory = shutil.copytree(pages["infeasible"].parent, tmp_path / "run")
    run = sf.resume(directory, 4000, {MARKUP: 0.2, "b": sf.Limit(1e20, "step")}, env=Bandit)
    assert f"b, since update {len(run.metrics) - 1}" in (directory / "report.html").read_text("utf-8")


def test_run_page_ends_with_the_optimiser(pages):
    titles = re.findall("<h2>(.*?)</h2>", pages["run"].read_text("utf-8"))
    assert titles[:3] == ["What was asked", "What is proved", "A typical and the worst episode"]
    assert titles[-1] == "Optimiser diagnostics"


@pytest.mark.parametrize(("length", "expected_mean"), [(3, 1), (None, 0)])
def test_logged_info_key_may_be_missing(length, expected_mean):
    class SparseInfoBandit(Bandit):
        def step(self, action):
            *result, info = super().step(action)
            return *result, info | ({"is_success": True} if self.t == 3 else {})

    options = SMALL_RUN | {"env_kwargs": {"length": length}, "workers": 0, "evaluation_steps": 1}
    run = sf.train(SparseInfoBandit, {}, log_info=["is_success"], **options)
    assert run.metrics[1]["info"] == {"is_success": expected_mean}
