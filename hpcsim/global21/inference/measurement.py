"""One spectrum's posterior and best fit, with the reasons to doubt them."""

import numpy as np
import xarray as xr

from hpcsim.engine.errors import UserError
from hpcsim.engine.report.intervals import QUANTILES
from hpcsim.global21.inference.likelihood import compress
from hpcsim.global21.inference.modes import SignalModes
from hpcsim.global21.inference.networks import MixtureNetwork
from hpcsim.global21.inference.posterior import THOROUGH_STARTS, Effort, best_fit, infer_posterior
from hpcsim.global21.inference.refusal import misfits
from hpcsim.global21.sky.experiment import Experiment

# One spectrum can afford far more than a test set.
_EFFORT = Effort(starts=THOROUGH_STARTS, particles=4000, moves=12)


def summarised(values: np.ndarray, best: np.ndarray, axis: str) -> xr.DataArray:
    """Each of QUANTILES of samples (sample, axis), and the `best_fit`."""
    table = np.vstack([np.quantile(values, list(QUANTILES.values()), axis=0), best])
    return xr.DataArray(table.T, {"statistic": [*QUANTILES, "best_fit"]}, (axis, "statistic"))


def _cautions(
    experiment: Experiment, samples: np.ndarray, whitened: np.ndarray, correlation: float
) -> list[str]:
    cautions = []
    if correlation > 3 / np.sqrt(len(whitened)):
        cautions.append(
            f"Neighbouring residuals are correlated ({correlation:.2f}), but the model takes white noise, so "
            f"the intervals are too narrow: by about {((1 + correlation) / (1 - correlation)) ** 0.5:.1f} "
            "times if the correlation falls off geometrically."
        )
    if np.mean(whitened**2) < 0.5:
        cautions.append(
            "The residuals are well below the model's noise, so the intervals are wider than needed."
        )
    unit = experiment.to_unit(samples[:, : experiment.target_count])
    if pressed := [
        experiment.names[i] for i in np.flatnonzero(np.abs(unit.mean(0) - 0.5) > 0.5 - 1.4 * unit.std(0))
    ]:
        cautions.append(f"The trained range cuts off the posterior of {', '.join(pressed)}.")
    return cautions


def measure(
    spectrum_k: np.ndarray,
    experiment: Experiment,
    modes: SignalModes,
    network: MixtureNetwork,
    rng: np.random.Generator,
    *,
    source: str,
) -> xr.Dataset:
    likelihood = compress(experiment, modes, spectrum_k[None])
    posterior = infer_posterior(likelihood, network.predict(likelihood.features()), effort=_EFFORT, rng=rng)
    if reasons := misfits(likelihood, posterior.samples)[0]:
        raise UserError(
            f"{source} is refused, because the trained model cannot describe it: {'; '.join(reasons[:3])}. "
            "Check its column and units, or train a job whose foreground, signal and noise suit it."
            + " The sampler did not converge either, so the fault may be its own."
            * (not posterior.converged[0])
        )
    if not posterior.converged[0]:
        raise UserError(
            f"The sampler did not converge on {source}, so no parameters are given. The noise is so low that "
            "the posterior is too thin to find: narrow signal.ranges about the signal, and train again."
        )
    samples = rng.permutation(posterior.samples[0])  # resampling leaves relatives side by side
    best = best_fit(likelihood, samples)
    residual, noise = spectrum_k - experiment.spectrum_k(best), experiment.noise_k(best)
    whitened = residual / noise
    correlation = float(np.corrcoef(whitened[1:], whitened[:-1])[0, 1].clip(-0.999, 0.999))
    by_channel = {"spectrum": spectrum_k, "residual": residual, "noise": noise}
    variables = {
        "parameters": summarised(samples, best, "parameter"),
        "samples": (("sample", "parameter"), samples),
        "is_sampled": ("parameter", np.arange(len(best)) < experiment.target_count),
        "is_signal": ("parameter", np.arange(len(best)) < experiment.signal_count),
        "signal": summarised(
            experiment.signal_k(samples), experiment.signal_k(best), "frequency"
        ).assign_attrs(units="K"),
        **{name: ("frequency", values, {"units": "K"}) for name, values in by_channel.items()},
        "residual_rms_mK": 1000 * np.sqrt(np.mean(residual**2)),
        "residual_lag1_correlation": correlation,
    }
    axes = {
        "parameter": experiment.names,
        "frequency": ("frequency", experiment.frequency_mhz, {"units": "MHz"}),
    }
    return xr.Dataset(variables, axes, {"cautions": _cautions(experiment, samples, whitened, correlation)})
