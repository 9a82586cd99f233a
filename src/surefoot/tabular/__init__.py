"""Finite constrained MDPs: the model, its file formats and exact solvers. Only `simulator` imports JAX."""
