"""From maps to band powers, with their windows and covariance."""
