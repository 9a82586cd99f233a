"""The recipes of docs/limits.md bound the quantities that they claim to, by a plain loop's account."""

import re
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import surefoot as sf

PAGE = Path(__file__).parents[2] / "docs" / "limits.md"
EPISODE_COUNT = 500


@pytest.fixture(scope="module")
def recipes():
    """The page's definitions, and the arguments of its calls of `certify`."""
    namespace = {}
    with mock.patch.object(sf, "certify") as certify, mock.patch.object(sf, "train", mock.MagicMock()):
        for block in re.findall(r"^```python\n(.*?)^```", PAGE.read_text("utf-8"), re.DOTALL | re.MULTILINE):
            exec(block, namespace)
    return SimpleNamespace(**namespace, calls={next(iter(x.args[2])): x for x in certify.call_args_list})


@pytest.fixture(scope="module")
def expected_values(recipes):
    env, rows = recipes.Warehouse(), []
    for seed in range(4 * EPISODE_COUNT):
        obs, _ = env.reset(seed=seed)
        for _ in range(env.max_episode_steps):
            obs, *_, info = env.step(action := recipes.order_up_to_12(obs))
            rows.append([action[0], info["stock"], info["served"], info["demand"]])
    orders, stocks, served, demands = np.reshape(rows, (-1, env.max_episode_steps, 4)).transpose(2, 0, 1)
    return {
        "overflow": (stocks.max(axis=1) > 10).mean(),
        "peak": stocks.max(axis=1).mean(),
        "fill_surplus": (served.sum() / demands.sum() - 0.95) * demands.sum(axis=1).mean(),
        "change": np.abs(np.diff(orders, prepend=0)).mean(),
    }


@pytest.mark.parametrize(
    ("name", "tolerance"), [("overflow", 0.035), ("peak", 0.2), ("fill_surplus", 0.5), ("change", 0.12)]
)
def test_recipe_matches_plain_loop(recipes, expected_values, name, tolerance):
    """Each tolerance is about three standard errors."""
    call = recipes.calls[name]
    cost = sf.certify(*call.args, **call.kwargs, episodes=EPISODE_COUNT, stop_early=False, workers=0).costs[
        name
    ]
    assert cost.mean == pytest.approx(expected_values[name], abs=tolerance)
    assert cost.lower < expected_values[name] < cost.upper
    assert cost.verdict == "met"
