"""The sum of a sky's parts in one compiled pass. numpy's three passes take twice as long."""

from collections.abc import Sequence

import numba
import numpy as np


@numba.njit(cache=True, nogil=True)
def _add(cmb: np.ndarray, foreground: np.ndarray, noise: np.ndarray | None, out: np.ndarray) -> None:
    for channel in range(len(out)):
        for i in range(len(cmb)):
            partial = cmb[i] if noise is None else cmb[i] + noise[channel, i]
            out[channel, i] = partial + foreground[channel, i]


def add_up(cmb: np.ndarray, foregrounds: Sequence[np.ndarray], noise: np.ndarray | None) -> np.ndarray:
    """(realization, channel, sample) in float64. The CMB has no channels."""
    total = np.empty((len(cmb), len(foregrounds[0]), cmb.shape[1]))
    # The compiled loop checks no bounds.
    assert all(one.shape == total.shape[1:] for one in foregrounds)
    assert noise is None or noise.shape == total.shape
    for index, (sky, own) in enumerate(zip(total, cmb.astype(np.float64), strict=True)):
        _add(own, foregrounds[index], None if noise is None else noise[index], sky)
    return total
