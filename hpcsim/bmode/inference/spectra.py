"""One cleaned sky as data with an error model, and its spectrum. No estimate here has a prior on the CMB."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from hpcsim.bmode.harmonics import LMIN, lmax_of, multipoles, per_mode
from hpcsim.bmode.ilc import bin_averages

Array = Any  # of numpy or torch


def last_low_multipole(lmax: int) -> int:
    """Up to it, the error has a dense covariance. Above it, the ILC's weights are fitted."""
    return min(12, lmax // 3)


def band_edges(lmax: int) -> list[int]:
    """Of the band powers, [low, high). One is where the high multipoles begin."""
    last_low = last_low_multipole(lmax)
    edges = [edge for edge in (2, 4, 7, 10) if edge < last_low] + [last_low + 1]
    while (edge := max(edges[-1] * 5 // 4, edges[-1] // 8 * 8 + 8)) < lmax - 3:
        edges.append(edge)
    return [*edges, lmax + 1]


def _soft_cube_root(ratio: np.ndarray) -> np.ndarray:
    """Straight below 0.3, since a band's power less its error's can be negative."""
    bend = np.maximum(ratio, 0.3)
    return np.cbrt(bend) * (1 + (ratio - bend) / (3 * bend))


def level_covariance(parts: Array, spreads: Array, same_band: Array) -> Array:
    """What is unknown of the error's spectrum, from its parts (..., noise and foreground, ell).

    The `spreads` (..., 3) are shares: of the noise, of the foreground, and of the foreground in each band alone.
    """
    noise, foreground = (parts[..., part, :, None] * parts[..., part, None, :] for part in (0, 1))
    first, second, third = (spreads[..., index, None, None] ** 2 for index in range(3))
    return first * noise + (second + third * same_band) * foreground


@dataclass(frozen=True)
class CleanedSky:
    """In µK_CMB. The low multipoles are kept as modes, and the high ones as a spectrum."""

    FILE_MARK: ClassVar = {"holds": "a cleaned B-mode sky", "format_version": 1}

    low: np.ndarray  # (mode)
    basis: (
        np.ndarray
    )  # (mode, kept): the combinations of low modes that the mask leaves; with none, the identity
    uncertain: np.ndarray  # (2, mode, mode): the error's steep part and its white part
    certain: np.ndarray  # (mode, mode): the rest of its covariance
    low_spreads: np.ndarray  # (2): of the logarithm of the two parts' levels
    high: np.ndarray  # (high ell): C_ell, less the error's
    high_parts: np.ndarray  # (noise and foreground, high ell): the error's C_ell
    high_scatter: np.ndarray  # (high ell, high ell): the covariance of `high` if signal and error add up to 1
    high_spreads: np.ndarray  # (3): see `level_covariance`
    gain_rms: np.ndarray  # of the whole map

    @property
    def last_low(self) -> int:
        return lmax_of(self.low)

    @property
    def high_error(self) -> np.ndarray:
        return self.high_parts.sum(axis=0)

    @cached_property
    def edges(self) -> list[int]:
        return band_edges(self.last_low + len(self.high))

    @cached_property
    def windows(self) -> np.ndarray:
        """(band, ell): a band power is the mean of C_ell over its modes."""
        return bin_averages(self.edges)

    def restricted(self, covariance: np.ndarray) -> np.ndarray:
        """To the combinations of `basis`."""
        return (
            covariance if len(self.basis) == self.basis.shape[1] else self.basis.T @ covariance @ self.basis
        )

    @cached_property
    def high_levels(self) -> np.ndarray:
        """The part of the covariance of `high` that comes from not knowing the error's level."""
        band = np.repeat(self.edges[:-1], np.diff(self.edges))[-len(self.high) :]
        return level_covariance(self.high_parts, self.high_spreads, band == band[:, None])


class Spectrum:
    """The sky's own C_ell, linear in the map's power, so unbiased for any CMB.

    At low ell it is the quadratic estimator of Tegmark (1997). `fiducial` (ell) only sets its weights.
    """

    def __init__(self, sky: CleanedSky, fiducial: np.ndarray) -> None:
        self.sky, self._count = sky, sky.last_low - 1
        self._starts = multipoles(sky.last_low) ** 2 - LMIN**2
        error = sky.uncertain.sum(axis=0) + sky.certain
        kept = sky.restricted(error + np.diag(per_mode(fiducial[: self._count])))
        self._weights = weights = sky.basis @ np.linalg.solve(kept, sky.basis.T)
        self._error = weights @ error @ weights
        self._unmixing = np.linalg.inv(self._by_ell(weights**2))
        power = np.add.reduceat((weights @ sky.low) ** 2 - self._error.diagonal(), self._starts)
        self.cl = np.concatenate([self._unmixing @ power, sky.high])
        traces = np.add.reduceat(np.sum(weights @ sky.uncertain * weights, axis=2), self._starts, axis=1)
        self._shifts = sky.low_spreads[:, None] * traces @ self._unmixing

    def _by_ell(self, matrix: np.ndarray) -> np.ndarray:
        return np.add.reduceat(np.add.reduceat(matrix, self._starts, axis=0), self._starts, axis=1)

    def covariance(self, signal: np.ndarray) -> np.ndarray:
        """(ell, ell) of `cl` for a CMB with this spectrum: cosmic variance, the error, and what is unknown of it."""
        low = self._count
        total = self._error + (self._weights * per_mode(signal[:low])) @ self._weights
        covariance = np.outer(signal, signal) * (2 * self.sky.gain_rms) ** 2
        covariance[:low, :low] += 2 * self._unmixing @ self._by_ell(total**2) @ self._unmixing
        covariance[:low, :low] += self._shifts.T @ self._shifts
        power = signal[low:] + self.sky.high_error
        covariance[low:, low:] += self.sky.high_scatter * np.outer(power, power) + self.sky.high_levels
        return covariance

    @property
    def bandpowers(self) -> np.ndarray:
        return self.sky.windows @ self.cl

    @cached_property
    def _own(self) -> tuple[np.ndarray, np.ndarray]:
        signal = np.repeat(self.bandpowers.clip(0), np.diff(self.sky.edges))
        return signal, self.covariance(signal)

    @property
    def band_covariance(self) -> np.ndarray:
        """About the theory, for a CMB with the measured band powers."""
        return self.sky.windows @ self._own[1] @ self.sky.windows.T

    @property
    def sigma(self) -> np.ndarray:
        """Of `cl` about this sky's own spectrum, which has no cosmic variance."""
        signal, covariance = self._own
        cosmic = 2 * signal**2 / (2 * multipoles(len(signal) + 1) + 1)
        return np.sqrt(np.maximum(covariance.diagonal() - cosmic, 1e-3 * cosmic))

    def chi_square(self, theory: np.ndarray) -> float:
        """Of the band powers. Each is a scaled chi-square variable, whose cube root is nearly Gaussian."""
        windows = self.sky.windows
        covariance, without = (windows @ self.covariance(cl) @ windows.T for cl in (theory, 0 * theory))
        sigma, floor, expected = np.sqrt(covariance.diagonal()), np.sqrt(without.diagonal()), windows @ theory
        # The scatter grows as signal plus an offset, which two spectra determine. No band has more than its modes.
        modes = np.diff(np.square(self.sky.edges))
        width = np.maximum((sigma - floor) / np.maximum(expected, 1e-3 * floor), np.sqrt(2 / modes))
        ratio = 1 + (self.bandpowers - expected) * width / sigma
        z = (_soft_cube_root(ratio) - 1 + width**2 / 9) * 3 / width
        return float(z @ np.linalg.solve(covariance / np.outer(sigma, sigma), z))
