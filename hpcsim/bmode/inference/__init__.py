"""From an observed sky to its spectrum and r."""
