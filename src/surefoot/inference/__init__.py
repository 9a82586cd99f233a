"""Stored policies, read and written with NumPy only."""
