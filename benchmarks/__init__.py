"""Every figure in the docs. `python -m benchmarks --help` says how to measure them."""
