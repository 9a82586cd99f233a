"""Configuration, spaces, trajectory types, errors and file I/O. Imports no JAX."""
