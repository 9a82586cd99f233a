"""Collection of rollouts, with episode tracking and validation."""
