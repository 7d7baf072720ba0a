"""The prior on an instrument's flaws: a Gaussian process, whose own parameters lie on a grid.

It is the sum of an aperiodic part and one feature. A feature is a ripple, two ripples, or a break. Each has an
additive and a multiplicative version, and is a sum of a few columns with unit Gaussian amplitudes.
Columns are (..., part, channel): the first part is added to every bin, and the second multiplies the sky.
"""

from functools import lru_cache
from itertools import combinations
from typing import NamedTuple

import numpy as np

RANK = 8  # columns of a feature
KINDS = ("none", "ripple", "two ripples", "break")
SIZES = 5  # of a feature, in even ratios from the noise to LOUDEST_K
LOUDEST_K = 0.3
APERIODIC = (0.0, 1.0, 5.0, 25.0)  # its rms, over the noise

_SHORTEST_PERIOD_MHZ = 5.0  # the longest is the band
# A ripple's coherence length, as a share of the band; the share by which its rate changes from mid-band to an end;
# and the step that resolves its rate, in cycles over the band.
_RIPPLES = ((2.0, 0.0, 0.3), (0.6, 0.0, 0.5), (0.6, 0.33, 0.6), (0.6, -0.33, 0.6), (0.25, 0.0, 1.0))
_PAIR_COHERENCE, _PAIR_STEP, _PAIR_PERIODS = 0.7, 0.75, 12
_BREAKS = 32  # places, each of four neighbouring jumps
_APERIODIC_MHZ, _FINEST_MHZ = 6.0, 3.0  # the length of its Matern-3/2 kernel, and the shortest period kept


class Prior(NamedTuple):
    """Relative probabilities."""

    kinds: tuple[float, ...] = (0.5, 0.3, 0.1, 0.1)
    sizes: tuple[float, ...] = (1.0,) * SIZES
    aperiodic: tuple[float, ...] = (0.7, 0.1, 0.1, 0.1)


DEFAULT = "default"
PRIORS = {
    DEFAULT: Prior(),
    "no flaws": Prior(kinds=(1, 0, 0, 0), aperiodic=(1, 0, 0, 0)),
    "at most one ripple": Prior(kinds=(1, 1, 0, 0), aperiodic=(1, 0, 0, 0)),
    "aperiodic only": Prior(kinds=(1, 0, 0, 1)),
    "always flawed": Prior(kinds=(0, 0.3, 0.1, 0.1), sizes=(0, 1, 1, 1, 1), aperiodic=(0, 1, 1, 1)),
}


class Process(NamedTuple):
    aperiodic: np.ndarray  # (column, part, channel)
    features: np.ndarray  # (feature, column, part, channel), each with unit rms
    kinds: np.ndarray  # (feature): indices of KINDS
    shares: np.ndarray  # (feature): of its kind's probability


def _ripple(
    place: np.ndarray, cycles: float, coherence: float, envelopes: int, drift: float = 0.0
) -> np.ndarray:
    """The first terms of the kernel cos(2 pi cycles d) exp(-d² / 2 coherence²), for places from -1/2 to 1/2."""
    orders, reach = np.arange(envelopes)[:, None], place / coherence
    slow = reach**orders * np.exp(-(reach**2) / 2) / np.sqrt(np.cumprod(orders.clip(1), axis=0))
    return np.vstack(
        [slow * wave(2 * np.pi * cycles * place * (1 + drift * place)) for wave in (np.cos, np.sin)]
    )


def _in_each_part(columns: np.ndarray) -> list[np.ndarray]:
    return [np.stack(parts, axis=1) for parts in ((columns, 0 * columns), (0 * columns, columns))]


def process(frequency_mhz: np.ndarray) -> Process:
    return _process(frequency_mhz.tobytes())


@lru_cache(maxsize=4)
def _process(frequency_bytes: bytes) -> Process:
    frequency = np.frombuffer(frequency_bytes)
    band = np.ptp(frequency)
    place, most = (frequency - frequency[0]) / band - 0.5, max(band / _SHORTEST_PERIOD_MHZ, 3)
    found = [(0, 1.0, np.zeros((RANK, 2, len(place))))]
    for coherence, drift, step in _RIPPLES:
        for cycles in np.arange(1, most, step):  # the prior is flat in the logarithm of the period
            columns = _ripple(place, cycles, coherence, RANK // 2, drift)
            found += [(1, step / cycles, own) for own in _in_each_part(columns)]
    for pair in combinations(np.arange(1.25, most, _PAIR_STEP)[:_PAIR_PERIODS], 2):
        columns = np.vstack([_ripple(place, cycles, _PAIR_COHERENCE, RANK // 4) for cycles in pair]) / 2**0.5
        found += [(2, 1 / np.prod(pair), own) for own in _in_each_part(columns)]
    jumps = np.linspace(0, len(place) - 2, _BREAKS * RANK // 2).round().astype(int)
    for places in np.split(place[jumps], _BREAKS):
        found.append((3, 1.0, np.concatenate(_in_each_part((place > places[:, None]) / 2))))
    kinds, weights, features = map(np.array, zip(*found, strict=True))
    # Sines on twice the band, each with the kernel's power at its frequency (Solin & Sarkka 2020).
    waves = np.pi * np.arange(1, 4 * band / _FINEST_MHZ)[:, None] / 2
    power = (1 + (waves * _APERIODIC_MHZ / band) ** 2 / 3) ** -2
    _, spread, modes = np.linalg.svd(np.sqrt(2 * power / power.sum()) * np.sin(waves * (place + 1)), False)
    aperiodic = (spread[:, None] * modes)[: int(2 * band / _FINEST_MHZ) + 1]
    shares = weights / np.bincount(kinds, weights)[kinds]
    return Process(np.concatenate(_in_each_part(aperiodic)) / 2**0.5, features, kinds, shares)
