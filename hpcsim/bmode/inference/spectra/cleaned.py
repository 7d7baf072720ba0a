"""One cleaned sky as data with an error model, and its spectrum. No estimate here has a prior on the CMB."""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import ClassVar

import numpy as np

from hpcsim.bmode.inference.cleaning.levels import level_covariance, shape_correlation
from hpcsim.bmode.scales import Scales

_scales = cache(Scales)  # so that skies share its matrices


def _soft_cube_root(ratio: np.ndarray) -> np.ndarray:
    """Straight below 0.3, since a band's power less its error's can be negative."""
    bend = np.maximum(ratio, 0.3)
    return np.cbrt(bend) * (1 + (ratio - bend) / (3 * bend))


@dataclass(frozen=True)
class CleanedSky:
    """In µK_CMB. The low multipoles are kept as modes, and the high ones as a spectrum."""

    FILE_MARK: ClassVar = {"holds": "a cleaned B-mode sky", "format_version": 2}

    multipoles: np.ndarray  # the three numbers of `Scales`
    low: np.ndarray  # (mode), of which there may be none
    response: np.ndarray  # (mode, column): to independent parts of the sky
    spread: np.ndarray  # (column, ell): their variance, from C_ell
    uncertain: np.ndarray  # (2, mode, mode): the error's steep part and its white part
    certain: np.ndarray  # (mode, mode): the rest of its covariance
    low_spreads: np.ndarray  # (2): of the logarithm of the two parts' levels
    high: np.ndarray  # (high step): C_ell, less the error's
    high_windows: np.ndarray  # (high step, ell): its mean, from the sky's C_ell
    high_parts: np.ndarray  # (noise and foreground, high step): the error's C_ell
    high_scatter: (
        np.ndarray
    )  # (high step, high step): the covariance of `high` if signal and error add up to 1
    high_spreads: np.ndarray  # (3): see `level_covariance`
    gain_rms: np.ndarray  # of the whole map

    @cached_property
    def scales(self) -> Scales:
        return _scales(*self.multipoles.tolist())

    @property
    def high_error(self) -> np.ndarray:
        return self.high_parts.sum(axis=0)

    def signal(self, columns: np.ndarray) -> np.ndarray:
        """The covariance of the low modes, from the variance of each column."""
        return self.response * columns @ self.response.T

    @cached_property
    def high_levels(self) -> np.ndarray:
        """The part of the covariance of `high` that comes from not knowing the error's level."""
        shape = shape_correlation(self.scales, self.scales.steps[self.scales.low_steps :])
        return level_covariance(self.high_parts, self.high_spreads, shape)


class Spectrum:
    """The sky's own C_ell in each step, linear in the map's power, so with no prior on the CMB.

    At low ell it is the quadratic estimator of Tegmark (1997). `fiducial` (ell) only sets its weights.
    """

    def __init__(self, sky: CleanedSky, fiducial: np.ndarray) -> None:
        self.sky, self.scales, count = sky, sky.scales, sky.scales.low_steps
        # What the low modes take from above counts as their last multipole.
        members = np.eye(count + 1)[sky.scales.members.argmax(axis=1).clip(max=count - 1), :count]
        self._members, error = sky.spread @ members, sky.uncertain.sum(axis=0) + sky.certain
        filters = np.linalg.solve(error + sky.signal(sky.spread @ fiducial), sky.response)
        self._weights, self._error = sky.response.T @ filters, filters.T @ error @ filters
        mixing = self._members.T @ self._weights**2 @ sky.spread
        self._unmixing = np.linalg.solve(mixing @ members, self._members.T)
        self.cl = np.concatenate(
            [self._unmixing @ ((sky.low @ filters) ** 2 - self._error.diagonal()), sky.high]
        )
        self.windows = np.vstack([np.linalg.solve(mixing @ members, mixing), sky.high_windows])  # (step, ell)
        traces = np.sum(sky.uncertain @ filters * filters, axis=1)
        self._shifts = sky.low_spreads[:, None] * traces @ self._unmixing.T

    def covariance(self, signal: np.ndarray) -> np.ndarray:
        """Of `cl` for a CMB with this spectrum (ell): cosmic variance, the error, and what is unknown of it."""
        low, mean = self.scales.low_steps, self.windows @ signal
        total = self._error + (self._weights * (self.sky.spread @ signal)) @ self._weights
        covariance = np.outer(mean, mean) * (2 * self.sky.gain_rms) ** 2
        covariance[:low, :low] += (
            2 * self._unmixing @ total**2 @ self._unmixing.T + self._shifts.T @ self._shifts
        )
        power = mean[low:].clip(0) + self.sky.high_error
        covariance[low:, low:] += self.sky.high_scatter * np.outer(power, power) + self.sky.high_levels
        return covariance

    def in_bands(self, covariance: np.ndarray) -> np.ndarray:
        return self.scales.band_averages @ covariance @ self.scales.band_averages.T

    @property
    def bandpowers(self) -> np.ndarray:
        return self.scales.band_averages @ self.cl

    @property
    def band_windows(self) -> np.ndarray:
        """(band, ell). On the whole sky, a band power is the mean of C_ell over its modes."""
        return self.scales.band_averages @ self.windows

    @cached_property
    def _own(self) -> tuple[np.ndarray, np.ndarray]:
        signal = self.bandpowers.clip(0)[self.scales.step_bands]
        return signal, self.covariance(self.scales.members @ signal)

    @property
    def band_covariance(self) -> np.ndarray:
        """About the theory, for a CMB with the measured band powers."""
        return self.in_bands(self._own[1])

    @property
    def sigma(self) -> np.ndarray:
        """Of `cl` about the spectrum of this sky as a whole, which has no cosmic variance."""
        signal, covariance = self._own
        cosmic = 2 * signal**2 / self.scales.step_modes
        return np.sqrt(np.maximum(covariance.diagonal() - cosmic, 1e-3 * cosmic))

    def amplitude(self, shapes: np.ndarray, fiducial: np.ndarray, fitted: np.ndarray) -> tuple[float, float]:
        """Of the first of the spectra (shape, ell) by least squares, which may be negative, and its error.

        Its weights are for the `fiducial` spectrum, so as not to lean on the data, and its error for the `fitted`.
        """
        design = self.band_windows @ shapes.T
        solved = np.linalg.solve(self.in_bands(self.covariance(fiducial)), design)
        weights = np.linalg.solve(design.T @ solved, solved.T)[0]
        return weights @ self.bandpowers, np.sqrt(weights @ self.in_bands(self.covariance(fitted)) @ weights)

    def chi_square(self, theory: np.ndarray) -> float:
        """Of the band powers. Each is a scaled chi-square variable, whose cube root is nearly Gaussian."""
        covariance, without = (self.in_bands(self.covariance(cl)) for cl in (theory, 0 * theory))
        sigma, floor, expected = (
            np.sqrt(covariance.diagonal()),
            np.sqrt(without.diagonal()),
            self.band_windows @ theory,
        )
        # The scatter grows as signal plus an offset, which two spectra determine. No band has more than its modes.
        modes = np.diff(np.square(self.scales.edges))
        width = np.maximum((sigma - floor) / np.maximum(expected, 1e-3 * floor), np.sqrt(2 / modes))
        ratio = 1 + (self.bandpowers - expected) * width / sigma
        z = (_soft_cube_root(ratio) - 1 + width**2 / 9) * 3 / width
        return float(z @ np.linalg.solve(covariance / np.outer(sigma, sigma), z))
