"""Scores of an estimator on test spectra whose truth is known."""

from dataclasses import dataclass

import numpy as np

from hpcsim.engine.report.intervals import coverage
from hpcsim.global21.inference.posterior import excludes_zero, point_estimate
from hpcsim.global21.sky.experiment import Experiment

ESTIMATORS = {"robust": "", "network-alone": "network_"}  # and the prefix of their arrays in scored.zarr
_CURVES = 48  # samples in a mean signal; they add 1% to its error


def nrmse(estimates: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Eq. 29, a relative error, over the first axis."""
    return np.sqrt(np.mean(((truth - estimates) / truth) ** 2, axis=0))


def error_scores(experiment: Experiment, estimates: np.ndarray, truth: np.ndarray) -> dict[str, float]:
    """`nrmse`, the mean over the signal's parameters, and each parameter's own."""
    kept = np.flatnonzero(excludes_zero(experiment)[: estimates.shape[1]])
    errors = nrmse(estimates[:, kept], truth[:, kept])
    of_signal = errors[kept < experiment.signal_count]
    scores = {
        f"nrmse_{experiment.names[index]}": float(error) for index, error in zip(kept, errors, strict=True)
    }
    return {"nrmse": float(of_signal.mean()) if len(of_signal) else np.nan} | scores


def rms_mk(difference_k: np.ndarray) -> np.ndarray:
    return 1000 * np.sqrt(np.mean(np.square(difference_k, dtype=float), axis=-1))


@dataclass(frozen=True)
class Summary:
    """What the scores need of each test spectrum's posterior."""

    estimates: np.ndarray  # (spectrum, parameter)
    means: np.ndarray  # (spectrum, parameter)
    ranks: np.ndarray  # (spectrum, parameter)
    signal_rms_mk: np.ndarray  # (spectrum,), of the posterior-mean curve

    @classmethod
    def of(cls, experiment: Experiment, samples: np.ndarray, truth: np.ndarray) -> Summary:
        curves = experiment.signal_k(samples[:, :: max(1, samples.shape[1] // _CURVES)]).mean(axis=1)
        ranks = (np.sum(samples < truth[:, None, : samples.shape[-1]], axis=1) + 0.5) / (samples.shape[1] + 1)
        error = rms_mk(curves - experiment.signal_k(truth))
        return cls(point_estimate(experiment, samples), samples.mean(axis=1), ranks, error)

    def scores(self, experiment: Experiment, truth: np.ndarray) -> dict[str, float]:
        signal, nuisances = self.ranks[:, : experiment.signal_count], self.ranks[:, experiment.target_count :]
        scores = error_scores(experiment, self.estimates, truth) | {
            "posterior_mean_nrmse": error_scores(experiment, self.means, truth)["nrmse"],
            "signal_rms_mK": float(np.median(self.signal_rms_mk)),
            "coverage68": coverage(signal, 0.68),
            "coverage95": coverage(signal, 0.95),
        }
        if nuisances.size:
            scores |= {f"nuisance_coverage{level}": coverage(nuisances, level / 100) for level in (68, 95)}
        return scores
