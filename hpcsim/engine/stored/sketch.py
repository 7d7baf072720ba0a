"""A few sums of an array, which tell whether another differs from it by more than rounding."""

import numpy as np

Sketch = list[list[float]]

# Of a stretch's size. Another CPU type moves stored arrays by less, and a release of CAMB its spectra by 1e-3.
ROUNDING = 1e-4
_STRETCHES = 8
_SAMPLES = 50_000  # which reach every row of a chunk, and cost nothing beside writing it


def sketch(values: np.ndarray) -> Sketch:
    """For each stretch of the array: its root sum of squares, a sum with weights, and how much is not finite."""
    flat, found = values.reshape(-1), []
    for stretch in np.array_split(flat[:: flat.size // _SAMPLES | 1].astype(float), _STRETCHES):
        finite = stretch[np.isfinite(stretch)]
        weights = np.cos(np.arange(len(finite), dtype=float) ** 2)  # like noise, so that order counts
        found.append([float(np.linalg.norm(finite)), float(finite @ weights), len(stretch) - len(finite)])
    return found


def difference(one: Sketch, other: Sketch) -> float:
    """The largest relative difference over a stretch, roughly. It is 0 for equal arrays."""
    a, b = np.array(one), np.array(other)
    if (a[:, 2] != b[:, 2]).any():
        return 1.0
    size = np.maximum(np.maximum(a[:, :1], b[:, :1]), np.finfo(float).tiny)
    return float(np.max(abs(a - b)[:, :2] / size))
