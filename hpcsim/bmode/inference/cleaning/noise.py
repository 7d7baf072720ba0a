"""Each channel's noise spectrum, from splits, or else from the combinations of channels with neither CMB nor Galaxy.

N_ell = white N_ell x exp(level) x (1 + exp(knee) (2 lmin / ell)^slope), with three numbers for each channel.
A prior ties the channels together, which decides for those whose noise the Galaxy hides.
"""

import numpy as np
from scipy.special import digamma

from hpcsim.bmode.harmonics import LMIN, multipoles
from hpcsim.bmode.ilc import bin_averages, ilc_weights
from hpcsim.bmode.inference import tuning
from hpcsim.bmode.instrument import Instrument
from hpcsim.bmode.sky.survey.coverage import WholeSky

_LEAST_BINS, _MOST_RANK = 7, 10
_ROUGH_STEPS = 4


class NoiseFit:
    """Works on cross spectra (sky, bin, channel, channel) of pure harmonics, averaged over the bins of `edges`.

    A channel that typical `foregrounds` (channel, channel) hide is not trusted, or they would pass for its noise.
    """

    def __init__(self, instrument: Instrument, coverage: WholeSky, foregrounds: np.ndarray) -> None:
        (lmin, lmax), channels = (coverage.scales.lmin, coverage.scales.lmax), len(instrument)
        edges = np.geomspace(lmin, lmax + 1, max(round(3.5 * np.log(lmax / lmin)), _LEAST_BINS) + 1)
        self.edges, self._rank = (
            np.unique(edges.round().astype(int)).tolist(),
            np.clip(channels - 3, 2, _MOST_RANK),
        )
        self.averages, self._log_ell = bin_averages(self.edges), np.log(multipoles(lmax) / (2 * lmin))
        self.modes = (
            2 * np.diff(np.square(self.edges)) * (self.averages @ coverage.edge_loss**2) * coverage.share
        )
        even = instrument.noise_spectra(lmax) / instrument.noise_shape(lmax)
        self.depth = np.sqrt(even[:, 0] * coverage.noise_factors[:, -1])
        self._mixing = (self.averages * (even * coverage.noise_factors)[:, None]) @ coverage.coupling
        # The low modes take the sky's own noise, and the high spectrum that of the pure harmonics.
        is_high = multipoles(lmax) > coverage.scales.last_low
        self.white = even * np.where(is_high, coverage.noise_factors, coverage.noise_factors[:, -1:])
        self._coupling = np.where(is_high, coverage.coupling.T, np.eye(lmax - 1))
        visible = np.linalg.inv(np.eye(channels) + foregrounds / np.outer(self.depth, self.depth)).diagonal()
        self._trust = np.minimum(visible / np.median(visible), 1) ** 2
        slope = np.where(has_knee := instrument.ell_knee > 0, instrument.alpha_knee, tuning.KNEE_SLOPE)
        knee = np.where(has_knee, slope * np.log(instrument.ell_knee.clip(0.1) / (2 * lmin)), tuning.NO_KNEE)
        self._centre = np.array([np.zeros(channels), knee, slope])
        prior = np.kron(np.diag(np.square(tuning.NOISE_PRIOR_COMMON)), np.ones((channels, channels)))
        self._precision = np.linalg.inv(
            prior + np.kron(np.diag(np.square(tuning.NOISE_PRIOR_OWN)), np.eye(channels))
        )

    def components(self, spectra: np.ndarray, noise: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Channel weights that are uncorrelated in the noise (sky, bin, channel), with noisy bins weighted down.

        Returns those (sky, channel) of least noise that keep the CMB; those (sky, component, channel) that
        remove it and have unit noise, brightest first; and the power (sky, component) of the latter.
        """
        share = self.modes / np.mean(noise / self.depth**2, axis=-1)
        scale = np.einsum("sb,sbc->sc", share, noise) ** -0.5
        total = np.einsum("sb,sbcd->scd", share, spectra) * scale[:, :, None] * scale[:, None]
        cmb = scale / np.linalg.norm(scale, axis=1, keepdims=True)
        mirror = cmb + np.eye(1, cmb.shape[1])  # a Householder reflection takes the CMB to the first axis
        across = (np.eye(cmb.shape[1]) - mirror[:, :, None] * mirror[:, None] / mirror[:, :1, None])[:, 1:]
        power, vectors = np.linalg.eigh(across @ total @ across.mT)
        weights = vectors.mT[:, ::-1] @ across * (scale * share.sum(axis=1, keepdims=True) ** 0.5)[:, None]
        return cmb**2, weights, power[:, ::-1]

    def _binned(self, parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The noise (sky, bin, channel), and its logarithm's derivatives (sky, bin, parameter, channel)."""
        level, knee, slope = parameters.transpose(1, 2, 0)[..., None]
        red = np.exp(knee - slope * self._log_ell)
        terms = (
            np.stack([1 + red, red, -red * self._log_ell]) @ self._mixing.mT
        )  # (parameter, channel, sky, bin)
        return (terms[0] * np.exp(level)).transpose(1, 2, 0), (terms / terms[0]).transpose(2, 3, 0, 1)

    def __call__(self, spectra: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The noise by bin (sky, bin, channel) and by multipole (sky, channel, ell)."""
        return self._fit(
            spectra, [max(round(share * self._rank), 2) for share in tuning.RANK_SHARES], self._trust, 1
        )

    def of_nulls(self, nulls: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The same from the mean cross spectra of `count` nulls, which hold nothing but noise."""
        return self._fit(nulls, [0] * len(tuning.RANK_SHARES), np.ones(1), count)

    def excess(self, spectra: np.ndarray, nulls: np.ndarray, count: int, noise: np.ndarray) -> np.ndarray:
        """(sky, ell): the noise that an ILC takes from the nulls, over the fitted, as far as that is significant.

        It shows noise that channels share, and spectra that no knee describes.
        """
        weights = ilc_weights(spectra + noise[..., None] * np.eye(noise.shape[2]))
        ratio = np.einsum("sbc,sbcd,sbd->sb", weights, nulls, weights) / np.sum(weights**2 * noise, axis=2)
        half = count * self.modes / 2
        logs = np.log(ratio) - digamma(half) + np.log(half)
        shapes = np.polynomial.legendre.legvander(
            np.interp(self._log_ell, self._log_ell[[self.edges[0] - LMIN, -1]], [-1, 1]), 2
        )
        design = np.sqrt(half)[:, None] * (self.averages @ shapes)
        fitted = np.sqrt(half) * logs @ np.linalg.pinv(design).T
        significance = np.sum((fitted @ design.T) ** 2, axis=1, keepdims=True)
        return np.exp((1 - 2 * shapes.shape[1] / significance).clip(0) * fitted @ shapes.T)

    def _fit(
        self, spectra: np.ndarray, ranks: list[int], trust: np.ndarray, count: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """By Fisher scoring, with the foregrounds' rank at each step. With a rank of 0 there is no CMB either."""
        parameters = np.tile(self._centre, (len(spectra), 1, 1))
        for step, rank in enumerate(ranks):
            noise, derivatives = self._binned(parameters)
            empty = self.components(spectra, noise)[1][:, None, rank:] if rank else np.diag(1 / self.depth)
            whitened = empty * np.sqrt(noise)[:, :, None]
            solved = np.linalg.inv(whitened @ whitened.mT) @ whitened
            projector = whitened.mT @ solved
            seen = np.sum(solved * (empty @ spectra @ empty.mT @ solved), axis=2)
            expected = np.diagonal(projector, axis1=2, axis2=3) + 1e-12
            # Far from the answer, a step by the ratio itself would overshoot.
            excess = expected * np.log(seen / expected + 1e-3) if step < _ROUGH_STEPS else seen - expected
            derivatives = derivatives * trust
            weighted = derivatives * (count * self.modes[:, None, None] / 2)
            score = np.sum(weighted * excess[:, :, None], axis=1).reshape(len(spectra), -1)
            rows = weighted[..., None] * projector[:, :, None] ** 2  # (sky, bin, parameter, channel, channel)
            rows = rows.reshape(*noise.shape[:2], -1, noise.shape[2]).transpose(0, 3, 2, 1)
            fisher = (rows @ derivatives.transpose(0, 3, 1, 2)).transpose(0, 2, 3, 1)
            score -= (parameters - self._centre).reshape(score.shape) @ self._precision
            curvature = fisher.reshape(len(spectra), *self._precision.shape) + self._precision
            change = np.linalg.solve(curvature, score[..., None]).reshape(parameters.shape)
            parameters += change / np.maximum(abs(change).max(axis=(1, 2), keepdims=True) / 4, 1)
            parameters[:, 2] = parameters[:, 2].clip(0.3, 5)
        level, knee, slope = parameters.swapaxes(0, 1)[..., None]
        by_ell = self.white * np.exp(level) * (1 + np.exp(knee - slope * self._log_ell) @ self._coupling)
        return self._binned(parameters)[0], by_ell
