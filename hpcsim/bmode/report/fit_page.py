"""The page of a fit to cross-spectra."""

import matplotlib.figure
import numpy as np
import pandas as pd
import xarray as xr

from hpcsim.bmode.io.bandpowers import encode_sacc
from hpcsim.bmode.report.figures import CL, ELL
from hpcsim.bmode.report.result_figures import posterior_of_r
from hpcsim.bmode.sky.cross import as_matrices, pair_index
from hpcsim.engine.report.chains import encode_chain
from hpcsim.engine.report.intervals import LIMITS, POOR_FIT
from hpcsim.engine.report.look import BAND, colour, legend, marked, panels, plain
from hpcsim.engine.report.page import Figure, Page, Section

_TESTS = ("chi_square", "degrees_of_freedom", "pooled_chi_square", "pooled_degrees_of_freedom", "p_value")
_COLUMNS, _MATRIX, _LETTER = 3, 3.6, 0.08  # the last two in inches
_MOST_SIGMAS = 4  # at which the colours of the residuals end


def _spectra(result: xr.Dataset) -> matplotlib.figure.Figure:
    """Each channel with itself, and with the deepest."""
    count, ell = len(result.channel), result.band.values
    labels = [plain(str(label)) for label in result.channel.values]
    sigma_of = result.spectra_sigma.values[:, pair_index(count).diagonal()]
    deepest = int(np.median(sigma_of, axis=0).argmin())
    dl = result[["spectra", "spectra_sigma", "spectra_model"]] / result.spectra_of_unit_dl
    figure, grid = panels(-(-count // _COLUMNS), _COLUMNS, height=2.1, left=0.95, sharex=True)
    for channel, axis in enumerate(grid.flat[:count]):
        others = {"with itself": channel, f"with {labels[deepest]}": deepest}
        for index, (label, other) in enumerate(others.items()):
            own = dl.isel(pair=pair_index(count)[channel, other])
            values, sigma = own.spectra.values, own.spectra_sigma.values
            axis.errorbar(ell, values, sigma, ms=2.5, lw=0.7, label=label, **marked(index))
            axis.plot(ell, own.spectra_model.values, color=colour(index), lw=1)
        axis.axhline(0, color=BAND, lw=0.8)
        axis.set_title(labels[channel], fontsize=9)
        axis.tick_params(labelsize=8)
    for axis in grid.flat[count:]:
        axis.set_visible(False)
    for axis in grid.flat[max(count - _COLUMNS, 0) : count]:
        axis.set_xlabel(ELL)
        axis.tick_params(labelbottom=True)
    for axis in grid[:, 0]:
        axis.set_ylabel(r"$D_\ell^{BB}$ [µK²]")
    legend(figure, grid[0, 0])
    return figure


def _residuals(result: xr.Dataset) -> matplotlib.figure.Figure:
    pulls = ((result.spectra - result.spectra_model) / result.spectra_sigma).values
    labels = [plain(str(label)) for label in result.channel.values]
    margin = 0.3 + _LETTER * max(map(len, labels))  # in inches
    figure = matplotlib.figure.Figure(figsize=(size := np.array([_MATRIX + 1.2, _MATRIX + 0.2]) + margin))
    axis, bar = (
        figure.add_axes(tuple(np.array([left, margin, width, _MATRIX]) / np.tile(size, 2)))
        for left, width in ((margin, _MATRIX), (margin + _MATRIX + 0.2, 0.2))
    )
    sums = as_matrices(pulls.sum(axis=0)) / np.sqrt(len(pulls))
    lower = np.where(np.tri(len(labels)), sums, np.nan)
    image = axis.imshow(lower, cmap="RdBu_r", vmin=-_MOST_SIGMAS, vmax=_MOST_SIGMAS, aspect="auto")
    axis.set_xticks(range(len(labels)), labels, rotation=90, fontsize=8)
    axis.set_yticks(range(len(labels)), labels, fontsize=8)
    figure.colorbar(image, cax=bar, label="Data less model over all bins, in sigmas", extend="both")
    return figure


def _cmb(result: xr.Dataset, bands: dict[str, np.ndarray]) -> matplotlib.figure.Figure:
    figure, ((axis,),) = panels(1, 1)
    axis.errorbar(bands["ell"], bands["cl"], bands["sigma"], ms=4, label="band powers", **marked(0))
    axis.plot(bands["ell"], result.cl_theory, color="black", lw=1, label="fitted lensing and tensors")
    axis.plot(bands["ell"], result.cl_lensing, ":", color="0.4", lw=1, label="the theory's lensing alone")
    axis.axhline(0, color=BAND, lw=0.8, zorder=0)
    axis.set(xlabel=ELL, ylabel=CL)
    axis.ticklabel_format(axis="y", scilimits=(0, 0), useMathText=True)
    legend(figure, axis)
    return figure


def _headline(result: xr.Dataset, fitted: dict[str, dict[str, float]]) -> str:
    p = float(result.p_value)
    about_r = (
        "r = {median:.3g}, with 68% in {lo68:.3g} to {hi68:.3g} and 95% in {lo95:.3g} to {hi95:.3g}."
        if result.detected
        else "r < {upper95:.2g} at 95%: tensor modes are not detected."
    )
    about_lensing = "A free lensing amplitude is {median:.2f}, with 68% in {lo68:.2f} to {hi68:.2f}."
    sentences = [about_r.format(**fitted["r"]), about_lensing.format(**fitted["lensing"])]
    if p < POOR_FIT:
        return " ".join([f"The model does not fit these spectra (p = {p:.2g}). Under it,", *sentences])
    return " ".join([*sentences, f"The model fits the spectra (p = {p:.2g})."])


def fit_page(result: xr.Dataset) -> Page:
    names = "r", "lensing", "r_fixed_lensing"
    fitted = {name: {limit: float(result[f"{name}_{limit}"]) for limit in LIMITS} for name in names}
    tests, covariance = {name: result[name].item() for name in _TESTS}, result.bandpower_covariance.values
    bands = {
        "ell": result.band.values,
        "cl": result.bandpowers.values,
        "sigma": np.sqrt(covariance.diagonal()),
    }
    matrices = {"covariance": covariance, "windows": result.bandpower_windows, "multipole": result.multipole}
    foregrounds = result.parameters.to_pandas().drop(["r", "lensing"], errors="ignore")
    measured = {
        "ell": result.band,
        "pair": result.pair,
        "value": result.spectra,
        "sigma": result.spectra_sigma,
    }
    numbers = fitted | {
        "r_unbounded": {"estimate": float(result.r_unbounded), "sigma": float(result.r_unbounded_sigma)},
        "detected": bool(result.detected),
        "goodness_of_fit": tests,
        "foregrounds": foregrounds.to_dict("index"),
        "bandpowers": {name: np.asarray(values).tolist() for name, values in (bands | matrices).items()},
        "spectra": {
            name: one.values.tolist() for name, one in (measured | {"model": result.spectra_model}).items()
        },
        "likelihood": result.likelihood,
        "effective_samples": float(result.effective_samples),
        "units": "uK_CMB^2",
    }
    quality = (
        "Chi-square is {chi_square:.1f} for {degrees_of_freedom} degrees of freedom. One more amplitude for each pair "
        "of channels would gain {pooled_chi_square:.1f} for {pooled_degrees_of_freedom}. Together, p = {p_value:.2g}."
    )
    posterior = Figure(
        "posterior",
        f"The posterior of r, under a prior {result.posterior.prior}.",
        posterior_of_r(result, fitted["r"]),
    )
    spectra = Figure(
        "spectra",
        "The band powers, and the best fit as lines.",
        _spectra(result),
    )
    residuals = Figure("residuals", "What the best fit leaves of every pair of channels.", _residuals(result))
    cmb = Figure("spectrum", "The CMB's BB, with the foregrounds integrated out.", _cmb(result, bands))
    ranges = dict(zip(result.parameter.values.tolist(), result.ranges.values.tolist(), strict=True))
    weights = (result.sample_weights / result.sample_weights.max()).values
    return Page(
        title=f"B modes in {result.source}",
        headline=_headline(result, fitted),
        sections=[
            Section("r", [posterior, pd.DataFrame(fitted).T.reset_index(names="")]),
            Section("The spectra and the model", [spectra, residuals, quality.format(**tests)]),
            Section("The CMB", [cmb, pd.DataFrame(bands)]),
            Section("The foregrounds", [foregrounds.reset_index()]),
        ],
        assumptions=result.assumptions,
        cautions=result.cautions,
        result=numbers,
        attachments={
            **encode_chain(result.samples.to_pandas(), result.ln_posterior.values, ranges, weights),
            "bandpowers.sacc": encode_sacc(
                result.multipole.values,
                bands["cl"],
                covariance,
                result.bandpower_windows.values,
                notes={"assumptions": result.assumptions, "cautions": result.cautions},
            ),
        },
    )
