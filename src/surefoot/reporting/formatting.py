"""Numbers as text, for the pages and the console."""

from surefoot.evaluation.certificate import Bounds
from surefoot.statistics import capping

NO_BREAK_SPACE = "\N{NO-BREAK SPACE}"
_SIGNIFICANT_DIGITS = 4


def format_number(value: float | None) -> str:
    return "unknown" if value is None else f"{value:,.0f}" if 1e4 <= abs(value) < 1e9 else f"{value:.4g}"


def format_bound(value: float, *, round_up: bool) -> str:
    """Round a confidence bound outwards, so that the printed bound still holds."""
    sign = 1 if round_up else -1
    return format_number(0.0 + sign * capping.round_up(sign * value, _SIGNIFICANT_DIGITS))


def format_interval(bounds: Bounds) -> str:
    if bounds.lower is None and bounds.upper is None:
        return "no bounds"
    return f"{format_number(bounds.lower)} to {format_number(bounds.upper)}"


def format_estimate(bounds: Bounds) -> str:
    return f"{format_number(bounds.mean)} ({format_interval(bounds)})"
