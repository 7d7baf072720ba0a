"""A survey's footprint and hits, and the smooth windows under which its maps are read. All maps are Galactic RING."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hpcsim.bmode.sky.survey.scales import LAST_LOW, Scales
from hpcsim.bmode.transforms import directions
from hpcsim.engine.errors import UserError

FOOTPRINT_VERSION = 1  # of how windows follow from a survey; runs record it
NSIDE, WINDOW_NSIDE, HITS_NSIDE = 256, 128, 64
MIN_SKY_FRACTION = 0.01
HOLE_DEG = 2.0  # the largest radius of a gap that is filled from around it, and so makes no edge
LEAST_HITS = 0.04  # of the typical, for a pixel to be used
_SINGLE_MULTIPOLES = 0.4  # the least sky fraction that tells them apart
_EDGE, _MARGIN = (
    math.radians(0.7),
    math.radians(1.4),
)  # a window's last smoothing, and the room that is left for it
_NOISE_OVER_SIGNAL = 2.5  # at the typical hits. It only sets weights


class Survey(NamedTuple):
    kept: np.ndarray  # (pixel) at NSIDE
    hits: np.ndarray  # (1 or channel, pixel) at HITS_NSIDE, positive everywhere; 1 gives the table's depth


def latitude_cut(sky_fraction: float, nside: int) -> np.ndarray:
    """The rings farthest from the Galactic plane that come closest to this share of the sky."""
    height = abs(directions(nside)[:, 2]).round(12)
    levels, counts = np.unique(height, return_counts=True)
    return height >= levels[np.argmin(abs(np.cumsum(counts[::-1])[::-1] / len(height) - sky_fraction))]


def disc(ra_deg: float, dec_deg: float, sky_fraction: float) -> np.ndarray:
    import healpy as hp

    centre = hp.Rotator(coord="CG")(hp.ang2vec(ra_deg, dec_deg, lonlat=True))
    return directions(NSIDE) @ centre > 1 - 2 * sky_fraction


def at_nside(kept: np.ndarray, nside: int) -> np.ndarray:
    """The pixels that are wholly kept."""
    import healpy as hp

    return hp.ud_grade(kept.astype(np.float32), nside) > 1 - 1e-6


def neighbours(nside: int, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each pair of one of the pixels, by its place among them, and a pixel that touches it."""
    import healpy as hp

    around = hp.get_all_neighbours(nside, pixels)
    return np.nonzero(around >= 0)[1], around[around >= 0]


