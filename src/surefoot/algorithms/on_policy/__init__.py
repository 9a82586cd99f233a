"""On-policy algorithms: CPO, TRPO and the baselines."""
