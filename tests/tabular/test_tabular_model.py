"""The constructors of `FiniteCMDP`, and the validation of their arguments."""

import inspect

import numpy as np
import pytest

import surefoot as sf


def test_rounded_rows_are_normalized():
    rows = np.random.default_rng(0).random((1000, 2, 1000))
    assert (
        sf.FiniteCMDP(rows / rows.sum(axis=2, keepdims=True), np.ones((1000, 2)), discount=0.5).states == 1000
    )
    rounded_model = sf.FiniteCMDP(np.full((3, 1, 3), 0.333333), np.ones((3, 1)), discount=0.9999)
    assert sf.solve(rounded_model).value == pytest.approx(10_000, abs=1e-6)


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        ([0.4, 0.4], {}, r"Row 3 \(state 1, action 1\).*sum to 0.8"),
        ([0.9, 0.9], {"available": [[1, 1], [1, 0]]}, "Row 3.*sum to 1.8"),
        ([-0.5, 1.5], {"state_names": ["new", "worn"]}, "state worn.*probability -0.5"),
        ([np.nan, 1], {}, "Row 3.*nan"),
        ([0, 1], {"rewards": [[0, 0], [np.inf, 0]]}, "Row 2.*inf in rewards"),
        ([0, 1], {"costs": {"fuel": [1, 2]}}, "'fuel' must have the shape"),
        ([0, 1], {"available": [[1, 1], [0, 0]]}, "State 1 has no action"),
        ([0, 1], {"start": 2}, "not among 0 to 1"),
        ([0, 1], {"start": [0.5, 0.6]}, "sum to 1"),
        ([0, 1], {"discount": 1}, "terminal"),
        ([0, 1], {"discount": 1.5}, "discount=1.5"),
    ],
)
def test_validation_errors(row, options, message):
    with pytest.raises(sf.BadInput, match=message):
        sf.FiniteCMDP(
            [[[1, 0], [1, 0]], [[1, 0], row]], **{"rewards": np.zeros((2, 2)), "discount": 0.9} | options
        )


def test_from_gymnasium_overrides():
    default = sf.FiniteCMDP.from_gymnasium("FrozenLake-v1", discount=0.9)
    assert default.start.argmax() == 0 and np.flatnonzero(default.terminal).tolist() == [5, 7, 11, 12, 15]
    model = sf.FiniteCMDP.from_gymnasium(
        "FrozenLake-v1", {"is_slippery": False}, costs={"steps": np.ones((16, 4))}, discount=0.9, start=13
    )
    solution = sf.solve(model)
    assert (solution.value, solution.costs["steps"]) == pytest.approx((0.9, 1.9))


@pytest.mark.parametrize(
    "function", [sf.FiniteCMDP, sf.FiniteCMDP.read, sf.FiniteCMDP.from_gymnasium, sf.solve]
)
def test_parameters_are_explicit_and_documented(function):
    for name, parameter in inspect.signature(function).parameters.items():
        assert parameter.kind is not parameter.VAR_KEYWORD
        assert f"\n    {name}: " in inspect.getdoc(function)
