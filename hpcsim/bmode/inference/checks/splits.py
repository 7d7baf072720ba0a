"""Whether splits share data, by the three-cornered hat.

If a, b and c measure one sky with independent noise, then (a - b)(a - c) has the mean variance of a's own noise.
Data that splits share cancel in it: a full map beside one of its halves seems to have no noise at all.
"""

from itertools import permutations

import numpy as np

from hpcsim.bmode.harmonics import per_mode
from hpcsim.bmode.sky.observatory import Observatory

LEAST_SHARE = 0.1  # of the variance of a difference. So one split may have nine times another's
_SIGMAS = 3


def shared_splits(splits: np.ndarray, observatory: Observatory) -> tuple[int, int] | None:
    """A channel and its split that has no noise of its own, from harmonics (split, channel, E and B, mode).

    The third corner is the sky as the other channels predict it, or another split.
    """
    is_high, (count, channels) = observatory.ell > observatory.scales.last_low, splits.shape[:2]
    scale = per_mode(is_high / np.sqrt(observatory.noise))
    modes = 2 * per_mode(is_high).sum() * observatory.coverage.share
    corners = [(a, b, c) for a, b, c in permutations(range(count + 1), 3) if max(a, b) < count]
    first, second, third = np.transpose(corners)
    shares, variances = np.empty((2, channels, len(corners)))
    for channel in range(channels):
        own = (splits[:, channel] * scale[channel]).reshape(count, -1)
        means = (splits.mean(axis=0) * scale[channel]).reshape(channels, -1)
        others = np.delete(means, channel, axis=0).T
        rest = own - others @ np.linalg.lstsq(others, means[channel])[0]
        gram = np.pad(rest @ rest.T, (0, 1))
        apart = gram.diagonal() + gram.diagonal()[:, None] - 2 * gram
        near, far = apart[first, second], apart[first, third]
        # Over the nearer of the two, so that a systematic in one split does not count against the others.
        shares[channel] = (
            (near + far - apart[second, third]) / 2 / np.where(third < count, np.minimum(near, far), near)
        )
        variances[channel] = np.where(third < count, np.maximum(near / far, far / near), far / near) / modes
    pooled = np.average(shares, axis=0, weights=1 / variances) + _SIGMAS / np.sqrt(
        np.sum(1 / variances, axis=0)
    )
    highest = np.minimum(shares + _SIGMAS * np.sqrt(variances), pooled)
    channel, corner = map(int, np.unravel_index(highest.argmin(), highest.shape))
    return (channel, int(first[corner])) if highest.min() < LEAST_SHARE else None
