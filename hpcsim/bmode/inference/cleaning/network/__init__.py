"""The network of `robust`, and what it learns from."""
