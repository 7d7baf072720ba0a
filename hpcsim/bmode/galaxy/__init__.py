"""A family of random polarized Galaxies, made of Gaussian fields and no template."""

from hpcsim.bmode.galaxy.family import FAMILY, FAMILY_VERSION, galaxy_modes, paint_galaxies, random_galaxy

__all__ = ["FAMILY", "FAMILY_VERSION", "galaxy_modes", "paint_galaxies", "random_galaxy"]
