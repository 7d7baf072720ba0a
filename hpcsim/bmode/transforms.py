"""Batches of transforms between harmonics and RING maps, and between Q/U and B."""

from collections.abc import Callable
from functools import cache, cached_property
from itertools import pairwise
from typing import Any, Protocol

import ducc0
import numpy as np

from hpcsim.bmode.harmonics import count_modes, degrees_and_orders, from_complex, lmax_of, to_complex

MATRIX_NSIDE = 16  # above this, ducc0 is faster than matrix products


def highest_multipole(nside: int) -> int:
    """The largest lmax that least squares recovers from a band-limited map."""
    return 3 * nside - 1 if nside <= MATRIX_NSIDE else 5 * nside // 2


@cache
def rings(nside: int) -> dict[str, Any]:
    return ducc0.healpix.Healpix_Base(nside, "RING").sht_info()


def directions(nside: int) -> np.ndarray:
    """Unit vectors (pixel, 3)."""
    return ducc0.healpix.Healpix_Base(nside, "RING").pix2vec(np.arange(12 * nside**2))


def _nside_of(maps: np.ndarray) -> int:
    return round((maps.shape[-1] / 12) ** 0.5)


def _least_squares(maps: np.ndarray, lmax: int, spin: int, tolerance: float) -> np.ndarray:
    geometry = rings(_nside_of(maps))
    return ducc0.sht.pseudo_analysis(
        map=maps, lmax=lmax, spin=spin, maxiter=200, epsilon=tolerance, **geometry
    )[0]


class Transform(Protocol):
    """Any leading axes are a batch."""

    def synthesize(self, alm: np.ndarray) -> np.ndarray:
        """Maps, in the precision of `alm`."""

    def integrate(self, maps: np.ndarray) -> np.ndarray:
        """The sum over pixels of map x harmonic x area: quick, but wrong near ell = 3 nside."""

    def analyze(self, maps: np.ndarray) -> np.ndarray:
        """The least-squares harmonics, which are exact for a band-limited map."""


