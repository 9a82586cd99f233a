"""Estimators, confidence bounds and power analysis. Imports no JAX."""
