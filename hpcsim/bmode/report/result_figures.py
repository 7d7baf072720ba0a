"""The figures of one sky's result."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.figure import Figure
from scipy import stats

from hpcsim.bmode.report.figures import CL, ELL, signed_log_y
from hpcsim.engine.report.look import BAND, colour, legend, logarithmic, marked, panels

LEAST_P = 1e-30  # a lower probability is drawn here


def measured_spectrum(result: xr.Dataset, bands: Mapping[str, np.ndarray]) -> Figure:
    figure, ((top,), (bottom,)) = panels(2, 1, height=2.8, sharex=True)
    ell = result.ell.values
    top.vlines(ell, result.cl_lo68, result.cl_hi68, color=colour(0), lw=0.8, alpha=0.5)
    top.plot(ell, result.cl, ".", color=colour(0), ms=4, label="measured, 68% given this sky")
    top.plot(ell, result.cl_ilc, "--", color=colour(2), lw=1, label="ILC, with its noise")
    widths = [bands["ell"] - bands["ell_min"] + 0.5, bands["ell_max"] + 0.5 - bands["ell"]]
    bottom.errorbar(bands["ell"], bands["cl"], bands["sigma"], widths, ms=4, label="band powers", **marked(1))
    for axis in (top, bottom):
        axis.axhline(0, color=BAND, lw=0.8, zorder=0)
        axis.plot(ell, result.cl_theory, color="black", lw=1, label="fitted lensing and tensors")
        axis.plot(ell, result.cl_lensing, ":", color="0.4", lw=1, label="the theory's lensing alone")
        signed_log_y(axis)
        axis.set_ylabel(CL)
    bottom.set_xlabel(ELL)
    legend(figure, top, bottom)
    return figure


def e_modes(bands: pd.DataFrame) -> Figure:
    figure, ((left, right),) = panels(1, 2)
    ell, widths = (bands.ell_min + bands.ell_max) / 2, (bands.ell_max - bands.ell_min + 1) / 2
    left.stairs(
        bands.ee_theory, [*(ell - widths), (ell + widths).max()], baseline=None, color="black", label="theory"
    )
    for axis, name in ((left, "ee"), (right, "eb")):
        axis.errorbar(ell, bands[name], bands[f"{name}_sigma"], widths, ms=4, label="measured", **marked(0))
        axis.set(xlabel=ELL, ylabel=CL.replace("BB", name.upper()))
        axis.ticklabel_format(axis="y", scilimits=(0, 0), useMathText=True)
    right.axhline(0, color="black", lw=0.8)
    legend(figure, left)
    return figure


def null_tests(p_values: xr.DataArray) -> Figure:
    """Each probability (null, channel, test) in order of size, against its place among uniform ones."""
    figure, ((axis,),) = panels(1, 1, height=3.6, width=6)
    count, values = p_values.size, p_values.values
    order = np.arange(1, count + 1)
    places = stats.rankdata(values, "ordinal").reshape(values.shape) / (count + 1)
    band = stats.beta.interval(0.95, order, order[::-1])
    axis.fill_between(order / (count + 1), *band, color=BAND, label="95% of noise")
    for index, test in enumerate(p_values.test.values):
        points = places[..., index].ravel(), values[..., index].ravel().clip(LEAST_P)
        axis.plot(*points, ms=5, label=test, **marked(index))
    axis.set(xlabel="Expected $p$-value", ylabel="$p$-value of each test")
    logarithmic(axis, "x")
    logarithmic(axis, powers=values.min() < 1e-3)
    legend(figure, axis)
    return figure


def posterior_of_r(result: xr.Dataset, summary: Mapping[str, float]) -> Figure:
    figure, ((axis,),) = panels(1, 1)
    r, (height, fixed) = (
        result.r.values,
        (p.values / p.values.max() for p in (result.posterior, result.posterior_fixed_lensing)),
    )
    shown = r <= r[np.maximum(height, fixed) > 1e-3][-1]
    r, height, fixed = r[shown], height[shown], fixed[shown]
    for level, alpha in (("95", 0.2), ("68", 0.45)):
        inside = (summary[f"lo{level}"] <= r) & (r <= summary[f"hi{level}"])
        axis.fill_between(r, height, where=inside, color=colour(0), alpha=alpha, lw=0, label=f"{level}%")
    axis.plot(r, height, color=colour(0), label="lensing fitted")
    axis.plot(r, fixed, "--", color=colour(1), label=r"lensing and $\tau$ fixed")
    axis.set(
        xlabel="Tensor-to-scalar ratio $r$",
        ylabel=r"$P(r) / P_\mathrm{max}$",
        xlim=(0, r[-1]),
        ylim=(0, 1.05),
    )
    legend(figure, axis)
    return figure
