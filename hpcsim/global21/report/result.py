"""The page of one spectrum's result."""

from typing import Any

import pandas as pd
import xarray as xr

from hpcsim.engine.report.chains import encode_chain
from hpcsim.engine.report.intervals import LIMITS
from hpcsim.engine.report.page import Figure, Page, Section
from hpcsim.global21.inference.verdict.evidence import DETECTED, NOT_DETECTED, SURVIVES
from hpcsim.global21.report import figures

_MODELS = (
    f"A signal is detected if ln B is above {DETECTED:g} over all models and over those of a beam, and above "
    f"{SURVIVES:g} over those of each other hurdle. It is not detected if ln B over all is below "
    f"{NOT_DETECTED:g}. Each "
    "model integrates over the noise's level and correlation. ln Z is counted from the highest, and depths are in K."
)


def _csv(table: pd.DataFrame) -> bytes:
    return table.to_csv(index=False).encode()


def _rows(result: xr.Dataset, axis: str) -> pd.DataFrame:
    prefix = f"{axis}_"
    return pd.DataFrame(
        {str(k).removeprefix(prefix): v.values for k, v in result.items() if str(k).startswith(prefix)}
    )


def _depths(name: str, caption: str, labels: pd.Series, table: pd.DataFrame) -> Figure:
    quantiles = table[["depth_median", "depth_lo68", "depth_hi68"]].to_numpy().T
    caption += " Dashed is the bar for a detection. A wide scale of ln B is logarithmic beyond 10."
    return Figure(name, caption, figures.depths(list(labels), quantiles, table.ln_bayes.to_numpy()))


def _verdict(result: xr.Dataset) -> tuple[str, list[Section], dict[str, Any]]:
    """Two sentences, the sections and the numbers."""
    models, subsets = _rows(result, "model"), _rows(result, "subset")
    names = ("verdict", "ln_bayes", "ln_bayes_flexible", "noise_correlation", "ripple_probability")
    depth = {name: float(result[f"depth_{name}"]) for name in LIMITS}
    numbers = {name: result[name].item() for name in names} | {"upper95": depth["upper95"], "depth": depth}
    numbers |= {"models": models.to_dict("records"), "stability": subsets.to_dict("records")}
    labels = (
        models.form
        + ", "
        + models.terms.astype(str)
        + " terms"
        + models.ripple.map({True: ", ripple", False: ""})
    )
    sections = [
        Section(
            "Is there a signal?",
            [
                _depths(
                    "models",
                    "What each model makes of the signal.",
                    labels,
                    models,
                ),
                _MODELS,
                models,
            ],
        )
    ]
    if len(subsets):
        shown = subsets.drop(columns=["depth_lo68", "depth_hi68", "depth_upper95"])
        sections.append(
            Section(
                "Stability",
                [_depths("stability", "The same for parts of the data.", subsets["name"], subsets), shown],
            )
        )
    about = (
        "The depth is {median:.3f} K, with 95% in {lo95:.3f} to {hi95:.3f}."
        if numbers["verdict"] == "detected"
        else "The depth is under {upper95:.2f} K at 95%."
    )
    sentence = (
        "Verdict: {verdict} (ln B is {ln_bayes:.1f} over all models, {ln_bayes_flexible:.1f} when flexible). "
    )
    return sentence.format(**numbers) + about.format(**depth), sections, numbers


def result_page(result: xr.Dataset) -> Page:
    parameters, frequency = result.parameters.to_pandas(), result.frequency.values
    best, sampled = parameters["best_fit"], result.is_sampled.values
    verdict, sections, numbers = _verdict(result)
    numbers |= {
        "parameters": parameters.to_dict("index"),
        "residual_rms_mK": float(result.residual_rms_mK),
        "residual_lag1_correlation": float(result.residual_lag1_correlation),
        "channels_used": len(frequency),
        "spectrum_shares": result.spectrum_shares.values.tolist(),
    }
    channels = {"frequency_MHz": frequency, "spectrum_K": result.spectrum, "residual_K": result.residual}
    for name in ("best_fit", "lo95", "lo68", "median", "hi68", "hi95"):
        channels[f"signal_{name}_K"] = result.signal.sel(statistic=name)
    corner = figures.corner(
        list(best.index[sampled]), result.samples.values[:, sampled], best.to_numpy()[sampled]
    )
    signal = figures.reconstructions(
        frequency, {"": result.signal}, "best fit", residual_k=result.residual.values
    )
    both = {
        "Without a signal": result.residual_without_signal.values,
        "With a signal": result.residual.values,
    }
    residuals = figures.residuals(frequency, result.spectrum.values, both, result.noise.values)
    samples = result.samples.to_pandas()
    ranges = dict(zip(samples.columns, result.ranges.values[result.is_signal.values].tolist(), strict=False))
    fit = ", ".join(f"{name} = {value:.4g}" for name, value in best[result.is_signal.values].items())
    table = parameters.map("{:.6g}".format).reset_index()
    about = (
        "The signal's posterior bands over all models. The points are the plain best fit's signal plus its residual, "
        "so they rest on that fit's foreground, and follow it whether or not a signal is detected."
    )
    caption = "The data, and what the plain fits leave of them. Grey is one sigma of noise."
    return Page(
        title=f"The global 21-cm signal in {result.source}",
        headline=f"{verdict} The plain best fit, {fit}, leaves {numbers['residual_rms_mK']:.1f} mK rms in "
        f"{len(frequency)} channels.",
        sections=[
            Section(
                "The data and the signal",
                [Figure("signal", about, signal), Figure("residuals", caption, residuals)],
            ),
            *sections,
            Section(
                "Parameters",
                [
                    Figure(
                        "posterior",
                        f"The joint posterior over all models; the plain best fit is orange. {figures.CONTOURS}",
                        corner,
                    ),
                    table,
                ],
            ),
        ],
        assumptions=result.assumptions,
        cautions=result.cautions,
        result=numbers,
        attachments={
            "samples.csv": _csv(samples),
            **encode_chain(
                samples.assign(signal_depth=result.depths.values), result.ln_likelihood.values, ranges
            ),
            "channels.csv": _csv(pd.DataFrame(channels)),
        },
    )
