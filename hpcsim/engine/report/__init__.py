"""Pages, the look of figures, and the intervals that both show."""
