"""The pure-B cross-spectra of all pairs of channels, with their windows and analytic covariance.

docs/cross-spectra.md has the method. A pseudo-spectrum is that of the windowed maps, with their beams.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from hpcsim.bmode.harmonics import LMIN, Modes, per_mode
from hpcsim.bmode.ilc import bin_averages
from hpcsim.bmode.inference.cleaning.angles import complex_spectra
from hpcsim.bmode.inference.cleaning.separation import noise_fit, stacked
from hpcsim.bmode.sky.cross import CrossSpectra, as_matrices, as_pairs, bands_of, pairs
from hpcsim.bmode.sky.effects import Calibration
from hpcsim.bmode.sky.observatory import Observatory


class Measured(NamedTuple):
    """Of one sky."""

    bandpowers: np.ndarray  # (band, pair): C_ell in µK², with no noise bias
    noise: np.ndarray  # (band, pair): the smooth pseudo-spectrum of the coadded maps' noise
    splits: int


def _between_bands(spectra: np.ndarray, unit: np.ndarray) -> np.ndarray:
    """(band, band, channel, channel): the products of the roots of each two bands' spectra (band, pair).

    Such a geometric mean keeps the covariance positive, however bright the Galaxy. `unit` scales the channels.
    """
    power, axes = np.linalg.eigh(as_matrices(spectra) / np.outer(unit, unit))
    roots = unit[:, None] * axes * np.sqrt(power.clip(0))[:, None] @ axes.mT
    return roots[:, None] @ roots.mT


class PairSpectra:
    """In the bands above the low multipoles. `calibration` is what is not known of the gains."""

    def __init__(self, observatory: Observatory, calibration: Calibration) -> None:
        self._observatory, self._calibration, scales = observatory, calibration, observatory.scales
        self.edges = scales.edges[scales.step_bands[scales.low_steps] :]
        self._averages, self._fit = bin_averages(self.edges), noise_fit(observatory)
        self._beams, (first, second) = observatory.beams, pairs(len(observatory.instrument))
        self._is_auto = first == second
        coupling = self._averages @ observatory.coverage.coupling_to(observatory.reach)
        coupled = coupling * (self._beams[first] * self._beams[second])[:, None]  # (pair, band, ell)
        # What lies below the first band or above the last counts as part of it.
        self._mixing = np.add.reduceat(coupled, [0, *np.subtract(self.edges[1:-1], LMIN)], axis=2)
        self._unmixing = np.linalg.inv(self._mixing)
        self.windows = (self._unmixing @ coupled).swapaxes(0, 1)

    @cached_property
    def _kernels(self) -> np.ndarray:
        return self._observatory.coverage.band_kernels(self._averages)

    @property
    def modes(self) -> np.ndarray:
        """That measure the signal in each band."""
        return 1 / self._kernels[0].diagonal()

    def _pseudo(self, b: np.ndarray) -> np.ndarray:
        """(band, pair) from harmonics (..., channel, mode), as the mean over any first axis."""
        beamed = b.reshape(-1, *b.shape[-2:]) * per_mode(self._beams[:, : self._observatory.lmax - 1])
        bands = np.split(beamed, np.square(self.edges) - LMIN**2, axis=2)[1:-1]
        return as_pairs(np.array([np.mean(band @ band.mT, axis=0) / band.shape[2] for band in bands]))

    def _decoupled(self, pseudo: np.ndarray) -> np.ndarray:
        return np.einsum("pab,bp->ap", self._unmixing, pseudo)

    def measure(self, sky: Modes, nulls: Modes | None) -> Measured:
        """From pure harmonics (channel, mode), and those of the differences of splits (null, channel, mode).

        The spectrum of the splits' mean, less that of their differences, is the mean spectrum across splits.
        """
        count, edges = 0 if nulls is None else len(nulls.b), self._fit.edges
        if nulls is None:
            fitted = self._fit(complex_spectra(stacked(sky)[None], edges).real)[1]
        else:
            fitted = self._fit.of_nulls(
                complex_spectra(stacked(nulls), edges).real.mean(axis=0)[None], count
            )[1]
        noise = np.zeros((len(self._averages), len(self._is_auto)))
        noise[:, self._is_auto] = self._averages @ (fitted[0] * self._beams[:, : fitted.shape[2]] ** 2).T
        bias = noise if nulls is None else self._pseudo(nulls.b)
        return Measured(self._decoupled(self._pseudo(sky.b) - bias), noise, count + 1)

    def brightness(self, measured: Measured) -> float:
        """The sky's power over the noise's, summed over the channels, in the band where that is highest."""
        ratios = measured.bandpowers[:, self._is_auto] / self._decoupled(measured.noise)[:, self._is_auto]
        return float(ratios.sum(axis=1).max())

    def scatter(self, signal: np.ndarray, noise: np.ndarray, splits: int) -> np.ndarray:
        """(band, pair, band, pair): the covariance for a Gaussian sky with these band powers."""
        (i, j), unit = pairs(len(self._beams)), self._observatory.instrument.depth_uk_arcmin
        sky, own = (
            _between_bands(one, unit) for one in (np.einsum("pab,bp->ap", self._mixing, signal), noise)
        )
        both, mixed, other, alone = self._kernels[..., None, None]
        mixed, alone = (mixed + other) / 2, alone * (splits / (splits - 1) if splits > 1 else 1)
        total = sum(
            one[..., *left] * weighted[..., *right]
            for one, weighted in ((sky, both * sky + mixed * own), (own, mixed * sky + alone * own))
            for left, right in ((np.ix_(i, i), np.ix_(j, j)), (np.ix_(i, j), np.ix_(j, i)))
        )
        right = np.einsum("abpq,qdb->padq", total, self._unmixing)
        return (self._unmixing @ right.reshape(*right.shape[:2], -1)).swapaxes(0, 1).reshape(signal.shape * 2)

    def sigma_under_one_galaxy(self, measured: Measured, signal: np.ndarray, cmb: np.ndarray) -> np.ndarray:
        """(band, pair): the scatter between simulations that share their foreground, and have the CMB's BB (ell)."""
        galaxy, splits = signal - self.windows @ cmb, measured.splits
        variance = self.scatter(signal, measured.noise, splits) - self.scatter(galaxy, 0 * galaxy, splits)
        return np.sqrt(np.einsum("apap->ap", variance).clip(0))

    def covariance(self, measured: Measured, signal: np.ndarray) -> np.ndarray:
        """(band x pair, band x pair), with the errors of the gains.

        Without splits, the noise that was taken out of a channel's own spectrum may be off by all of itself.
        """
        total = self.scatter(signal, measured.noise, measured.splits).reshape(signal.size, -1)
        channels, errors = np.eye(len(self._beams)), self._calibration
        uses = as_pairs(channels[:, :, None] + channels[:, None])  # (channel, pair)
        gains = np.vstack([errors.gain_rms * uses, errors.common_gain_rms * uses.sum(axis=0)])
        moves = (gains[:, None] * signal).reshape(len(gains), -1)
        unknown = self._decoupled(measured.noise).ravel() * (measured.splits == 1)
        return total + moves.T @ moves + np.diag(unknown**2)

    def cross_spectra(self, measured: Measured) -> CrossSpectra:
        """With the covariance of a signal like the measured one."""
        return CrossSpectra(
            labels=self._observatory.instrument.labels,
            bands=bands_of(self._observatory.instrument),
            bandpowers=measured.bandpowers,
            windows=self.windows,
            covariance=self.covariance(measured, measured.bandpowers),
        )
