"""The stored work of each estimator of r."""
