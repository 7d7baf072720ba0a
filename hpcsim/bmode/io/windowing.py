"""From Q/U maps in any frame to Galactic harmonics, with no pixel outside the footprint."""

from functools import lru_cache
from typing import NamedTuple

import ducc0
import healpy as hp
import numpy as np
from scipy.spatial.transform import Rotation

from hpcsim.bmode.harmonics import count_modes, from_complex, per_mode, to_complex
from hpcsim.bmode.io.holes import Holes
from hpcsim.bmode.io.survey import in_frame, shrunk
from hpcsim.bmode.sky.survey import purity
from hpcsim.bmode.sky.survey.coverage import CutSky, WholeSky
from hpcsim.bmode.sky.survey.footprint import NSIDE, at_nside
from hpcsim.bmode.transforms import e_and_b_modes, rings

MIN_CUT_NSIDE = 128  # on coarser pixels the window's edge is too rough to keep E out of B


class _Windows(NamedTuple):
    """For a map. The windows hold each pixel's area, and span the rings that the footprint touches."""

    used: np.ndarray
    holes: Holes
    span: slice
    geometry: purity.Geometry
    even: np.ndarray
    conjugates: list[np.ndarray]  # of the window that purifies, and of its two derivatives


def _touched_rings(inside: np.ndarray) -> tuple[slice, purity.Geometry]:
    """Their pixels in a RING map, and their geometry from the first of those on."""
    geometry = rings(hp.npix2nside(len(inside)))
    touched = np.flatnonzero(np.logical_or.reduceat(inside, geometry["ringstart"].astype(int)))
    own = {name: values[touched[0] : touched[-1] + 1] for name, values in geometry.items()}
    first, end = own["ringstart"][0], own["ringstart"][-1] + own["nphi"][-1]
    return slice(int(first), int(end)), own | {"ringstart": own["ringstart"] - first}


@lru_cache(maxsize=2)
def _windows(coverage: CutSky, nside: int, frame: str) -> _Windows:
    footprint, coarse = coverage.footprint, min(nside, NSIDE)
    kept, filled, alm = footprint.kept, footprint.filled, [footprint.window, coverage.even]
    if frame != "G":
        kept, filled = (at_nside(in_frame(shrunk(m), ("G", frame), 2 * NSIDE), NSIDE) for m in (kept, filled))
        alm = [hp.Rotator(coord=["G", frame]).rotate_alm(one) for one in alm]
    kept, filled = at_nside(kept, coarse), at_nside(filled, coarse)
    (span, geometry), area = _touched_rings(at_nside(filled, nside)), hp.nside2pixarea(nside)
    return _Windows(
        at_nside(kept, nside),
        Holes(filled & ~kept, kept),
        span,
        geometry,
        purity.derivative(alm[1] * area, 0, geometry),
        [purity.derivative(alm[0] * area, order, geometry).conj() for order in range(3)],
    )


def used_pixels(coverage: WholeSky, nside: int, frame: str) -> np.ndarray:
    return (
        _windows(coverage, nside, frame).used
        if isinstance(coverage, CutSky)
        else np.ones(12 * nside**2, bool)
    )


def harmonics(
    stokes: np.ndarray, coverage: WholeSky, frame: str, band_limit: int, *, plain: bool = True
) -> np.ndarray:
    """(plain and pure, E and B, mode), from RING maps (2, pixel) in the COSMO convention.

    Without `plain`, the pure harmonics stand in for those.
    """
    lmax = coverage.scales.lmax
    if isinstance(coverage, CutSky):
        windows = _windows(coverage, hp.npix2nside(stokes.shape[1]), frame)
        field = np.zeros(stokes.shape[1], complex)
        parts = field.view(float).reshape(-1, 2).T
        np.copyto(parts, stokes, where=windows.used)
        windows.holes.fill(parts)
        field, geometry = field[windows.span], windows.geometry
        alm = purity.pure_modes(field, windows.conjugates, geometry, lmax) / per_mode(np.sqrt(coverage.boost))
        if plain:
            alm = np.concatenate([purity.summed_modes(field * windows.even, geometry, lmax), alm])
    else:
        alm = e_and_b_modes(stokes, band_limit)[:, : count_modes(lmax)]
    if frame != "G":
        angles = Rotation.from_matrix(hp.Rotator(coord=[frame, "G"]).mat).as_euler("zyz")
        alm = from_complex(ducc0.sht.rotate_alm(to_complex(alm), lmax, *angles), lmax)
    return np.broadcast_to(alm.reshape(-1, 2, alm.shape[-1]), (2, 2, alm.shape[-1]))
