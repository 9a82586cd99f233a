"""Alpha spending over the repeated evaluations of one run directory."""

_FIRST_ATTEMPT_ALPHA_FRACTION = 0.8


def get_attempt_alpha_fraction(attempt: int) -> float:
    """Return the fraction of alpha for evaluation `attempt`, from 1. The fractions sum to 1."""
    if attempt == 1:
        return _FIRST_ATTEMPT_ALPHA_FRACTION
    return (1 - _FIRST_ATTEMPT_ALPHA_FRACTION) / (attempt * (attempt - 1))
