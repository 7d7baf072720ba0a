"""A measurement's likelihood for any signal, with its foreground, its flaws and its noise level integrated out.

On each node of the grid of `flaws`, the data are Gaussian. A *base* is a model of the foreground with a size of the
aperiodic part, and a *block* is a base with a feature, whose few columns enter by the Woodbury identity. Every prior
scales with the noise level, which is integrated out under a prior that is flat in its logarithm.
"""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
from scipy.linalg import solve_triangular
from scipy.special import gammaln

from hpcsim.global21.inference import flaws
from hpcsim.global21.inference.flaws import APERIODIC, DEFAULT, PRIORS, RANK, SIZES
from hpcsim.global21.inference.measurement import Measurement

_CACHED_VALUES = 4096  # blocks times signals
_SINGLE = 2e-7  # the rounding of `shrink`, which must not make a chi² negative
_KEPT_BYTES = 400e6  # of covariances, which spectra with the same channels and noise share
_KEPT: dict[bytes, Covariances] = {}


class Covariances:
    """All that does not depend on the data. Vectors are whitened, and run over bins and channels."""

    def __init__(self, measurement: Measurement, shapes_k: np.ndarray) -> None:
        self.noise = noise = measurement.noise
        self.process = process = flaws.process(measurement.frequency_mhz)
        unit, sky = noise.of_mean_k, measurement.sky
        ones = np.ones_like(sky)
        self.parts = np.array([one / np.sqrt(np.mean(noise.whiten(one) ** 2)) for one in (ones, sky)])
        self.parts /= self.parts[0, 0, 0]
        self.sizes_k = np.geomspace(unit, max(flaws.LOUDEST_K, 10 * unit), SIZES)
        self.terms = noise.whiten(np.concatenate([measurement.terms, self.in_bins(process.aperiodic)]))
        self.features = noise.whiten(self.in_bins(process.features))
        self.signals = noise.whiten((shapes_k * measurement.gain)[:, None])
        pairs = product(measurement.widths_k, APERIODIC)
        self.widths = np.array([[*own, *[size * unit] * len(process.aperiodic)] for own, size in pairs])
        self.gram = self.terms @ self.terms.T
        flat = self.features.reshape(-1, self.terms.shape[1])
        on_terms = flat @ self.terms.T
        own = self.features @ self.features.mT
        on_signals = flat @ self.signals.T
        signals_on_terms, rows = self.terms @ self.signals.T, []
        for widths in self.widths:
            factor = np.linalg.cholesky(np.outer(widths, widths) * self.gram + np.eye(len(widths)))
            half = solve_triangular(factor, np.diag(widths), lower=True, check_finite=False)
            taken = (on_terms @ half.T).reshape(len(own), RANK, -1)
            power, axes = np.linalg.eigh(own - taken @ taken.mT)
            fitted = half.T @ (half @ signals_on_terms)
            # As residuals and amplitudes, since a difference of Gram matrices would lose the quiet directions.
            left = np.vstack(
                [self.signals.T - self.terms.T @ fitted, fitted[widths > 0] / widths[widths > 0, None]]
            )
            cross = axes.mT @ (on_signals - on_terms @ fitted).reshape(len(own), RANK, -1)
            rows.append((half, np.log(factor.diagonal()).sum(), power.clip(0), axes, cross, left.T @ left))
        by_base = map(np.array, zip(*rows, strict=True))
        self.halves, ln_bases, power, self.axes, cross, self.signal_gram = by_base
        self.cross = cross.reshape(-1, RANK, len(shapes_k))
        variance = self.sizes_k[:, None] ** 2
        spread = 1 + variance * power.reshape(-1, 1, RANK)
        self.shrink, count = (variance / spread).astype(np.float32), noise.count
        self.ln_heights = noise.log_scale + gammaln(count / 2) - count / 2 * np.log(np.pi)
        self.ln_heights -= ln_bases.repeat(len(own))[:, None] + np.log(spread).sum(axis=-1) / 2

    def in_bins(self, columns: np.ndarray) -> np.ndarray:
        """(..., bin, channel), from a flaw's columns (..., part, channel)."""
        return columns[..., :1, :] * self.parts[0] + columns[..., 1:, :] * self.parts[1]

    def ln_prior(self, name: str) -> np.ndarray:
        """(block, size)."""
        prior, process = PRIORS[name], self.process
        bases = np.resize(prior.aperiodic, len(self.widths))
        weights = np.outer(np.outer(bases, np.take(prior.kinds, process.kinds) * process.shares), prior.sizes)
        with np.errstate(divide="ignore"):
            return np.log(weights / weights.sum())


