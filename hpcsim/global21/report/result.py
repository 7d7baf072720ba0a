"""The page of a result."""

from typing import Any

import pandas as pd
import xarray as xr

from hpcsim.engine.report.chains import encode_chain
from hpcsim.engine.report.intervals import LIMITS
from hpcsim.engine.report.page import Figure, Page, Section
from hpcsim.global21.inference.fit import DETECTED, NOT_DETECTED
from hpcsim.global21.report import figures

_RULE = (
    f"A signal is detected if ln B is above {DETECTED:g} under the default prior on the flaws, and not detected if it "
    f"is below {NOT_DETECTED:g}. The other priors show how much of that is owed to the choice. ln Z is counted from "
    "the highest, and depths are in K."
)
_RESIDUALS = (
    "p_value tests what the foreground, the flaw and the signal leave, for correlations and for outliers. The noise is "
    "that of one channel in the mean of any bins."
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


def _each(result: xr.Dataset) -> dict[str, xr.Dataset]:
    names = result.measurement_name.values
    return {
        str(name): result.isel(frequency=result.measured_by.values == index)
        for index, name in enumerate(names)
    }


def _residuals(name: str, own: xr.Dataset, title: str) -> Figure:
    both = {"Without a signal": own.residual_without_signal.values, "With a signal": own.residual.values}
    caption = f"The data{title}, and what the plain fits leave of them. Grey is one sigma of noise."
    return Figure(
        name, caption, figures.residuals(own.frequency.values, own.spectrum.values, both, own.noise.values)
    )


def _verdict(result: xr.Dataset) -> tuple[str, list[Section], dict[str, Any]]:
    """Two sentences, the sections and the numbers."""
    models, subsets = _rows(result, "model"), _rows(result, "subset")
    names = (
        "verdict",
        "ln_bayes",
        "ln_bayes_flexible",
        "excluded",
        "noise_correlation",
        "ripple_probability",
    )
    depth = {name: float(result[f"depth_{name}"]) for name in LIMITS}
    numbers: dict[str, Any] = {name: result[name].item() for name in names}
    numbers |= {"upper95": depth["upper95"], "depth": depth}
    numbers |= {"models": models.to_dict("records"), "stability": subsets.to_dict("records")}
    measurements = _rows(result, "measurement")
    numbers |= {"measurements": measurements.to_dict("records"), "p_value": float(measurements.p_value.min())}
    numbers["agreement"] = {
        str(k).removeprefix("agreement_"): v.item()
        for k, v in result.items()
        if str(k).startswith("agreement_")
    }
    flaws = {
        name: (own.frequency.values, own.flaw.sel(statistic=["median", "lo68", "hi68"]).values.T)
        for name, own in _each(result).items()
    }
    about_flaw = (
        "The likeliest flaw in the mean of any bins, given a signal, with its 68% range over the posterior."
    )
    sections = [
        Section(
            "Is there a signal?",
            [
                _depths("models", "The signal under each prior on the flaws.", models.prior, models),
                _RULE,
                models,
            ],
        ),
        Section("The flaws", [Figure("flaw", about_flaw, figures.flaws(flaws)), _RESIDUALS, measurements]),
    ]
    if len(subsets):
        shown = subsets.drop(columns=["depth_lo68", "depth_hi68", "depth_upper95"])
        sections.append(
            Section(
                "Stability",
                [_depths("stability", "The same for parts of the data.", subsets["name"], subsets), shown],
            )
        )
    about = "The depth is under {upper95:.2f} K at 95%."
    if numbers["verdict"] == "detected":
        about = "The depth is {median:.3f} K, with 95% in {lo95:.3f} to {hi95:.3f}."
    elif numbers["excluded"]:
        about = "The data exclude the signals in the job's ranges."
    low, high = models.ln_bayes.agg(["min", "max"])
    evidence = f"ln B is {numbers['ln_bayes']:.1f}, and {low:.1f} to {high:.1f} over the priors on flaws"
    if both := numbers["agreement"]:
        evidence += f"; the measurements {'dis' * (not both['agree'])}agree, with p = {both['p_value']:.2g}"
    return f"Verdict: {{verdict}} ({evidence}). {about}".format(**numbers | depth), sections, numbers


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
    channels["flaw_K"], each = result.flaw.sel(statistic="median"), _each(result)
    channels |= (
        {"measurement": result.measurement_name.values[result.measured_by.values]} if len(each) > 1 else {}
    )
    rising = result.isel(frequency=frequency.argsort())
    signal = figures.reconstructions(
        rising.frequency.values, {"": rising.signal}, "best fit", residual_k=rising.residual.values
    )
    residuals = [
        _residuals(f"residuals-{index + 1}" if index else "residuals", own, f" of {name}" * (len(each) > 1))
        for index, (name, own) in enumerate(each.items())
    ]
    samples = result.samples.to_pandas()
    ranges = dict(zip(samples.columns, result.ranges.values[result.is_signal.values].tolist(), strict=False))
    fit = ", ".join(f"{name} = {value:.4g}" for name, value in best[result.is_signal.values].items())
    table = parameters.map("{:.6g}".format).reset_index()
    about = (
        "The signal's posterior bands. The points are the plain best fit's signal plus its residual, "
        "so they rest on that fit's foreground, and follow it whether or not a signal is detected."
    )
    return Page(
        title=f"The global 21-cm signal in {result.source}",
        headline=f"{verdict} The plain best fit, {fit}, leaves {numbers['residual_rms_mK']:.1f} mK rms in "
        f"{len(frequency)} channels.",
        sections=[
            Section(
                "The data and the signal",
                [Figure("signal", about, signal), *residuals],
            ),
            *sections,
            Section(
                "Parameters",
                [
                    Figure(
                        "posterior",
                        f"The joint posterior; the plain best fit is orange. {figures.CONTOURS}",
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
