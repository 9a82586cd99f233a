"""The manual's code runs, its links resolve, and its signatures, options and defaults match the source."""

import annotationlib
import ast
import dataclasses
import functools
import inspect
import operator
import re
import runpy
from pathlib import Path

import pytest
import typer

import surefoot as sf
from surefoot.cli.main import app
from surefoot.core.run_config import RunConfig
from surefoot.evaluation.certificate import CostBounds

ROOT = Path(__file__).parents[1]
REFERENCE = ROOT / "docs" / "reference.md"
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
# Keyword arguments that replace the manual's, to keep each call short.
BUDGET_OVERRIDES = {
    "train": {"steps": 2000, "evaluation_steps": 1000},
    "resume": {"steps": 4000},
    "sweep": {"steps": 2000, "evaluation_steps": 1000},
    "certify": {"episodes": 10},
    "compare": {"episodes": 10},
    "cpi": {"max_steps": 10_000},
    "record": {"episodes": 10},
    "replay": {"steps": 10},
}


def get_code_blocks(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def get_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def get_documented_signatures():
    """Map each dotted name in the reference to its parameter list, in normalised source form."""
    text = "".join(get_code_blocks(REFERENCE, "text"))
    return {
        name: ast.unparse(ast.parse(f"lambda {' '.join(parameters.split())}: 0"))
        for name, parameters in re.findall(
            r"^sf\.([\w.]+)\((.*?)\)(?: -> \S+)?$", text, re.DOTALL | re.MULTILINE
        )
    }


def format_signature(function):
    """Return the parameter list as `get_documented_signatures` does, without `self`."""
    signature = inspect.signature(function, annotation_format=annotationlib.Format.STRING)
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for name, parameter in signature.parameters.items()
        if name != "self"
    ]
    return ast.unparse(ast.parse(f"lambda {str(inspect.Signature(parameters))[1:-1]}: 0"))


@pytest.fixture
def small_budgets(tmp_path, monkeypatch):
    def call_with_overrides(function, overrides, *args, **kwargs):
        is_logged = any(isinstance(argument, sf.Dataset) for argument in args)  # a log has no budget
        return function(*args, **kwargs | ({} if is_logged else overrides))

    monkeypatch.chdir(tmp_path)
    for name, overrides in BUDGET_OVERRIDES.items():
        monkeypatch.setattr(sf, name, functools.partial(call_with_overrides, getattr(sf, name), overrides))


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_example_runs(example, small_budgets, tmp_path):
    runpy.run_path(str(example), run_name="__main__")
    assert list(tmp_path.rglob("*.html"))


@pytest.mark.parametrize("page", list(filter(get_code_blocks, PAGES)), ids=lambda page: page.name)
def test_code_blocks_run(page, small_budgets, monkeypatch):
    # Small networks compile in half the time. The examples run with the default ones.
    small_algorithm = sf.CPO(hidden_sizes=(4,), critic_hidden_sizes=(4,))
    namespace, train = {}, functools.partial(sf.train, algorithm=small_algorithm)
    monkeypatch.setattr(sf, "train", train)
    if page.name == "tutorial.md":
        # So short a run would keep the controller that it starts from, and leave no network to export.
        monkeypatch.setattr(
            sf, "train", lambda *args, start_policy, **kwargs: train(*args, baseline=start_policy, **kwargs)
        )
    # Blocks that need ONNX Runtime run last, so that the others run without it too.
    for block in sorted(get_code_blocks(page), key=lambda block: "import onnxruntime" in block):
        if "import onnxruntime" in block:
            pytest.importorskip("onnxruntime")
        exec(block, namespace)
    assert namespace["sf"] is sf


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in get_anchors(target)


@pytest.mark.parametrize("name", ["architecture.md", "benchmarks.md", "cpi.md", "cpo.md", "tasks.md"])
def test_source_paths_exist(name):
    sources = [
        path.as_posix() for root in ("src", "tests", "benchmarks") for path in (ROOT / root).rglob("*.py")
    ]
    for path in re.findall(r"`([\w/]+\.py)`", (ROOT / "docs" / name).read_text("utf-8")):
        assert any(source.endswith(f"/{path}") for source in sources), path


def test_settings_page_matches_defaults():
    rows = dict(
        re.findall(
            r"^\| `(\w+)` \| (.*?) \|", (ROOT / "docs" / "settings.md").read_text("utf-8"), re.MULTILINE
        )
    )
    defaults = dataclasses.asdict(RunConfig()) | dataclasses.asdict(sf.CPO())
    assert {name: "None" if text in ("adapts", "none") else text for name, text in rows.items()} == {
        name: str(value) for name, value in defaults.items()
    }


@pytest.mark.parametrize("name", get_documented_signatures())
def test_reference_signature_matches_source(name):
    assert get_documented_signatures()[name] == format_signature(operator.attrgetter(name)(sf))


def test_reference_covers_public_names():
    names = [*sf.__all__, *(f"bounds.{name}" for name in sf.bounds.__all__)]
    functions = {name for name in names if inspect.isfunction(operator.attrgetter(name)(sf))}
    assert functions <= get_documented_signatures().keys()
    assert set(sf.__all__) <= set(re.findall(r"(?:`|sf\.|### )(\w+)", REFERENCE.read_text("utf-8")))


@pytest.mark.parametrize("result_type", [sf.Certificate, CostBounds])
def test_reference_lists_result_attributes(result_type):
    section = REFERENCE.read_text("utf-8").split(f"### {result_type.__name__}\n")[1].split("\n#")[0]
    first_column = " ".join(re.findall(r"^\| (.*?) \|", section, re.MULTILINE))
    properties = {name for name, value in vars(result_type).items() if isinstance(value, property)}
    fields = {field.name for field in dataclasses.fields(result_type)}
    assert set(re.findall(r"`(\w+)`", first_column)) - properties == fields


def test_reference_lists_command_options():
    synopses = re.split(r"^surefoot ", get_code_blocks(REFERENCE, "text")[-1], flags=re.MULTILINE)[1:]
    documented = {synopsis.split()[0]: set(re.findall(r"--[\w-]+", synopsis)) for synopsis in synopses}
    commands = typer.main.get_command(app).commands
    assert documented.keys() == commands.keys()
    for name, command in commands.items():
        options = {x.opts[0] for x in command.params if x.opts[0].startswith("--")}
        negations = {negation for x in command.params for negation in x.secondary_opts}
        assert documented[name] - negations == options, name
