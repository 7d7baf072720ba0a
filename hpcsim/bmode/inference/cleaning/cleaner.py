"""What any cleaning gives: maps with a model of their error, from which the spectrum and r follow."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

from hpcsim.bmode.inference.cleaning.grid import NODES
from hpcsim.bmode.sky.survey.coverage import ObservedAlm, WholeSky


class LowErrors(NamedTuple):
    """Covariances of the low modes, in numpy or torch, which add up."""

    noise: Any
    steep: Any  # the diffuse residual in the first needlet band, with a red term
    white: Any  # that in the second
    templates: Any  # what is left of each difference
    fitted: Any  # from the error of the ILC's weights


class CleanedMaps(NamedTuple):
    """In µK_CMB. The first axis of each array is the sky."""

    b: np.ndarray  # (mode): pure harmonics
    low: np.ndarray  # (low mode)
    low_errors: np.ndarray  # (part, low mode, low mode): the five covariances of `LowErrors`
    high: np.ndarray  # (noise and residual, high ell): the error's pure spectrum, under `weights`
    weights: np.ndarray  # (node): for the spectrum at the high multipoles
    variance: np.ndarray  # (node): the pattern of the error's power there, apart from the window and the hits
    noise_shape: (
        np.ndarray
    )  # (ell): the noise's spectrum, roughly. Its root is divided out before the weights act
    noise_spread: np.ndarray  # of the noise's level at the high multipoles, as a share
    response: np.ndarray  # the share of the CMB's power there that the ILC keeps
    gain_rms: np.ndarray
    details: Mapping[str, np.ndarray] = {}  # what else the cleaning found


class Cleaner(Protocol):
    def __call__(self, skies: ObservedAlm, /) -> Iterator[CleanedMaps]:
        """A few skies at a time."""


def with_known_noise(coverage: WholeSky, b: np.ndarray, noise: np.ndarray, spread: float) -> CleanedMaps:
    """Pure harmonics (sky, mode) with no foreground, and even noise (sky, ell) whose level is known to `spread`."""
    low, ones = coverage.low, np.ones(len(b))
    white, high = low.response * (noise @ low.spread.T)[:, None] @ low.response.T, noise @ coverage.coupling.T
    return CleanedMaps(
        b=b,
        low=b[:, : low.weights.shape[1]] @ low.weights.T,
        low_errors=np.stack([white, *[0 * white] * 4], axis=1),
        high=np.stack([high, 0 * high], axis=1)[..., coverage.scales.high],
        weights=np.ones((len(b), NODES)),
        variance=np.ones((len(b), NODES)),
        noise_shape=np.ones_like(noise) * b.var(axis=1, keepdims=True),
        noise_spread=spread * ones,
        response=ones,
        gain_rms=0 * ones,
    )
