"""A model's distance from the band powers, as unit normal numbers: plainly, or after Hamimeche & Lewis (2008)."""

from collections.abc import Callable

import numpy as np
from scipy.linalg.lapack import dtrtri

from hpcsim.bmode.sky.cross import CrossSpectra, as_matrices, as_pairs

_STEP = 1e-5  # of a derivative, as a share of the largest error that it meets


def of_matrices(function: Callable[[np.ndarray], np.ndarray], matrices: np.ndarray) -> np.ndarray:
    """A function of symmetric matrices, from that of their eigenvalues."""
    values, vectors = np.linalg.eigh(matrices)
    return vectors * function(values)[..., None, :] @ vectors.mT


class Whitener:
    """Works on blocks that share no covariance: one for each bin, or one for all."""

    def __init__(self, covariance: np.ndarray) -> None:
        roots = np.linalg.cholesky(covariance.reshape(-1, *covariance.shape[-2:]))
        self._inverse = np.array([dtrtri(root.T)[0].T for root in roots])
        self.covariance, (self.blocks, self.rows) = covariance, roots.shape[:2]

    def __call__(self, columns: np.ndarray) -> np.ndarray:
        """(block, row, column) from (column, bin, pair)."""
        return self._inverse @ columns.reshape(len(columns), self.blocks, self.rows).transpose(1, 2, 0)

    def transposed(self, white: np.ndarray) -> np.ndarray:
        """Weights (column, bin x pair) on band powers, from weights on whitened ones."""
        return (self._inverse.mT @ white).reshape(-1, white.shape[-1]).T

    def each_bin(self, columns: np.ndarray) -> np.ndarray:
        """The same with a column for each bin of the block, in which the other bins are zero."""
        kinds, bins, pairs = columns.shape
        own = bins // self.blocks
        by_bin = self._inverse.reshape(self.blocks, self.rows, own, pairs).transpose(0, 2, 1, 3)
        white = by_bin @ columns.reshape(kinds, self.blocks, own, pairs).transpose(1, 2, 3, 0)
        return white.transpose(0, 2, 1, 3).reshape(self.blocks, self.rows, own * kinds)


class Gaussian:
    name = "Gaussian"

    def __init__(self, spectra: CrossSpectra) -> None:
        self._spectra = spectra

    def __call__(self, model: np.ndarray) -> np.ndarray:
        """(..., bin, pair), whose covariance is that of the spectra."""
        return self._spectra.bandpowers - model

    def decrease(self, model: np.ndarray, changes: np.ndarray) -> np.ndarray:
        """Minus the derivative along each of the `changes` (change, bin, pair) of the model."""
        return changes


def _signed_deviance(ratio: np.ndarray) -> np.ndarray:
    excess = ratio - 1
    return np.sign(excess) * np.sqrt(2 * np.maximum(excess - np.log(ratio), 0))


class HamimecheLewis(Gaussian):
    """Exact for a whole sky, however few the modes. A model that is not positive definite gives NaN."""

    name = "Hamimeche-Lewis"

    def __init__(self, spectra: CrossSpectra) -> None:
        assert spectra.noise is not None and spectra.fiducial is not None
        super().__init__(spectra)
        self._noise, self._measured = spectra.noise, as_matrices(spectra.bandpowers + spectra.noise)
        self._fiducial_root = of_matrices(np.sqrt, as_matrices(spectra.fiducial + spectra.noise))

    def __call__(self, model: np.ndarray) -> np.ndarray:
        values, vectors = np.linalg.eigh(as_matrices(np.nan_to_num(model) + self._noise))
        is_valid = (values[..., :1] > 0) & np.isfinite(model).all(axis=-1, keepdims=True)
        scaled = vectors / np.sqrt(np.where(is_valid, values, 1))[..., None, :]
        ratios, turn = np.linalg.eigh(scaled.mT @ self._measured @ scaled)
        outer = self._fiducial_root @ vectors @ turn
        with np.errstate(invalid="ignore", divide="ignore"):
            found = as_pairs(outer * _signed_deviance(ratios)[..., None, :] @ outer.mT)
        return np.where(is_valid, found, np.nan)

    def decrease(self, model: np.ndarray, changes: np.ndarray) -> np.ndarray:
        sizes = abs(changes / self._spectra.sigma).max(axis=-1, keepdims=True)
        steps = _STEP / np.where(sizes > 0, sizes, 1)
        return (self(model - steps * changes) - self(model + steps * changes)) / (2 * steps)


def residuals_of(spectra: CrossSpectra) -> Gaussian:
    return (Gaussian if spectra.noise is None or spectra.fiducial is None else HamimecheLewis)(spectra)
