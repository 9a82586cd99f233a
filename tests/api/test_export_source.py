"""`sf.export` of a result that has no run directory, as `cpi` returns."""

from types import SimpleNamespace

import numpy as np

import surefoot as sf
from surefoot.evaluation.certificate import Bounds, Certificate, CostBounds
from surefoot.policies.mixture import create_table_policy


def test_header_has_the_kind_and_direction_of_each_limit(tmp_path):
    policy = create_table_policy(np.eye(2))
    cost = CostBounds(0.97, 0.96, 0.98, limit=0.95, kind="step", verdict="met", cost="service", at_least=True)
    return_ = Bounds(1.0, None, None)
    certificate = Certificate(
        "met", 0.95, 9, 90, "betting", policy.sha256, return_, "episode", {"service": cost}
    )
    path = sf.export(SimpleNamespace(policy=policy, certificate=certificate), tmp_path / "policy.c")
    source = path.read_text()
    assert f"service: met. Limit {sf.Limit(0.95, 'step', at_least=True)}, mean 0.97" in source
    assert 'limits: {"service": {"value": 0.95, "kind": "step"' in source
