"""The JSON schema of certificates and comparisons."""

import json
from pathlib import Path

import msgspec
import pytest

from surefoot.evaluation.certificate import Bounds, Certificate, Comparison

CERTIFICATE_JSON = {
    "verdict": "met",
    "confidence": 0.9,
    "episodes": 0,
    "steps": 2400,
    "method": "betting",
    "policy_sha256": "abc",
    "return": {"mean": 1.0, "lower": None, "upper": 2.0},
    "return_unit": "step",
    "costs": {
        "return": {
            "mean": 0.5,
            "lower": 0.25,
            "upper": 0.75,
            "limit": 1.0,
            "kind": "step",
            "verdict": "met",
            "histogram": [[0.5], [30]],
            "cap": 3.0,
            "exceedance_probability": 0.125,
            "length_cap": 7,
            "cost": "heat",
            "above": 4.0,
            "at_least": True,
            "scenario": "hot",
        }
    },
    "deterministic": True,
    "reason": "A reason.",
    "update": 5,
    "checkpoints_evaluated": 2,
    "fingerprints": {"policy": "abc"},
    "attempt": 3,
    "failed_episodes": 1,
    "resets": 30,
    "step_range": [11, 90],
    "scope": "a cycle",
    "scenarios": {},
    "task": "Furnace",
}


def parse_certificate(fields):
    return Certificate.from_json(json.dumps(fields).encode())


def test_json_round_trip_keeps_keys_and_order():
    certificate = parse_certificate(CERTIFICATE_JSON | {"unknown_key": 1})
    assert certificate.return_ == Bounds(1.0, None, 2.0) and certificate.step_range == (11, 90)
    expected = CERTIFICATE_JSON | {"headline": certificate.headline}
    assert json.dumps(certificate.as_json()) == json.dumps(expected) and certificate.as_json() == expected


def test_released_certificate_keeps_every_value():
    text = (Path(__file__).parents[1] / "stored/released/finished/certificate.json").read_bytes()
    stored, loaded = json.loads(text), Certificate.from_json(text).as_json()
    for name, cost in stored.pop("costs").items():
        assert cost.items() <= loaded["costs"][name].items()
    assert stored.items() <= loaded.items()


@pytest.mark.parametrize(
    "fields",
    [[], {}, *(CERTIFICATE_JSON | x for x in ({"return": 1}, {"costs": {"a": 1}}, {"verdict": "ok"}))],
)
def test_invalid_json_is_rejected(fields):
    with pytest.raises(msgspec.DecodeError):
        parse_certificate(fields)


def test_comparison_json():
    certificate, difference = parse_certificate(CERTIFICATE_JSON), Bounds(-2.0, None, -1.0)
    comparison = Comparison.from_differences(certificate, certificate, difference, {"heat": difference}, "t")
    bounds = {"mean": -2.0, "lower": None, "upper": -1.0}
    assert comparison.as_json() == {
        "first": certificate.as_json(),
        "second": certificate.as_json(),
        "better": "second",
        "return": bounds,
        "costs": {"heat": bounds},
        "method": "t",
    }
