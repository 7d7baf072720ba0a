"""What tells stored work from other work, and what a study may take from it."""
