"""A trained run, applied to a user's spectrum."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from hpcsim.engine.errors import UserError
from hpcsim.engine.page import Figure, Page, Section
from hpcsim.engine.streams import stream
from hpcsim.engine.study import Results
from hpcsim.global21 import figures
from hpcsim.global21.cases import Case
from hpcsim.global21.experiment import Experiment
from hpcsim.global21.lessons import robust_network
from hpcsim.global21.likelihood import compress
from hpcsim.global21.posterior import THOROUGH_STARTS, Effort, best_fit, infer_posterior
from hpcsim.global21.refusal import misfits
from hpcsim.global21.scores import rms_mk
from hpcsim.global21.settings import Columns
from hpcsim.global21.spectrum import OPTIONS, Spectrum, on_grid, read_spectrum

if TYPE_CHECKING:
    from hpcsim.global21.study import Global21Study

# One spectrum can afford far more than a test set.
_EFFORT = Effort(starts=THOROUGH_STARTS, particles=4000, moves=12)
_QUANTILES = {"median": 0.5, "lo68": 0.16, "hi68": 0.84, "lo95": 0.025, "hi95": 0.975}


def _case(study: Global21Study, instrument: str | None) -> Case:
    if study.job.recipe != "robust":
        raise UserError(
            "This run follows the paper's recipe, whose network gives no posterior, so any spectrum is "
            "refused. Apply a run of global21-robust, global21-quick or global21-edges."
        )
    cases = {case.instrument: case for case in study.cases["train"]}
    if instrument is None and len(cases) == 1:
        return study.cases["train"][0]
    if instrument not in cases:
        problem = "several instruments" if instrument is None else f"no instrument {instrument!r}"
        raise UserError(f"This run has {problem}. Give --instrument as one of: {', '.join(cases)}.")
    return cases[instrument]


def _parameters(experiment: Experiment, samples: np.ndarray, best: np.ndarray) -> dict[str, dict[str, float]]:
    quantiles = np.quantile(samples, list(_QUANTILES.values()), axis=0)
    return {
        name: dict(zip(_QUANTILES, column.tolist(), strict=True)) | {"best_fit": float(value)}
        for name, column, value in zip(experiment.names, quantiles.T, best, strict=True)
    }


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


def _assumptions(experiment: Experiment, spectrum: Spectrum) -> list[str]:
    ranges = ", ".join(
        f"{name} {low:g} to {high:g}" for name, (low, high) in experiment.signal.ranges.items()
    )
    used, rows = len(experiment.frequency_mhz), len(spectrum.lines)
    return [
        f"There is a signal of the model's shape, with flat priors: {ranges}. A good fit shows that the model "
        "can describe the spectrum, not that the feature is cosmological.",
        "The noise is white, and the foreground and the antenna are as the job models them.",
        *[
            f"{rows - used} of the file's {rows} channels are left out: they are empty, have weight 0, or are "
            "unused in the model."
        ]
        * (used < rows),
        *[f"The file's columns {', '.join(map(repr, spectrum.unused))} are not used."]
        * bool(spectrum.unused),
    ]


def _page(
    spectrum: Spectrum,
    experiment: Experiment,
    spectrum_k: np.ndarray,
    samples: np.ndarray,
    best: np.ndarray,
) -> Page:
    frequency, noise = experiment.frequency_mhz, experiment.noise_k(best)
    residual = spectrum_k - experiment.spectrum_k(best)
    whitened = residual / noise
    correlation = float(np.corrcoef(whitened[1:], whitened[:-1])[0, 1].clip(-0.999, 0.999))
    parameters = _parameters(experiment, samples, best)
    result: dict[str, Any] = {
        "parameters": parameters,
        "residual_rms_mK": float(rms_mk(residual)),
        "residual_lag1_correlation": correlation,
        "channels_used": len(frequency),
    }
    bands = zip(
        ("lo95", "lo68", "median", "hi68", "hi95"),
        figures.signal_quantiles_k(experiment, samples),
        strict=True,
    )
    channels = {"frequency_MHz": frequency, "spectrum_K": spectrum_k, "residual_K": residual}
    channels |= {"signal_best_fit_K": experiment.signal_k(best)} | {
        f"signal_{name}_K": band for name, band in bands
    }
    table = pd.DataFrame(parameters).T.map("{:.6g}".format).rename_axis("parameter").reset_index()
    fit = ", ".join(
        f"{name} = {value:.4g}" for name, value in zip(experiment.signal.ranges, best, strict=False)
    )
    signal = figures.reconstructions(experiment, {"": (best, samples)}, "best fit")
    corner = figures.corner(experiment.names[: experiment.target_count], samples, best)
    residuals = figures.residuals(frequency, spectrum_k, residual, noise)
    headline = (
        f"Best fit: {fit}. It leaves {result['residual_rms_mK']:.1f} mK rms in {len(frequency)} channels."
    )
    return Page(
        title=f"The global 21-cm signal in {spectrum.path.name}",
        headline=headline,
        assumptions=_assumptions(experiment, spectrum),
        cautions=_cautions(experiment, samples, whitened, correlation),
        sections=[
            Section(
                "Parameters",
                [
                    table,
                    Figure("posterior", "The joint posterior; the best fit is red.", corner),
                ],
            ),
            Section("Signal", [Figure("signal", "The signal, with its posterior bands.", signal)]),
            Section(
                "Residuals",
                [
                    Figure(
                        "residuals",
                        "The data, and the data less the best fit. Grey is one sigma of noise.",
                        residuals,
                    )
                ],
            ),
        ],
        result=result,
        attachments={
            "samples.csv": pd.DataFrame(samples, columns=experiment.names).to_csv(index=False).encode(),
            "channels.csv": pd.DataFrame(channels).to_csv(index=False).encode(),
        },
    )


def apply(study: Global21Study, results: Results, files: Sequence[Path], options: Mapping[str, str]) -> Page:
    options = {name.replace("_", "-"): value for name, value in options.items()}
    if strays := sorted(set(options) - {"instrument", *OPTIONS.values()}):
        raise UserError(f"--{strays[0]} does not apply to a 21-cm spectrum. Leave it out.")
    if len(files) != 1:
        raise UserError(
            f"{len(files)} files were given, and the 21-cm study takes one spectrum. Apply each alone."
        )
    case = _case(study, options.get("instrument"))
    # The reader checks the units, where it can name the column that they belong to.
    chosen: dict[str, Any] = {key: options.get(flag) for key, flag in OPTIONS.items()}
    spectrum = read_spectrum(files[0], given=Columns.model_construct(**chosen), defaults=study.job.columns)
    channels, spectrum_k, weights = on_grid(spectrum, study.grid)
    experiment = case.experiment.on_channels(channels, weights)
    likelihood = compress(experiment, study.modes.on_channels(channels), spectrum_k[None])
    network = results.model(case.model).load_into(robust_network(study.job, experiment))
    rng = stream(study.job.seed, "apply", "posterior", 0)
    posterior = infer_posterior(likelihood, network.predict(likelihood.features()), effort=_EFFORT, rng=rng)
    samples = posterior.samples
    if reasons := misfits(likelihood, samples)[0]:
        raise UserError(
            f"{files[0]} is refused, because the trained model cannot describe it: {'; '.join(reasons[:3])}. "
            "Check its column and units, or train a job whose foreground, signal and noise suit it."
        )
    if not posterior.converged[0]:
        raise UserError(
            f"The sampler did not converge on {files[0]}, so no parameters are given. The noise is so low that "
            "the posterior is too thin to find: narrow signal.ranges about the signal, and train again."
        )
    shuffled = rng.permutation(samples[0])  # resampling leaves relatives side by side
    return _page(spectrum, experiment, spectrum_k, shuffled, best_fit(likelihood, shuffled))