def _covariances(measurement: Measurement, shapes_k: np.ndarray) -> Covariances:
    """At the nearest half octave of the noise, which only sets the priors' scale."""
    noise, level = measurement.noise, measurement.noise.of_mean_k
    noise = replace(noise, sigma_k=noise.sigma_k / level * 2 ** (np.round(2 * np.log2(level)) / 2))
    own = measurement.frequency_mhz, measurement.gain, measurement.widths_k, measurement.sky, noise.sigma_k
    sketch = measurement.terms.sum(axis=0), shapes_k, noise.steps, np.array(noise.correlation)
    key = hashlib.sha256(b"".join(array.astype("f4").tobytes() for array in (*own, *sketch))).digest()
    found = _KEPT.pop(key) if key in _KEPT else Covariances(replace(measurement, noise=noise), shapes_k)
    _KEPT[key] = found
    while sum(one.cross.nbytes + one.features.nbytes for one in _KEPT.values()) > _KEPT_BYTES:
        del _KEPT[next(iter(_KEPT))]
    return found


@dataclass(frozen=True)
class Marginal:
    """Of one measurement, as a sum over blocks and sizes. Signals are given by amplitudes (signal, amplitude)."""

    measurement: Measurement
    covariances: Covariances
    gram: np.ndarray  # (base, amplitude + 1, the same): the data come last, with an amplitude of -1
    blocks: np.ndarray  # the indices of those in the sum
    cross: np.ndarray  # (block, column, amplitude)
    on_data: np.ndarray  # (block, column)
    shrink: np.ndarray  # (block, size, column)
    ln_weights: np.ndarray  # (block, size)

    @classmethod
    def of(cls, measurement: Measurement, shapes_k: np.ndarray, prior: str = DEFAULT) -> Marginal:
        """A signal is its amplitudes times `shapes_k` (amplitude, channel)."""
        own = _covariances(measurement, shapes_k)
        data = own.noise.whiten(measurement.spectra_k - measurement.mean_k)
        fitted = np.vecmat(own.halves @ (own.terms @ data), own.halves)
        left = data - fitted @ own.terms
        gram = np.pad(own.signal_gram, [(0, 0), (0, 1), (0, 1)])
        gram[:, -1, :-1] = gram[:, :-1, -1] = left @ own.signals.T
        gram[:, -1, -1] = np.sum(left**2, axis=1) + np.sum((fitted / own.widths.clip(1e-30)) ** 2, axis=1)
        on_features = left @ own.features.reshape(-1, len(data)).T
        on_data = np.vecmat(on_features.reshape(own.axes.shape[:3]), own.axes)
        weights = own.ln_heights + own.ln_prior(prior)
        arrays = np.arange(len(weights)), own.cross, on_data.reshape(-1, RANK), own.shrink, weights
        whole, possible = cls(measurement, own, gram, *arrays), np.isfinite(weights).any(axis=1)
        return whole if possible.all() else whole._only(possible, 0)

    def _only(self, chosen: np.ndarray, ln_gain: np.ndarray | float) -> Marginal:
        kept = {name: getattr(self, name)[chosen] for name in ("blocks", "cross", "on_data", "shrink")}
        return replace(self, ln_weights=self.ln_weights[chosen] + ln_gain, **kept)

    @property
    def bases(self) -> np.ndarray:
        return self.blocks // len(self.covariances.features)

    @property
    def kinds(self) -> np.ndarray:
        return self.covariances.process.kinds[self.blocks % len(self.covariances.features)]

    def _ln_terms(self, amplitudes: np.ndarray) -> Iterator[np.ndarray]:
        """(block x size, signal), up to a constant, for a few blocks at a time so that they stay in the cache."""
        whole, count = np.vstack([amplitudes.T, np.full(len(amplitudes), -1)]), self.covariances.noise.count
        squares, bases = np.zeros((len(self.gram), 1, len(amplitudes)), np.float32), self.bases
        used = np.unique(bases)
        squares[used, 0] = np.sum(self.gram[used] @ whole * whole, axis=1)
        weights = (self.ln_weights - self.ln_weights.max()).astype(np.float32)[..., None]
        step = _CACHED_VALUES // len(amplitudes) + 1
        for rows in (slice(start, start + step) for start in range(0, len(bases), step)):
            along = self.cross[rows].reshape(-1, len(whole) - 1) @ whole[:-1]
            along = along.reshape(-1, RANK, len(amplitudes))
            along -= self.on_data[rows, :, None]
            logs = squares[bases[rows]] - self.shrink[rows] @ np.square(along, dtype=np.float32)
            logs /= count
            np.log(np.maximum(logs, 1e-9, out=logs), out=logs)
            logs *= -count / 2
            logs += weights[rows]
            yield logs.reshape(-1, len(amplitudes))

    def log_likelihood(self, amplitudes: np.ndarray) -> np.ndarray:
        total, count = np.full(len(amplitudes), -np.inf), self.covariances.noise.count
        for logs in self._ln_terms(amplitudes):
            logs -= (top := logs.max(axis=0))
            terms = np.exp(np.maximum(logs, -60, out=logs), out=logs)
            total = np.logaddexp(total, top + np.log(terms.sum(axis=0)))
        return total + self.ln_weights.max() - count / 2 * np.log(count)

    def shares(self, amplitudes: np.ndarray) -> np.ndarray:
        """The posterior (signal, block, size) of the flaws."""
        logs = np.vstack(list(self._ln_terms(amplitudes)))
        terms = np.exp(np.maximum(logs - logs.max(axis=0), -60))
        return (terms / terms.sum(axis=0)).T.reshape(-1, *self.ln_weights.shape)

    def thinned(self, amplitudes: np.ndarray, count: int, rng: np.random.Generator) -> Marginal:
        """An unbiased estimate from at most `count` blocks, which is close for signals like these."""
        chance = np.minimum(count * self.shares(amplitudes).sum(axis=2).mean(axis=0, dtype=float), 1)
        chosen = np.diff(np.floor(np.cumsum(chance) + (start := rng.random())), prepend=np.floor(start)) > 0
        return self._only(chosen, -np.log(chance[chosen, None]))

    def draw_states(self, amplitudes: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """For each signal, a block and a size from their posterior."""
        sums = np.cumsum(self.shares(amplitudes).reshape(len(amplitudes), -1), axis=1)
        return np.divmod(np.sum(sums < rng.random((len(sums), 1)) * sums[:, -1:], axis=1), SIZES)

    def forms(self, blocks: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """Like `gram`, with each of these features too."""
        along = np.concatenate([self.cross[blocks], self.on_data[blocks, :, None]], axis=-1)
        taken = along.mT * self.shrink[blocks, sizes, None] @ along
        return self.gram[self.bases[blocks]] - taken * (1 - _SINGLE)

    def explain(self, amplitudes: np.ndarray, block: int, size: int) -> tuple[np.ndarray, np.ndarray]:
        """For one signal and state: the likeliest foreground and flaw (bin, channel), in K."""
        own, measurement, count = self.covariances, self.measurement, len(self.measurement.terms)
        base, feature = divmod(self.blocks[block], len(own.features))
        widths = np.concatenate([own.widths[base], np.full(RANK, own.sizes_k[size])])
        design = np.vstack([own.terms, own.features[feature]]) * widths[:, None]
        left = own.noise.whiten(measurement.spectra_k - measurement.mean_k) - amplitudes @ own.signals
        fitted = np.linalg.solve(design @ design.T + np.eye(len(design)), design @ left)
        columns = np.concatenate([own.process.aperiodic, own.process.features[feature]])
        foreground, flaw = np.split(fitted * widths, [count])
        foreground_k = measurement.mean_k + np.tensordot(foreground, measurement.terms, 1)
        return foreground_k, own.in_bins(np.tensordot(flaw, columns, 1))


@dataclass(frozen=True)
class Joint:
    """Measurements that share the signal, and nothing else."""

    marginals: Sequence[Marginal]

    def log_likelihood(self, amplitudes: np.ndarray) -> np.ndarray:
        return np.sum([one.log_likelihood(amplitudes) for one in self.marginals], axis=0)
