"""Suggestions for unknown names."""

import pytest

import surefoot as sf
from surefoot.core.errors import format_name_suggestion
from surefoot.core.validation import reject_unknown_keywords


@pytest.mark.parametrize(
    ("name", "choices", "expected"),
    [
        ("cots", ["heat", "cost"], "Did you mean 'cost'? The choices are: heat, cost."),
        ("a. b", ["heat"], "The choices are: heat."),
        ("cost_7x", [f"cost_{index}" for index in range(30)], "Did you mean 'cost_7'?"),
        ("cost", [], ""),
    ],
)
def test_format_name_suggestion(name, choices, expected):
    assert format_name_suggestion(name, choices) == expected


def test_reject_unknown_keywords():
    @reject_unknown_keywords
    def add(first, *, second=1):
        return first + second

    assert add(2) == add(first=1, second=2) == 3
    with pytest.raises(sf.BadInput, match=r"Unknown argument 'secnd'\. Did you mean 'second'"):
        add(1, secnd=2)
