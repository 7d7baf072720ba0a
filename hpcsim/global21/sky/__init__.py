"""The forward model: from a signal, a foreground, an instrument and noise to a spectrum."""