def patches(chosen: np.ndarray) -> list[np.ndarray]:
    """The pixels of each connected part."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    pixels, places = np.flatnonzero(chosen), np.cumsum(chosen) - 1
    if not len(pixels):
        return []
    own, other = neighbours(math.isqrt(len(chosen) // 12), pixels)
    own, other = own[chosen[other]], places[other[chosen[other]]]
    labels = connected_components(coo_array((np.ones(len(own), bool), (own, other)), (len(pixels),) * 2))[1]
    return np.split(pixels[np.argsort(labels, kind="stable")], np.cumsum(np.bincount(labels))[:-1])


def _without_holes(kept: np.ndarray) -> np.ndarray:
    filled, vectors = kept.copy(), directions(NSIDE)
    for gap in patches(~kept):
        spread = np.linalg.norm(vectors[gap] - vectors[gap].mean(axis=0), axis=1).max()
        filled[gap] = spread < np.radians(HOLE_DEG)
    return filled


def _eroded(kept: np.ndarray, margin: float) -> np.ndarray:
    from scipy.spatial import KDTree

    vectors = directions(WINDOW_NSIDE)
    distances = KDTree(vectors[~kept]).query(vectors, distance_upper_bound=margin)[0]
    return distances >= margin


def _rise(inside: np.ndarray, sharpness: float) -> np.ndarray:
    """u with u - Laplacian(u) / sharpness² = 1 inside and u = 0 outside. Unlike a distance, it has no ridges."""
    from scipy.sparse import coo_array, diags_array
    from scipy.sparse.linalg import cg

    pixels, places, vectors = np.flatnonzero(inside), np.cumsum(inside) - 1, directions(WINDOW_NSIDE)
    own, other = neighbours(WINDOW_NSIDE, pixels)
    links = 0.5 / np.sum((vectors[pixels[own]] - vectors[other]) ** 2, axis=1) / sharpness**2
    inner = inside[other]
    pull = coo_array((links[inner], (own[inner], places[other[inner]])), (len(pixels),) * 2)
    rise = np.zeros(len(inside))
    rise[inside] = cg(
        (diags_array(1 + np.bincount(own, links)) - pull).tocsr(), np.ones(len(pixels)), rtol=1e-9
    )[0]
    return rise


def _smoothed(values: np.ndarray, sigma: float) -> np.ndarray:
    """Harmonics. The mean is exact, so that an even window is."""
    import healpy as hp

    lmax = min(math.ceil(4 / sigma), 5 * WINDOW_NSIDE // 2)
    alm = hp.map2alm(values - values.mean(), lmax, iter=1)
    alm[0] += values.mean() * math.sqrt(4 * math.pi)
    return hp.smoothalm(alm, sigma=sigma, pol=False)


def _scales(share: float, lmin: int | None, lmax: int) -> Scales:
    width = 1 if share >= _SINGLE_MULTIPOLES else math.ceil(3.5 / math.sqrt(share))
    least = 2 if width == 1 else max(LAST_LOW + 1, width)
    if lmin is not None and lmin < least:
        raise UserError(
            f"sky.lmin = {lmin} is lower than a footprint of {share:.1%} of the sky resolves. Raise it to {least}."
        )
    if len((scales := Scales(lmin or least, lmax, width)).edges) < 4:
        raise UserError(
            f"A footprint of {share:.1%} of the sky has fewer than three bands from ell = {scales.lmin} to "
            f"sky.lmax = {lmax}. Raise that to {scales.lmin + 3 * max(width, scales.lmin // 3)} or more, "
            "and sky.nside with it."
        )
    return scales


@dataclass(frozen=True)
class Footprint:
    """`window` purifies, and weighs pixels by their hits. `even` has a narrow edge, and makes the noise even."""

    kept: np.ndarray
    filled: np.ndarray  # with its holes
    hits: np.ndarray
    window: np.ndarray
    even: np.ndarray
    scales: Scales

    @classmethod
    def of(cls, survey: Survey, lmin: int | None, lmax: int) -> Footprint:
        import healpy as hp

        filled = _without_holes(survey.kept)
        inside = at_nside(filled, WINDOW_NSIDE)
        hits = hp.ud_grade(np.exp(np.log(survey.hits).mean(axis=0)), WINDOW_NSIDE)
        typical = np.sum(hits[inside] ** 2) / max(np.sum(hits[inside]), 1e-30)
        if (share := filled.mean()) < 0.9 * MIN_SKY_FRACTION or not inside.any():
            raise UserError(
                f"The footprint keeps {share:.2%} of the sky, and {MIN_SKY_FRACTION:.0%} is needed. "
                "A mask is 1 where the sky is used."
            )
        scales = _scales(share * np.mean(hits[inside]) / typical, lmin, lmax)
        sharpness = max(LAST_LOW, 0.7 * scales.lmin)
        if not (inside := _eroded(inside, _MARGIN)).any():
            raise UserError("No part of the footprint is 3 degrees across. Give one with fewer gaps.")
        weights, root = (
            hp.alm2map(_smoothed(values, 0.5 / sharpness), WINDOW_NSIDE)
            for values in (hits / (hits + _NOISE_OVER_SIGNAL * typical), np.sqrt(hits))
        )
        window = _smoothed(weights * _rise(inside, sharpness) ** 2, _EDGE)
        return cls(survey.kept, filled, survey.hits, window, _smoothed(root * inside, _EDGE), scales)

    def arrays(self) -> dict[str, np.ndarray]:
        """For a file."""
        return {
            "kept": np.packbits([self.kept, self.filled]),
            "hits": self.hits,
            "windows": np.array([self.window, self.even]).view(float),
            "scales": np.array([self.scales.lmin, self.scales.lmax, self.scales.width]),
        }

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray]) -> Footprint:
        kept, filled = np.unpackbits(arrays["kept"]).astype(bool).reshape(2, -1)
        window, even = arrays["windows"].view(complex)
        return cls(kept, filled, arrays["hits"], window, even, Scales(*arrays["scales"].tolist()))
