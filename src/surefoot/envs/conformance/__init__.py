"""Experiments that establish how copies of a Python environment behave, before any evidence rests on them."""
