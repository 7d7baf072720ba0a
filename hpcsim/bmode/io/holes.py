"""Small holes in a map, filled with what the pixels around them predict for a sky of E modes.

Over a small hole a large-scale harmonic is nearly constant, and for E modes the mean of Q and U in a hole follows
from its rim. So the filled map has next to no false B, which zeros or a smooth filling would give.
"""

from functools import cache

import healpy as hp
import numpy as np
from scipy.linalg import solve
from scipy.special import jv

from hpcsim.bmode.sky.survey.footprint import HOLE_DEG, NSIDE, patches

_RIM_PIXELS = 6  # its width
_NUGGET = 0.003  # of a pixel's variance: the noise, B modes, and what pixels alias


@cache
def _correlations(nside: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """By distance, the means of P P* and of P P along the line between them. E is white up to the pixels' scale."""
    side, ell = hp.nside2resol(nside), np.arange(4.0, 10 * nside, 4)
    power = ell * (1 + (60 / ell) ** 2.5) * np.exp(-((ell * side) ** 2) / 4)
    distances = np.linspace(0, 2 * np.radians(HOLE_DEG) + 4 * _RIM_PIXELS * side, 500)
    same, opposite = (jv(order, np.outer(distances, ell)) @ power for order in (0, 4))
    scale = same[0] - np.interp(2 * side, distances, same)
    return distances, same / scale, opposite / scale


def _prediction(nside: int, hole: np.ndarray, rim: np.ndarray) -> np.ndarray:
    """The matrix from Q and then U on the rim to the same in the hole."""
    pixels = np.concatenate([hole, rim])
    theta, phi = hp.pix2ang(nside, pixels)
    south = np.array([np.cos(theta) * np.cos(phi), np.cos(theta) * np.sin(phi), -np.sin(theta)])
    plane = south[:, 0] + 1j * np.array([-np.sin(phi[0]), np.cos(phi[0]), 0])
    places, bearings = plane @ hp.pix2vec(nside, pixels), np.angle(plane @ south)
    steps, (distances, *tables) = places[:, None] - places[len(hole) :], _correlations(nside)
    same, opposite = (np.interp(abs(steps), distances, table) for table in tables)
    own, other = bearings[:, None], bearings[len(hole) :]
    same, opposite = (
        same * np.exp(2j * (other - own)),
        opposite * np.exp(4j * np.angle(steps) - 2j * (own + other)),
    )
    blocks = np.array(
        [[(same + opposite).real, (opposite - same).imag], [(same + opposite).imag, (same - opposite).real]]
    ).swapaxes(1, 2)
    inner, outer = (part.reshape(-1, 2 * len(rim)) for part in np.split(blocks, [len(hole)], axis=1))
    return solve(outer + _NUGGET * np.eye(len(outer)), inner.T, assume_a="sym").T


class Holes:
    """Of RING maps: `holes` are to be filled, and `used` pixels are observed. Both are at an nside up to NSIDE."""

    def __init__(self, holes: np.ndarray, used: np.ndarray) -> None:
        self._nside = nside = hp.npix2nside(len(holes))
        assert nside <= NSIDE
        self._fillings = []
        for hole in patches(holes):
            discs = [
                hp.query_disc(nside, vector, _RIM_PIXELS * hp.nside2resol(nside))
                for vector in np.transpose(hp.pix2vec(nside, hole))
            ]
            rim = np.unique(np.concatenate(discs))
            if len(rim := rim[used[rim]]):
                self._fillings.append((hole, rim, _prediction(nside, hole, rim)))

    def fill(self, stokes: np.ndarray) -> None:
        """Q and U (2, pixel), which may be finer than the holes."""
        nside = hp.npix2nside(stokes.shape[1])
        parts = (nside // self._nside) ** 2
        for hole, rim, prediction in self._fillings:
            inner, outer = (
                hp.nest2ring(nside, hp.ring2nest(self._nside, pixels)[:, None] * parts + np.arange(parts))
                for pixels in (hole, rim)
            )
            stokes[:, inner] = (prediction @ stokes[:, outer].mean(axis=2).ravel()).reshape(2, -1, 1)
