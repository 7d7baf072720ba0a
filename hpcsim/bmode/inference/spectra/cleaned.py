"""One cleaned sky as data with an error model, and its spectrum. No estimate here has a prior on the CMB."""

from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import ClassVar

import numpy as np
from scipy.linalg import block_diag

from hpcsim.bmode.inference import tuning
from hpcsim.bmode.sky.survey.scales import Scales
from hpcsim.engine.arrays import load_arrays
from hpcsim.engine.errors import UserError

_LEAST_ERROR = 1e-3  # of a variance, which rounding may take below zero
_scales = cache(Scales)  # so that skies share its matrices


def _soft_cube_root(ratio: np.ndarray) -> np.ndarray:
    """Straight below 0.3, since a band's power less its error's can be negative."""
    bend = np.maximum(ratio, 0.3)
    return np.cbrt(bend) * (1 + (ratio - bend) / (3 * bend))


@dataclass(frozen=True)
class CleanedSky:
    """In µK_CMB. The low multipoles are kept as modes, and the high ones as a spectrum."""

    FILE_MARK: ClassVar = {"holds": "a cleaned B-mode sky", "format_version": 3}

    multipoles: np.ndarray  # the three numbers of `Scales`
    low: np.ndarray  # (mode), of which there may be none
    response: np.ndarray  # (mode, column): to independent parts of the sky
    spread: np.ndarray  # (column, ell): their variance, from C_ell
    uncertain: np.ndarray  # (part, mode, mode): covariances of the error, each with a log-normal level
    certain: np.ndarray  # (mode, mode): what the ILC's fitted weights add
    low_spreads: np.ndarray  # (part): of the logarithm of those levels
    high: np.ndarray  # (high step): C_ell, less the error's
    high_windows: np.ndarray  # (high step, ell): its mean, from the sky's C_ell
    high_parts: np.ndarray  # (noise and foreground, high step): the error's C_ell
    high_scatter: np.ndarray  # (high step, high step): of `high`, if signal and error add up to 1
    high_spreads: np.ndarray  # (3): Gaussian, as shares: of the noise, the foreground's level, and its shape
    gain_rms: np.ndarray  # of the whole map
    residual: np.ndarray  # (mode, mode): of the steep residual, whose level has an exponential law
    high_residual: np.ndarray  # (high step): the part of `high_parts` whose level has such a law too

    @classmethod
    def read(cls, path: Path) -> CleanedSky:
        arrays, notes = load_arrays(path) or ({}, None)
        if notes == cls.FILE_MARK | {
            "format_version": 2
        }:  # whose `uncertain` and `high_spreads` hold the residual
            arrays |= {"residual": 0 * arrays["certain"], "high_residual": 0 * arrays["high"]}
        elif notes != cls.FILE_MARK:
            raise UserError(f"{path} is missing, damaged, or not the likelihood.safetensors of a result.")
        return cls(**arrays)

    @cached_property
    def scales(self) -> Scales:
        return _scales(*self.multipoles.tolist())

    @cached_property
    def low_error(self) -> np.ndarray:
        return self.uncertain.sum(axis=0) + self.residual + self.certain

    @property
    def high_error(self) -> np.ndarray:
        return self.high_parts.sum(axis=0)

    def signal(self, columns: np.ndarray) -> np.ndarray:
        """The covariance of the low modes, from the variance of each column."""
        return self.response * columns @ self.response.T

    @cached_property
    def high_levels(self) -> np.ndarray:
        """The covariance of `high` from those spreads. The shape has each band's own part, and a slow bend."""
        scales, (noise, foreground) = self.scales, self.high_parts
        bands, logs = scales.step_bands[scales.low_steps :], np.log(scales.ell[scales.low_steps :] + 0.5)
        bend = np.exp(-(((logs - logs[:, None]) / tuning.SHAPE_BEND) ** 2) / 2)
        shape = tuning.SHAPE_OWN * (bands == bands[:, None]) + (1 - tuning.SHAPE_OWN) * bend
        of_noise, level, of_shape = self.high_spreads**2
        return of_noise * np.outer(noise, noise) + (level + of_shape * shape) * np.outer(
            foreground, foreground
        )


