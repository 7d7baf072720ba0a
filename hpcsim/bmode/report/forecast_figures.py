"""The figures that score estimators on a run's test skies."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from hpcsim.bmode.report.assessment import Case
from hpcsim.bmode.report.figures import CL, ELL, r_is, signed_log_y
from hpcsim.bmode.sky.survey.scales import Scales
from hpcsim.engine.report.intervals import is_covered
from hpcsim.engine.report.look import (
    BAND,
    MOST_VECTOR_POINTS,
    colour,
    dodge,
    legend,
    logarithmic,
    marked,
    named_rows,
    panels,
    plain,
)

ByR = Mapping[float, Sequence[Case]]  # each with the same foregrounds, in the same order
_FOUND_R, _LENSING = "Recovered $r$", r"$A_\mathrm{lens}$"


def _zero_within_one_sigma(axis: Axes) -> None:
    axis.axhspan(-1, 1, color=BAND)
    axis.axhline(0, color="black", lw=0.8)


def recovered_r(grid: ByR) -> Figure:
    """A row for each foreground. Each true r is a line through the median intervals of its realizations."""
    figure, (axis,) = named_rows([case.foreground for case in next(iter(grid.values()))], 1)
    for index, (r, cases) in enumerate(sorted(grid.items())):
        rows = np.arange(len(cases)) + dodge(index, len(grid))
        typical = {
            limit: [np.median(case.limits("r")[limit]) for case in cases] for limit in cases[0].limits("r")
        }
        axis.axvline(r, color=colour(index), lw=0.8, ls="--")
        for level, width in (("95", 0.8), ("68", 2.5)):
            axis.hlines(rows, typical[f"lo{level}"], typical[f"hi{level}"], color=colour(index), lw=width)
        axis.plot(typical["median"], rows, ms=5, label=f"true {r_is(r)}", **marked(index))
    axis.set_xlabel(_FOUND_R)
    logarithmic(axis, "x", linear_within=0.01)
    legend(figure, axis)
    return figure


def recovered_r_of_each_sky(sets: Mapping[float, tuple[np.ndarray, Mapping[str, np.ndarray]]]) -> Figure:
    """From the true r and the posterior's limits, by the highest true r."""
    figure, (axes,) = panels(1, len(sets), height=3.6)
    for axis, (highest, (truth, limits)) in zip(axes, sets.items(), strict=True):
        held = is_covered((limits["lo95"], limits["hi95"]), truth)
        many = {"rasterized": len(truth) > MOST_VECTOR_POINTS}
        for index, (label, own) in enumerate({"inside": held, "outside": ~held}.items()):
            ends = limits["lo68"][own], limits["hi68"][own]
            axis.vlines(truth[own], *ends, color=colour(index), lw=0.6, alpha=0.5, **many)
            label = f"truth {label} the 95% interval"
            axis.plot(truth[own], limits["median"][own], ms=2.5, label=label, **marked(index), **many)
        axis.plot([0, highest], [0, highest], color="black", lw=0.8)
        axis.set(xlabel="True $r$", ylabel=_FOUND_R)
        axis.locator_params(nbins=5)
    legend(figure, axes[0], markerscale=2)
    return figure


def bias_of_fits(cases: Sequence[Case]) -> Figure:
    """A row for each foreground and stress test, whose spectra must be the theory's."""
    names, grid = list(dict.fromkeys(case.foreground for case in cases)), sorted({case.r for case in cases})
    figure, (left, right) = named_rows(names, 2)
    for index, r in enumerate(grid):
        own = [case for case in cases if case.r == r]
        rows = np.array([names.index(case.foreground) for case in own]) + dodge(index, len(grid))
        of_r = np.array(
            [(one.found("r_unbounded")[:, 0] - r) / one.found("r_sigma_at_truth").mean() for one in own]
        )
        of_lensing = np.array([case.limits("lensing")["median"] - case.lensing for case in own])
        for axis, errors in ((left, of_r), (right, of_lensing)):
            mean, scatter = errors.mean(axis=1), errors.std(axis=1)
            axis.errorbar(mean, rows, xerr=scatter, ms=4, lw=0.8, label=r_is(r), **marked(index))
    left.axvspan(-1, 1, color=BAND, zorder=0)
    for axis, label in ((left, r"$(\hat r - r) / \sigma_r$"), (right, f"Error of {_LENSING}")):
        axis.axvline(0, color="black", lw=0.8)
        axis.set_xlabel(label)
    legend(figure, left)
    return figure


