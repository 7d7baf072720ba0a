"""From band powers and low modes to a posterior."""
