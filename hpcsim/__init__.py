"""Simulate many skies, reduce them, and train networks on them."""
