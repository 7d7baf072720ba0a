"""Unobserved sky, however it is stored. Observed sky has noise, so it is nowhere flat."""

import healpy as hp
import numpy as np

from hpcsim.engine.errors import UserError

_RUN = 4  # equal neighbours along a ring; rounding makes two or three
_QUIET = 3e-3  # of the median roughness
_CELL_NSIDE, _SAMPLES = 8, 64


def _constant(stokes: np.ndarray) -> np.ndarray:
    """Runs of one value in Q or in U, and single pixels that hold a filler in both."""
    found = np.zeros(stokes.shape[1], bool)
    for values in stokes:
        same = np.flatnonzero(values[1:] == values[:-1])
        starts = same[: -(_RUN - 2)][same[_RUN - 2 :] - same[: -(_RUN - 2)] == _RUN - 2]
        found[starts[:, None] + np.arange(_RUN)] = True
    alike = np.flatnonzero(stokes[0] == stokes[1])
    values, which, counts = np.unique(stokes[0, alike], return_inverse=True, return_counts=True)
    found[alike[((values == 0) | (counts >= _RUN))[which]]] = True
    return found


def _quiet_share(stokes: np.ndarray) -> float:
    """Of cells far smoother than the rest, as where a filled gap was then smoothed or rotated."""
    pixels, cells = stokes.shape[1], 12 * _CELL_NSIDE**2
    if pixels < 4 * cells:
        return 0.0
    sample = hp.nest2ring(hp.npix2nside(pixels), np.arange(0, pixels, max(pixels // (cells * _SAMPLES), 1)))
    steps = stokes[:, sample] - stokes[:, sample - 1]
    roughness = np.sqrt(np.mean(steps.reshape(2, cells, -1) ** 2, axis=(0, 2)))
    return float(np.mean(roughness < _QUIET * np.median(roughness)))


def refuse_gaps(source: object, stokes: np.ndarray, *, has_noise: bool = True) -> None:
    """Stop unless RING maps of Q and U (2, pixel) cover the whole sky. One with no noise may be flat."""
    if has_noise and not stokes.any(axis=1).all():
        raise UserError(f"{source} has a Q or U that is zero everywhere. Give a polarization map.")
    if bad := np.count_nonzero(~(abs(stokes) < -0.99 * hp.UNSEEN).all(axis=0)):
        cause = f"{bad} UNSEEN or NaN pixels, or ones that are BAD_DATA or left out"
    elif not has_noise:
        return
    elif (constant := _constant(stokes)).any():
        values = stokes[:, constant][:, 0]
        cause = f"{constant.sum()} pixels of a constant value (Q = {values[0]:.4g}, U = {values[1]:.4g})"
    elif share := _quiet_share(stokes):
        cause = f"no noise on {share:.1%} of the sky"
    else:
        return
    raise UserError(
        f"{source} has {cause}. That is unobserved sky, and a partial sky is not supported yet: its edge turns "
        "E into B, even under the job's mask. Give maps of the whole sky, and do not fill the gaps."
    )
