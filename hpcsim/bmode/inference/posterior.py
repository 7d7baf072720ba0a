"""The posterior of r under a flat prior, on cells that narrow towards zero."""

from dataclasses import dataclass

import numpy as np

from hpcsim.bmode.theory import R_MAX
from hpcsim.engine.report import intervals

R_SCALE = 3e-4  # cells are even in log(r + R_SCALE)
CELLS = 1000
DETECTION = np.exp(-4.5)  # the density at r = 0 over that at the peak: 3 sigma
QUANTILES = intervals.QUANTILES | {"upper95": 0.95}


def cell_edges(cells: int = CELLS) -> np.ndarray:
    edges = np.geomspace(R_SCALE, R_MAX + R_SCALE, cells + 1) - R_SCALE
    edges[[0, -1]] = 0, R_MAX
    return edges


def cell_centres(edges: np.ndarray) -> np.ndarray:
    return (edges[1:] + edges[:-1]) / 2


@dataclass(frozen=True)
class Posterior:
    density: np.ndarray  # (sky, cell), constant within each cell of `cell_edges()`

    @classmethod
    def from_log_likelihood(cls, values: np.ndarray) -> "Posterior":
        density = np.exp(values - values.max(axis=1, keepdims=True))
        return cls(density / (density @ np.diff(cell_edges()))[:, None])

    def _cumulative(self) -> np.ndarray:
        return np.pad(np.cumsum(self.density * np.diff(cell_edges()), axis=1), ((0, 0), (1, 0)))

    def summary(self) -> dict[str, np.ndarray]:
        """Each of QUANTILES for each sky, and whether r > 0 is `detected`."""
        edges, levels = cell_edges(), list(QUANTILES.values())
        values = np.array([np.interp(levels, row, edges) for row in self._cumulative()])
        detected = self.density[:, 0] < DETECTION * self.density.max(axis=1)
        return dict(zip(QUANTILES, values.T, strict=True)) | {"detected": detected}

    def rank(self, r: np.ndarray, *, limit: float = R_MAX) -> np.ndarray:
        """The probability below each sky's own r, with the posterior cut at `limit`."""
        edges = cell_edges()
        pairs = np.array(
            [np.interp([x, limit], edges, row) for x, row in zip(r, self._cumulative(), strict=True)]
        )
        return pairs[:, 0] / np.maximum(pairs[:, 1], np.finfo(float).tiny)
