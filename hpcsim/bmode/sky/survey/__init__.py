"""What a survey sees of the sky: its footprint, its window and the multipoles that it resolves."""