class Spectrum:
    """The sky's own C_ell in each step, linear in the map's power, so with no prior on the CMB.

    At low ell it is the quadratic estimator of Tegmark (1997), and `fiducial` (ell) only sets its weights. The error's
    levels are not fitted beside it: one wild mode in the plane would then be subtracted from all.
    """

    def __init__(self, sky: CleanedSky, fiducial: np.ndarray) -> None:
        self.sky, self.scales, count, self._fiducial = sky, sky.scales, sky.scales.low_steps, fiducial
        # What the low modes take from above counts as their last multipole.
        members = np.eye(count + 1)[sky.scales.members.argmax(axis=1).clip(max=count - 1), :count]
        filters = np.linalg.solve(sky.low_error + sky.signal(sky.spread @ fiducial), sky.response)
        self._weights, self._error = sky.response.T @ filters, filters.T @ sky.low_error @ filters
        by_step = (sky.spread @ members).T
        mixing = by_step @ self._weights**2 @ sky.spread
        self._unmixing = np.linalg.solve(mixing @ members, by_step)
        self.noise = np.r_[self._unmixing @ self._error.diagonal(), sky.high_error]  # with the residual
        self.cl = np.r_[self._unmixing @ (sky.low @ filters) ** 2 - self.noise[:count], sky.high]
        self.windows = np.vstack([np.linalg.solve(mixing @ members, mixing), sky.high_windows])  # (step, ell)
        # An exponential law's deviation is its mean.
        parts, spreads = np.array([sky.residual, *sky.uncertain]), np.array([1, *sky.low_spreads])
        shifts = spreads[:, None] * np.sum(parts @ filters * filters, axis=1) @ self._unmixing.T
        self._levels = block_diag(shifts.T @ shifts, sky.high_levels + np.outer(*[sky.high_residual] * 2))

    def covariance(self, signal: np.ndarray) -> np.ndarray:
        """Of `cl` for a CMB with this spectrum (ell): cosmic variance, the error, and what is unknown of it."""
        sky, mean = self.sky, self.windows @ signal
        total = self._error + (self._weights * (sky.spread @ signal)) @ self._weights
        power = mean[self.scales.low_steps :].clip(0) + sky.high_error
        low, high = (
            2 * self._unmixing @ total**2 @ self._unmixing.T,
            sky.high_scatter * np.outer(power, power),
        )
        return block_diag(low, high) + self._levels + np.outer(mean, mean) * (2 * sky.gain_rms) ** 2

    def band_covariance(self, signal: np.ndarray) -> np.ndarray:
        return self.scales.band_averages @ self.covariance(signal) @ self.scales.band_averages.T

    @property
    def bandpowers(self) -> np.ndarray:
        return self.scales.band_averages @ self.cl

    @property
    def band_windows(self) -> np.ndarray:
        """(band, ell). On the whole sky, a band power is the mean of C_ell over its modes."""
        return self.scales.band_averages @ self.windows

    @cached_property
    def sigma(self) -> np.ndarray:
        """Of `cl` about the spectrum of this sky as a whole, which has no cosmic variance."""
        signal = self.bandpowers.clip(0)[self.scales.step_bands]
        total, cosmic = self.covariance(self.scales.members @ signal), 2 * signal**2 / self.scales.step_modes
        return np.sqrt(np.maximum(total.diagonal() - cosmic, _LEAST_ERROR * cosmic))

    def least_squares(self, shapes: np.ndarray) -> np.ndarray:
        """Weights (shape, band) that give the amplitudes of spectra (shape, ell), and do not lean on the data."""
        design = self.band_windows @ shapes.T
        solved = np.linalg.solve(self.band_covariance(self._fiducial), design)
        return np.linalg.solve(design.T @ solved, solved.T)

    def chi_square(self, theory: np.ndarray, covariance: np.ndarray) -> float:
        """Of the band powers. Each is a scaled chi-square variable, whose cube root is nearly Gaussian."""
        sigma, floor = (np.sqrt(one.diagonal()) for one in (covariance, self.band_covariance(0 * theory)))
        expected = self.band_windows @ theory
        # The scatter grows as signal plus an offset, which two spectra determine. No band has more than its modes.
        modes = np.diff(np.square(self.scales.edges))
        width = np.maximum((sigma - floor) / np.maximum(expected, _LEAST_ERROR * floor), np.sqrt(2 / modes))
        ratio = 1 + (self.bandpowers - expected) * width / sigma
        z = (_soft_cube_root(ratio) - 1 + width**2 / 9) * 3 / width
        return float(z @ np.linalg.solve(covariance / np.outer(sigma, sigma), z))
