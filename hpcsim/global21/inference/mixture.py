"""Gaussian mixtures over the logits of the parameters' places in their ranges."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special

PRIOR_WIDTH = 1.7  # of the Gaussian nearest to the logit of a uniform variable
_EDGE = 1e-6


def logit(unit: np.ndarray) -> np.ndarray:
    return special.logit(unit.clip(_EDGE, 1 - _EDGE))


def logistic(logits: np.ndarray) -> np.ndarray:
    return special.expit(logits.clip(-13, 13))


@dataclass(frozen=True)
class Mixture:
    """One mixture for each spectrum of a batch. Points are (spectrum, sample, parameter), from 0 to 1."""

    log_weights: np.ndarray  # (spectrum, component)
    means: np.ndarray  # (spectrum, component, parameter)
    roots: np.ndarray  # (spectrum, component, parameter, parameter): triangular, and whitens x - mean

    @classmethod
    def around(cls, clouds: Sequence[np.ndarray]) -> Mixture:
        """For one spectrum: a Gaussian somewhat wider than each cloud of points (sample, parameter)."""
        logits = [logit(cloud.astype(float)) for cloud in clouds]
        spreads = [1.5 * np.cov(own.T) + 1e-8 * np.eye(own.shape[1]) for own in logits]
        roots = np.linalg.inv(np.linalg.cholesky(spreads))
        weights = np.full((1, len(clouds)), -math.log(len(clouds)))
        return cls(weights, np.array([[own.mean(axis=0) for own in logits]]), roots[None])

    def __getitem__(self, spectra: slice | np.ndarray) -> Mixture:
        return Mixture(self.log_weights[spectra], self.means[spectra], self.roots[spectra])

    def joined(self, other: Mixture, share: float) -> Mixture:
        """This mixture, with `share` of its weight given to the other."""
        return Mixture(
            np.hstack([self.log_weights + np.log1p(-share), other.log_weights + np.log(share)], dtype="f4"),
            np.hstack([self.means, other.means], dtype="f4"),
            np.hstack([self.roots, other.roots], dtype="f4"),
        )

    def with_prior(self, share: float) -> Mixture:
        """With one more component, about as wide as the ranges, in case the others miss the answer."""
        spectra, _, size = self.means.shape
        roots = np.broadcast_to(np.eye(size) / PRIOR_WIDTH, (spectra, 1, size, size))
        return self.joined(Mixture(np.zeros((spectra, 1)), np.zeros((spectra, 1, size)), roots), share)

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        spectra, _, size = self.means.shape
        edges = np.cumsum(np.exp(self.log_weights), axis=1)[:, None, :-1]
        chosen = np.arange(spectra)[:, None], np.sum(rng.random((spectra, count, 1)) > edges, axis=-1)
        normals = rng.standard_normal((spectra, count, size), np.float32)
        logits = self.means[chosen] + np.einsum("snij,snj->sni", np.linalg.inv(self.roots)[chosen], normals)
        return logistic(logits)

    def log_density(self, unit: np.ndarray) -> np.ndarray:
        """(spectrum, sample)."""
        spectra, components, size = self.means.shape
        unit = np.ascontiguousarray(unit.mT).clip(_EDGE, 1 - _EDGE)  # samples last, for long inner loops
        below, above = (
            np.log(unit),
            np.log(1 - unit),
        )  # the logit is their difference, and its Jacobian their sum
        white = (self.roots.reshape(spectra, -1, size) @ (below - above)).reshape(
            spectra, components, size, -1
        )
        white -= self.roots @ self.means[..., None]
        peaks = np.einsum("skii->ski", self.roots) / math.sqrt(2 * math.pi)
        heights = self.log_weights + np.log(peaks).sum(axis=-1)
        terms = heights[..., None] - np.einsum("skin,skin->skn", white, white) / 2
        top = terms.max(axis=1)  # the sampler's inner loop, where scipy's logsumexp takes five times as long
        total = np.exp(np.maximum(terms - top[:, None], -40)).sum(axis=1)
        return top + np.log(total) - (below + above).sum(axis=1)
