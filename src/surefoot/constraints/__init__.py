"""Limits, and what each kind of limit bounds. Imports no JAX."""
