"""A new kind of limit needs one class and one registry entry, as no other code tests a limit's kind."""

import ast
import re
from pathlib import Path

import pytest

import surefoot as sf
from small_runs import SMALL_SHAPE
from surefoot.constraints.base import Constraint
from surefoot.constraints.registry import CONSTRAINT_CLASSES
from toy_envs import Bandit


class HalfLifeConstraint(Constraint):
    """E[sum_t 0.5^t c_t] <= d, whatever the run's discount."""

    kind = "halflife"
    description = "a sum with a half-life of one step"
    unit_label = "with a half-life of one step"
    is_discounted = True
    needs_fresh_starts = True

    def get_step_discount(self, discount):
        return 0.5


def test_registered_kind_is_trained_certified_stored_and_reported(monkeypatch, tmp_path):
    """Action 1 pays 1 and costs 1 at each of 3 steps, so with probability p the cost is 1.75 p."""
    monkeypatch.setitem(CONSTRAINT_CLASSES, HalfLifeConstraint.kind, HalfLifeConstraint)
    limits = {"cost": sf.Limit(1.4, "halflife")}
    options = {"env_kwargs": {"length": 3}, "workers": 0}
    certificate = sf.certify(lambda obs: 1, Bandit, limits, **options)
    assert (certificate.verdict, certificate.costs["cost"].mean) == ("violated", pytest.approx(1.75))

    run = sf.train(Bandit, limits, steps=20_000, out=tmp_path, **options | SMALL_SHAPE)
    probability = run.certificate.return_.mean / 3
    assert run.certificate.verdict == "met" and 0.6 < probability < 0.8
    assert run.certificate.costs["cost"].mean == pytest.approx(1.75 * probability, abs=0.05)
    assert sf.certify(tmp_path, Bandit, episodes=50).costs["cost"].kind == "halflife"
    assert HalfLifeConstraint.unit_label in (tmp_path / "report.html").read_text()


def find_kind_tests(source):
    """Return the line numbers on which `source` branches on, or looks up by, the kind of a limit."""

    def is_kind_name(node):
        return isinstance(node, ast.Constant) and node.value in CONSTRAINT_CLASSES

    def is_limit_kind(node):
        is_kind = isinstance(node, ast.Attribute) and node.attr == "kind"
        return is_kind and re.search("limit|cost|constraint", ast.unparse(node.value))

    def flatten(nodes):
        return [item for node in nodes for item in getattr(node, "elts", [node])]

    def is_kind_test(node):
        match node:
            case ast.Compare():
                operands = flatten([node.left, *node.comparators])
                mentions_kind = any(re.search(r"\bkinds?\b", ast.unparse(x)) for x in operands)
                return any(map(is_limit_kind, operands)) or (
                    mentions_kind and any(map(is_kind_name, operands))
                )
            case (
                ast.Subscript(slice=key)
                | ast.Match(subject=key)
                | ast.Call(func=ast.Attribute(attr="get"), args=[key, *_])
            ):
                return is_limit_kind(key)
            case ast.Dict(keys=items) | ast.Tuple(elts=items) | ast.List(elts=items) | ast.Set(elts=items):
                return len({item.value for item in items if is_kind_name(item)}) >= 3
            case ast.ImportFrom():
                return node.module == "surefoot.constraints.kinds"
        return False

    return [node.lineno for node in ast.walk(ast.parse(source)) if is_kind_test(node)]


@pytest.mark.parametrize(
    "source",
    [
        "x.kind == 'step'",
        "kinds != 'probability'",
        "x.kind in ('episode', 'step')",
        "limit.kind in names",
        "(a, b) == (name, limit.kind)",
        "UNITS[cost.kind]",
        "units.get(limits[name].kind)",
        "match limit.kind:\n case _: pass",
        "{'episode': 1, 'step': 2, 'probability': 3}",
        "from surefoot.constraints.kinds import StepConstraint",
    ],
)
def test_kind_test_is_detected(source):
    assert find_kind_tests(source) == [1]


def test_no_kind_test_outside_constraints_package():
    package = Path(sf.__file__).parent
    locations = [
        f"{path.relative_to(package)}:{line_number}"
        for path in package.rglob("*.py")
        if path.parent != package / "constraints"
        for line_number in find_kind_tests(path.read_text(encoding="utf-8"))
    ]
    assert locations == []
