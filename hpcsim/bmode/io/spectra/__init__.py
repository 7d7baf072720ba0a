"""Files of cross-spectra."""
