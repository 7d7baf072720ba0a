"""Users' spectra and reflection coefficients."""
