"""Beams and pixel windows for polarization, from ell = 0."""

from functools import cache

import ducc0
import numpy as np

_SUBPIXELS = 8  # along each side of a pixel
_SAMPLES = 128  # pixels of each base pixel


def gaussian_beam(fwhm_arcmin: float | np.ndarray, lmax: int) -> np.ndarray:
    """(..., ell), for a spin-2 field."""
    sigma = np.radians(np.asarray(fwhm_arcmin)[..., None] / 60) / np.sqrt(8 * np.log(2))
    ell = np.arange(lmax + 1)
    return np.exp(-(ell * (ell + 1) - 4) * sigma**2 / 2)


@cache
def pixel_window(nside: int, lmax: int) -> np.ndarray:
    """Computed, since healpy would download it. Zero below ell = 2.

    Its square is the correlation function of one multipole, averaged over pairs of points in a pixel.
    """
    from scipy.special import eval_jacobi

    # All polar base pixels have the shapes of number 0, and all equatorial ones those of number 4.
    within = np.unique((np.arange(_SAMPLES * 4) * (np.sqrt(5) - 1) / 2 % 1 * nside**2).astype(int))
    pixels = np.concatenate([within, 4 * nside**2 + within[::2]])
    fine = ducc0.healpix.Healpix_Base(nside * _SUBPIXELS, "NEST")
    points = fine.pix2vec(pixels[:, None] * _SUBPIXELS**2 + np.arange(_SUBPIXELS**2))
    gaps = 1 - (points @ points.swapaxes(1, 2)).ravel()
    pairs, edges = np.histogram(gaps, 200)
    cosine = 1 - np.histogram(gaps, edges, weights=gaps)[0] / np.maximum(pairs, 1)
    wigner_d22 = ((1 + cosine) / 2) ** 2 * eval_jacobi(np.arange(lmax - 1)[:, None], 0, 4, cosine)
    squared = wigner_d22 @ pairs / pairs.sum()
    # Points stand for subpixels, whose own window is this one's to the power 1 / _SUBPIXELS^2.
    return np.concatenate([[0, 0], squared ** (0.5 / (1 - _SUBPIXELS**-2))])
