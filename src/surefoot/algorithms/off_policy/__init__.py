"""Learners that take their policy gradients from Q critics, which are trained on replayed steps."""
