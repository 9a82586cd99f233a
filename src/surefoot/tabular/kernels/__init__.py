"""The loops over sparse matrices. `compilation.Kernel` interprets them on small inputs and compiles them."""
