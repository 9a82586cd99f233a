"""Policy evaluation: sampling, confidence bounds and verdicts. Start at `certifier`. Imports no JAX."""
