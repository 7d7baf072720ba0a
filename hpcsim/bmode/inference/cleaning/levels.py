"""What is unknown of the spectrum of a cleaned map's error."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hpcsim.bmode.scales import Scales

Array = Any  # of numpy or torch
_BEND = 0.6  # in ln ell


def shape_correlation(scales: Scales, edges: Sequence[int]) -> np.ndarray:
    """Between bins with these edges, of what is unknown of a spectrum's shape: each band alone, and a slow bend."""
    bands, logs = (
        np.searchsorted(scales.edges, edges[:-1], side="right"),
        np.log(np.add(edges[:-1], edges[1:])),
    )
    return 0.3 * (bands == bands[:, None]) + 0.7 * np.exp(-(((logs - logs[:, None]) / _BEND) ** 2) / 2)


def level_covariance(parts: Array, spreads: Array, shape: Array) -> Array:
    """What is unknown of the error's spectrum, from its parts (..., noise and foreground, ell).

    The `spreads` (..., 3) are shares: of the noise, of the foreground, and of its `shape_correlation`.
    """
    noise, foreground = (parts[..., part, :, None] * parts[..., part, None, :] for part in (0, 1))
    first, second, third = (spreads[..., index, None, None] ** 2 for index in range(3))
    return first * noise + (second + third * shape) * foreground