class MatrixTransform:
    """A Legendre matrix for each m, then a Fourier matrix for each ring, over the whole batch."""

    def __init__(self, nside: int, lmax: int) -> None:
        from scipy.special import sph_legendre_p

        geometry, orders = rings(nside), np.arange(-lmax, lmax + 1)
        self._ell, self._m = degrees_and_orders(lmax)
        self._pixels, self._modes = 12 * nside**2, count_modes(lmax)
        self._by_order = np.argsort(self._m, kind="stable")
        self._by_degree = np.argsort(self._by_order)
        self._orders = [slice(*ends) for ends in pairwise([0, *np.cumsum(np.bincount(self._m + lmax))])]
        self._rings = [slice(*ends) for ends in pairwise([0, *map(int, np.cumsum(geometry["nphi"]))])]
        theta = geometry["theta"][:, None]
        legendre = [
            sph_legendre_p(self._ell[self._m == m], abs(m), theta).reshape(len(theta), -1) for m in orders
        ]
        fourier = []
        for count, first in zip(geometry["nphi"], geometry["phi0"], strict=True):
            angle = np.outer(abs(orders), first + 2 * np.pi * np.arange(count) / count)
            waves = np.where(orders[:, None] < 0, np.sin(angle), np.cos(angle))
            fourier.append(waves * np.where(orders == 0, 1, np.sqrt(2))[:, None])
        self._matrices = {
            np.dtype(kind): ([a.astype(kind) for a in legendre], [a.astype(kind) for a in fourier])
            for kind in (np.float32, np.float64)
        }

    def synthesize(self, alm: np.ndarray) -> np.ndarray:
        legendre, fourier = self._matrices[alm.dtype]
        modes = alm.reshape(-1, self._modes).take(self._by_order, axis=1)
        waves = np.empty((len(legendre), len(fourier), len(modes)), alm.dtype)
        for matrix, order, wave in zip(legendre, self._orders, waves, strict=True):
            np.matmul(matrix, modes[:, order].T, out=wave)
        maps = np.empty((len(modes), self._pixels), alm.dtype)
        for index, (matrix, ring) in enumerate(zip(fourier, self._rings, strict=True)):
            np.matmul(waves[:, index].T, matrix, out=maps[:, ring])
        return maps.reshape(*alm.shape[:-1], -1)

    def integrate(self, maps: np.ndarray) -> np.ndarray:
        legendre, fourier = self._matrices[maps.dtype]
        flat = maps.reshape(-1, self._pixels)
        waves = np.empty((len(legendre), len(fourier), len(flat)), maps.dtype)
        for index, (matrix, ring) in enumerate(zip(fourier, self._rings, strict=True)):
            np.matmul(matrix, flat[:, ring].T, out=waves[:, index])
        modes = np.empty((len(flat), self._modes), maps.dtype)
        for matrix, order, wave in zip(legendre, self._orders, waves, strict=True):
            np.matmul(wave.T, matrix, out=modes[:, order])
        modes *= 4 * np.pi / self._pixels
        return modes.take(self._by_degree, axis=1).reshape(*maps.shape[:-1], -1)

    @cached_property
    def _inverse_gram(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """The normal equations fall into 12 blocks, by the grid's two mirrors and its quarter turn."""
        turn = np.where(self._m % 2, 1, self._m % 4)
        symmetry = 4 * turn + 2 * ((self._ell + self._m) % 2) + (self._m < 0)
        blocks = [np.flatnonzero(symmetry == kind) for kind in np.unique(symmetry)]
        probes = np.zeros((max(map(len, blocks)), self._modes))
        for block in blocks:  # blocks do not mix, so one map probes a mode of each
            probes[np.arange(len(block)), block] = 1
        gram = self.integrate(self.synthesize(probes))
        return [(block, np.linalg.inv(gram[: len(block), block])) for block in blocks]

    def analyze(self, maps: np.ndarray) -> np.ndarray:
        alm = self.integrate(maps.astype(np.float64, copy=False)).reshape(-1, self._modes)
        for block, inverse in self._inverse_gram:
            alm[:, block] = alm.take(block, axis=1) @ inverse
        return alm.reshape(*maps.shape[:-1], -1)


def _each(function: Callable[[np.ndarray], np.ndarray], batch: np.ndarray) -> np.ndarray:
    rows = batch.reshape(-1, 1, batch.shape[-1])
    return np.stack([function(row) for row in rows]).reshape(*batch.shape[:-1], -1)


class DuccTransform:
    """One map at a time, with nothing of the size pixels x modes in memory."""

    def __init__(self, nside: int, lmax: int) -> None:
        self._lmax, self._options = lmax, {"lmax": lmax, "spin": 0, **rings(nside)}

    def synthesize(self, alm: np.ndarray) -> np.ndarray:
        coefficients = to_complex(alm).astype(np.result_type(alm, np.complex64), copy=False)
        return _each(lambda row: ducc0.sht.synthesis(alm=row, **self._options), coefficients)

    def integrate(self, maps: np.ndarray) -> np.ndarray:
        alm = _each(lambda row: ducc0.sht.adjoint_synthesis(map=row, **self._options), maps)
        return from_complex(alm, self._lmax) * (4 * np.pi / maps.shape[-1])

    def analyze(self, maps: np.ndarray) -> np.ndarray:
        alm = _each(lambda row: _least_squares(row.astype(float), self._lmax, 0, 1e-12), maps)
        return from_complex(alm, self._lmax)


@cache
def transform(nside: int, lmax: int) -> Transform:
    return MatrixTransform(nside, lmax) if nside <= MATRIX_NSIDE else DuccTransform(nside, lmax)


def stokes_maps(e_and_b: np.ndarray, nside: int) -> np.ndarray:
    """Q and U (2, pixel) in the COSMO convention, from the harmonics (2, mode) of E and B."""
    return ducc0.sht.synthesis(alm=to_complex(e_and_b), lmax=lmax_of(e_and_b), spin=2, **rings(nside))


def e_and_b_modes(stokes: np.ndarray, lmax: int) -> np.ndarray:
    """The least-squares E and B harmonics (2, mode) of a full-sky Q/U map (2, pixel)."""
    return from_complex(_least_squares(np.asarray(stokes, float), lmax, 2, 1e-10), lmax)


def b_modes(stokes: np.ndarray, lmax: int) -> np.ndarray:
    return e_and_b_modes(stokes, lmax)[1]


def rough_modes(stokes: np.ndarray, lmax: int) -> np.ndarray:
    """E and B by one sum over pixels, good to a percent up to lmax = 2 nside."""
    alm = ducc0.sht.adjoint_synthesis(map=stokes, lmax=lmax, spin=2, **rings(_nside_of(stokes)))
    return from_complex(alm, lmax) * (4 * np.pi / stokes.shape[-1])
