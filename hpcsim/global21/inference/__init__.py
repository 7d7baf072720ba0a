"""From a spectrum to the posterior of its parameters."""
