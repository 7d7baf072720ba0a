"""A map's frame, tested on the Galactic plane. The CMB cannot tell, since it is the same in every direction."""

import healpy as hp
import numpy as np

from hpcsim.bmode.harmonics import degrees_and_orders, lmax_of
from hpcsim.bmode.io.observations import Observation
from hpcsim.bmode.sky.survey.coverage import WholeSky
from hpcsim.bmode.transforms import directions, stokes_maps
from hpcsim.engine.errors import UserError

FRAMES = {"G": "Galactic", "C": "equatorial", "E": "ecliptic"}
_LOWEST_ELL = 8  # below it, a few modes would decide
_BRIGHTEST = 0.1  # of the pixels, which trace the plane
_PLANE = 3.0  # the flatness from which a map shows one
_PLANE_IN_FOOTPRINT = 15.0  # where the few bright clouds reach 10 by chance, and the plane itself 40
_FLATTER = 1.5  # by which another frame must do better. Equatorial for ecliptic tilts the plane by 12 degrees


def flatness(e_and_b: np.ndarray, frame: str, coverage: WholeSky) -> dict[str, float]:
    """Of a map that was turned to Galactic from `frame`, had it been in each frame.

    It is the mean of sin² b over the footprint, over that of the brightest pixels.
    """
    lmax = lmax_of(e_and_b)
    nside = 1 << (lmax // 2).bit_length()
    used = degrees_and_orders(lmax)[0] >= max(_LOWEST_ELL, coverage.scales.lmin)
    inside = (weights := coverage.weights(nside)) > weights.max() / 2
    power = np.sum(stokes_maps(e_and_b * used, nside) ** 2, axis=0)[inside]
    poles = [
        hp.Rotator(coord=[frame, "G"]).mat @ hp.Rotator(coord=["G", other]).mat[:, 2] for other in FRAMES
    ]
    heights = (directions(nside)[inside] @ np.transpose(poles)) ** 2
    bright = np.average(heights, axis=0, weights=(power - np.quantile(power, 1 - _BRIGHTEST)).clip(0))
    return dict(zip(FRAMES, heights.mean(axis=0) / bright, strict=True))


def check_frames(sky: Observation) -> list[str]:
    """Refuse a map whose Galaxy lies where another frame would put it. Returns cautions."""
    confirmed = sky.coverage.is_cut  # a footprint may well avoid the plane
    plane = _PLANE_IN_FOOTPRINT if sky.coverage.is_cut else _PLANE
    for e_and_b, frame, source in reversed(list(zip(sky.pure, sky.frames, sky.sources, strict=True))):
        if not e_and_b.any():  # a template may be empty in a channel
            continue
        found = flatness(e_and_b, frame, sky.coverage)
        best = max(found, key=found.__getitem__)
        if found[best] > max(_FLATTER * found[frame], plane):
            raise UserError(
                f"{source} is taken as {FRAMES[frame]}, but its Galaxy lies where it would in {FRAMES[best]} "
                f"coordinates. Give the frame as COORDSYS = {best!r}, in a manifest's column coordsys, or "
                "from Python as coordsys."
            )
        confirmed |= found[frame] > plane
    return [] if confirmed else ["No map shows the Galactic plane, so the data cannot confirm their frame."]
