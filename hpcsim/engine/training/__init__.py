"""Lessons, the trainer and the model file."""
