"""Logged data: reading it, off-policy confidence bounds, and policy improvement from it."""
