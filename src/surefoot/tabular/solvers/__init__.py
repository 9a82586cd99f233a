"""Exact solvers of finite models."""
