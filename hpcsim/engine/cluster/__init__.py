"""Launching ranks, on this machine or through SLURM."""
