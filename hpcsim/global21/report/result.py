"""The page of one spectrum's result."""

import pandas as pd
import xarray as xr

from hpcsim.engine.report.page import Figure, Page, Section
from hpcsim.global21.report import figures


def _csv(table: pd.DataFrame) -> bytes:
    return table.to_csv(index=False).encode()


def result_page(result: xr.Dataset) -> Page:
    parameters, frequency = result.parameters.to_pandas(), result.frequency.values
    best, sampled = parameters["best_fit"], result.is_sampled.values
    numbers = {
        "parameters": parameters.to_dict("index"),
        "residual_rms_mK": float(result.residual_rms_mK),
        "residual_lag1_correlation": float(result.residual_lag1_correlation),
        "channels_used": len(frequency),
    }
    channels = {"frequency_MHz": frequency, "spectrum_K": result.spectrum, "residual_K": result.residual}
    for name in ("best_fit", "lo95", "lo68", "median", "hi68", "hi95"):
        channels[f"signal_{name}_K"] = result.signal.sel(statistic=name)
    corner = figures.corner(
        list(best.index[sampled]), result.samples.values[:, sampled], best.to_numpy()[sampled]
    )
    signal = figures.reconstructions(frequency, {"": result.signal}, "best fit")
    residuals = figures.residuals(
        frequency, result.spectrum.values, result.residual.values, result.noise.values
    )
    fit = ", ".join(f"{name} = {value:.4g}" for name, value in best[result.is_signal.values].items())
    table = parameters.map("{:.6g}".format).reset_index()
    caption = "The data, and the data less the best fit. Grey is one sigma of noise."
    return Page(
        title=f"The global 21-cm signal in {result.source}",
        headline=f"Best fit: {fit}. It leaves {numbers['residual_rms_mK']:.1f} mK rms in {len(frequency)} channels.",
        sections=[
            Section(
                "Parameters",
                [table, Figure("posterior", "The joint posterior; the best fit is orange.", corner)],
            ),
            Section("Signal", [Figure("signal", "The signal, with its posterior bands.", signal)]),
            Section("Residuals", [Figure("residuals", caption, residuals)]),
        ],
        assumptions=result.assumptions,
        cautions=result.cautions,
        result=numbers,
        attachments={
            "samples.csv": _csv(result.samples.to_pandas()),
            "channels.csv": _csv(pd.DataFrame(channels)),
        },
    )