def r_against_lensing(grid: ByR) -> Figure:
    figure, (axes,) = panels(1, len(grid), height=3.6, sharey=True)
    for axis, (r, cases) in zip(axes, grid.items(), strict=True):
        for index, case in enumerate(cases):
            points = case.found("r_unbounded")[:, 0], case.limits("lensing")["median"]
            look = marked(index) | {"rasterized": len(case.truth) > MOST_VECTOR_POINTS}
            axis.plot(*points, ms=3.5, mew=0, alpha=0.7, label=plain(case.foreground), **look)
        axis.axvline(r, color="black", lw=0.8)
        axis.axhline(cases[0].lensing, color="black", lw=0.8)
        axis.set(title=f"True {r_is(r)}", xlabel="$r$, with no prior")
        axis.locator_params(nbins=5)
    axes[0].set_ylabel(_LENSING)
    legend(figure, axes[0], markerscale=2)
    return figure


def band_powers(scales: Scales, grid: ByR) -> Figure:
    figure, axes = panels(2, len(grid), height=2.6, sharex=True)
    edges = np.array(scales.edges) - 0.5
    for (top, bottom), (r, cases) in zip(axes.T, grid.items(), strict=True):
        truth = scales.band_averages @ cases[0].truth.mean(axis=0)
        top.stairs(truth, edges, baseline=None, color="black", lw=0.8, label="true")
        _zero_within_one_sigma(bottom)
        for index, case in enumerate(cases):
            ell = edges[:-1] + np.diff(edges) * (0.5 + dodge(index, len(cases)))
            mean, sigma = (case.found(name).mean(axis=0) for name in ("bandpowers", "bandpower_sigma"))
            top.errorbar(ell, mean, sigma, ms=3, lw=0.8, label=plain(case.foreground), **marked(index))
            bottom.plot(ell, (mean - truth) / sigma, ms=4, **marked(index))
        signed_log_y(top)
        top.set_title(r_is(r))
        bottom.set_xlabel(ELL)
    logarithmic(axes[0, 0], "x")
    axes[0, 0].set_ylabel(CL)
    axes[1, 0].set_ylabel(r"Bias / $\sigma$")
    legend(figure, axes[0, 0])
    return figure


def bias_by_multipole(ell: np.ndarray, grid: ByR, names: Sequence[str]) -> Figure:
    """A row for each r, and a column for each estimator."""
    figure, axes = panels(len(grid), len(names), height=2.6, sharex=True, sharey=True)
    for row, (r, cases) in zip(axes, grid.items(), strict=True):
        for axis, name in zip(row, names, strict=True):
            _zero_within_one_sigma(axis)
            for index, case in enumerate(cases):
                bias = (case.estimates[name].cl - case.truth).mean(axis=0) / case.cosmic_variance
                axis.plot(ell, bias, color=colour(index), lw=1.2, label=plain(case.foreground))
        row[0].set_ylabel(f"{r_is(r)}\n" + r"Bias of $C_\ell$ / $\sigma_\mathrm{CV}$")
    for top, bottom, name in zip(axes[0], axes[-1], names, strict=True):
        top.set_title(name, fontsize=10)
        bottom.set_xlabel(ELL)
    logarithmic(axes[0, 0], linear_within=1)
    legend(figure, axes[0, 0])
    return figure


def coverage(ell: np.ndarray, cases: Sequence[Case], names: Sequence[str]) -> Figure:
    figure, (axes,) = panels(1, len(names), sharey=True)
    for axis, name in zip(axes, names, strict=True):
        axis.axhline(0.6827, color="black", lw=0.8)
        shares: dict[str, list[np.ndarray]] = {}
        for case in cases:
            shares.setdefault(case.foreground, []).append(case.is_covered(name).mean(axis=0))
        for index, (foreground, by_r) in enumerate(shares.items()):
            axis.plot(ell, np.mean(by_r, axis=0), color=colour(index), lw=1.2, label=plain(foreground))
        axis.set(title=name, xlabel=ELL, ylim=(-0.03, 1.03))
    axes[0].set_ylabel("Share inside the 68% interval")
    legend(figure, axes[0])
    return figure


def rank_histograms(ranks: Mapping[float, np.ndarray], p_values: Mapping[float, float]) -> Figure:
    figure, (axes,) = panels(1, len(ranks), height=2.6, sharey=True)
    for axis, (limit, values) in zip(axes, ranks.items(), strict=True):
        expected = len(values) / 20
        axis.axhspan(max(expected - 2 * expected**0.5, 0), expected + 2 * expected**0.5, color=BAND)
        axis.hist(values, np.linspace(0, 1, 21), histtype="step", color=colour(0), lw=1.5)
        title = f"$r$ flat on 0 to {limit:g}: KS $p$ = {p_values[limit]:.2g}"
        axis.set(xlabel="Rank of the true $r$", title=title)
    axes[0].set_ylabel("Skies")
    return figure
