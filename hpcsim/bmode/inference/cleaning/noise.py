"""Each channel's noise spectrum, measured in the combinations of channels that hold neither CMB nor Galaxy.

N_ell = white N_ell x exp(level) x (1 + exp(knee) (PIVOT / ell)^slope), with three numbers for each channel.
A prior ties the channels together, which decides for those whose noise the Galaxy hides.
"""

from itertools import pairwise

import numpy as np

from hpcsim.bmode.harmonics import LMIN, multipoles
from hpcsim.bmode.ilc import bin_averages
from hpcsim.bmode.instrument import Instrument

PIVOT = 4.0
_COMMON, _OWN = np.array([0.6, 4.0, 0.7]), np.array([0.3, 1.5, 0.4])  # the prior's widths: level, knee, slope
_NO_KNEE, _SLOPE = -4.0, 2.0  # its centre where the table has no knee
# Of the foregrounds' rank, at each step. A rank that is high at first would take a noisy channel for a foreground.
_RANK_SHARES = (0.6, 0.6, 0.7, 0.8, 0.8, 0.9, 0.9, 0.9, 0.9)
_ROUGH_STEPS = 4


class NoiseFit:
    """Works on cross spectra (sky, bin, channel, channel), averaged over the bins of `edges`.

    A channel that typical `foregrounds` (channel, channel) hide is not trusted, or they would pass for its noise.
    """

    def __init__(self, instrument: Instrument, lmax: int, rank: int, foregrounds: np.ndarray) -> None:
        edges = np.geomspace(LMIN, lmax + 1, round(3.5 * np.log(lmax / LMIN)) + 1)
        self.edges, self._rank = np.unique(edges.round().astype(int)).tolist(), rank
        self._averages, self._log_ell = bin_averages(self.edges), np.log(multipoles(lmax) / PIVOT)
        self.modes = np.array([2 * (high**2 - low**2) for low, high in pairwise(self.edges)])  # of E and B
        self.white = instrument.noise_spectra(lmax) / instrument.redness(lmax)
        self._binned_white, self._binned_ell = self._averages @ self.white.T, self._averages @ self._log_ell
        whitened = foregrounds / np.sqrt(np.outer(self.white[:, 0], self.white[:, 0]))
        visible = np.linalg.inv(np.eye(len(instrument)) + whitened).diagonal()
        self._trust = np.minimum(visible / np.median(visible), 1) ** 2
        has_knee, channels = instrument.ell_knee > 0, len(instrument)
        slope = np.where(has_knee, instrument.alpha_knee, _SLOPE)
        knee = np.where(has_knee, slope * np.log(instrument.ell_knee.clip(0.1) / PIVOT), _NO_KNEE)
        self._centre = np.array([np.zeros(channels), knee, slope])
        prior = np.kron(np.diag(_COMMON**2), np.ones((channels, channels)))
        self._precision = np.linalg.inv(prior + np.kron(np.diag(_OWN**2), np.eye(channels)))

    def components(self, spectra: np.ndarray, noise: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Channel weights that are uncorrelated in the noise (sky, bin, channel), with red noise weighted down.

        Returns those (sky, channel) of least noise that keep the CMB; those (sky, component, channel) that
        remove it and have unit noise, brightest first; and the power (sky, component) of the latter.
        """
        share = self.modes / np.mean(noise / self._binned_white, axis=-1)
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
        level, knee, slope = parameters.swapaxes(0, 1)[:, :, None]
        red = np.exp(knee - slope * self._binned_ell[:, None])
        share = red / (1 + red)
        derivatives = np.stack([np.ones_like(share), share, -share * self._binned_ell[:, None]], axis=2)
        return self._binned_white * np.exp(level) * (1 + red), derivatives

    def __call__(self, spectra: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The noise by bin (sky, bin, channel) and by multipole (sky, channel, ell), from Fisher scoring."""
        parameters = np.tile(self._centre, (len(spectra), 1, 1))
        for step, rank in enumerate(round(share * self._rank) for share in _RANK_SHARES):
            noise, derivatives = self._binned(parameters)
            empty = self.components(spectra, noise)[1][:, None, rank:]
            whitened = empty * np.sqrt(noise)[:, :, None]
            solved = np.linalg.inv(whitened @ whitened.mT) @ whitened
            projector = whitened.mT @ solved
            seen = np.sum(solved * (empty @ spectra @ empty.mT @ solved), axis=2)
            expected = np.diagonal(projector, axis1=2, axis2=3) + 1e-12
            # Far from the answer, a step by the ratio itself would overshoot.
            excess = expected * np.log(seen / expected + 1e-3) if step < _ROUGH_STEPS else seen - expected
            derivatives *= self._trust
            weighted = derivatives * (self.modes[:, None, None] / 2)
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
        by_ell = self.white * np.exp(level) * (1 + np.exp(knee - slope * self._log_ell))
        return self._binned(parameters)[0], by_ell
