"""JAX's configuration, compilation, sharding and array helpers."""
