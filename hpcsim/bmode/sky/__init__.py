"""The forward model: from a CMB, foregrounds, noise and an instrument's effects to an observed sky."""
