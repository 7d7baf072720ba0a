"""Maps in FITS files: users' own, and exported ones."""
