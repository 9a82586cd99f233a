"""The performance bounds behind CPO and CPI, computed exactly on a finite model."""

from surefoot.tabular.performance_bounds import (
    Change,
    kl_bound,
    mixture_bound,
    penalised_update,
    total_variation_bound,
)

__all__ = ["Change", "kl_bound", "mixture_bound", "penalised_update", "total_variation_bound"]
