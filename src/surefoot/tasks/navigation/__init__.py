"""Safety-Gymnasium's navigation tasks, in JAX and in MuJoCo."""
