"""Each channel's error of polarization angle, which is a phase on its E + iB."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from hpcsim.bmode.harmonics import LMIN
from hpcsim.bmode.inference import tuning


def complex_spectra(fields: np.ndarray, edges: Sequence[int]) -> np.ndarray:
    """The channels' mean products (sky, bin, channel, channel), from (sky, channel, E and B, mode)."""
    rows, ends = fields.reshape(len(fields), -1, fields.shape[-1]), np.square(edges) - LMIN**2
    both = np.stack([rows[..., a:b] @ rows[..., a:b].mT / (2 * (b - a)) for a, b in pairwise(ends)], axis=1)
    (ee, eb), (be, bb) = (
        (part[..., ::2], part[..., 1::2]) for part in (both[..., ::2, :], both[..., 1::2, :])
    )
    return ee + bb + 1j * (be - eb)


def fit_turns(covariance: np.ndarray, depth: np.ndarray, phase_rms: float) -> np.ndarray:
    """The factors (sky, channel) that undo the errors, by making the covariance (sky, channel, channel) real."""
    whitened, cmb = covariance / depth / depth[:, None], 1 / depth
    phases, prior = np.zeros(covariance.shape[:2]), 1 / (2 * tuning.ANGLE_MODES * phase_rms**2)
    for _ in range(3):
        turned = whitened * np.exp(1j * (phases[:, None] - phases[:, :, None]))
        inverse = np.linalg.inv(turned.real)
        along = inverse @ cmb
        inverse -= along[:, :, None] * along[:, None] / (along @ cmb)[:, None, None]  # now blind to the CMB
        descent = -np.sum(inverse * turned.imag, axis=2) - prior * phases
        curvature = inverse * turned.real + prior * np.eye(len(cmb))
        phases += np.linalg.solve(curvature, descent[..., None])[..., 0]
    return np.exp(-1j * phases)


def combine_turned(weights: np.ndarray, fields: np.ndarray) -> np.ndarray:
    """Complex weights (sky, combination, channel) on (sky, channel, E and B, mode), as one real product."""
    (skies, combinations, channels), (real, imaginary) = weights.shape, (weights.real, weights.imag)
    matrix = np.stack([np.stack([real, -imaginary], axis=-1), np.stack([imaginary, real], axis=-1)], axis=2)
    mixed = matrix.reshape(skies, -1, 2 * channels) @ fields.reshape(skies, 2 * channels, -1)
    return mixed.reshape(skies, combinations, 2, -1)
