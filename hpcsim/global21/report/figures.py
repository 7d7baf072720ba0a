"""Figures of the reports and of `apply`."""

from collections.abc import Mapping, Sequence

import numpy as np
import xarray as xr
from matplotlib.figure import Figure
from matplotlib.ticker import ScalarFormatter

from hpcsim.engine.report.intervals import coverage
from hpcsim.engine.report.look import (
    BAND,
    MOST_VECTOR_POINTS,
    colour,
    decimal,
    legend,
    logarithmic,
    marked,
    named_rows,
    panels,
    plain,
)
from hpcsim.engine.training.model import Model
from hpcsim.global21.inference.fit import DETECTED
from hpcsim.global21.report.scores import rms_mk
from hpcsim.global21.report.symbols import labelled, symbol

FREQUENCY = r"Frequency $\nu$ [MHz]"
SIGNAL = r"$T_{21}$ [mK]"
RESIDUAL = "Residual [mK]"
CONTOURS = "Contours hold 68% and 95%, and each axis spans at least 99% of the samples."
_EVIDENCE = r"$\ln B$ for a signal"


def curves(
    frequency_mhz: np.ndarray, families: Mapping[str, np.ndarray], label: str, *, log: bool = False
) -> Figure:
    """A panel for each family of curves (curve, channel)."""
    figure, (axes,) = panels(1, len(families), sharey=True)
    for panel, (title, family) in zip(axes, families.items(), strict=True):
        panel.plot(frequency_mhz, family.T, color=colour(0), lw=0.7, alpha=min(1, 10 / len(family)))
        panel.set_title(plain(title), fontsize=10)
        panel.set_xlabel(FREQUENCY)
    if log:
        logarithmic(axes[0], powers=True)
    axes[0].set_ylabel(label)
    return figure


def losses(models: Mapping[str, Model], label: str, *, log: bool = False) -> Figure:
    figure, ((panel,),) = panels(1, 1)
    for index, (name, model) in enumerate(models.items()):
        epochs = np.arange(1, len(model.train_loss) + 1)
        panel.plot(epochs, model.train_loss, "--", color=colour(index), lw=0.8)
        panel.plot(epochs, model.validation_loss, ".-", ms=3, color=colour(index), label=plain(name))
    panel.set(xlabel="Epoch", ylabel=label)
    panel.locator_params(axis="x", integer=True, min_n_ticks=1)
    if log:
        logarithmic(panel)
    legend(figure, panel)
    return figure


def recovery(names: Sequence[str], sets: Mapping[str, tuple[np.ndarray, np.ndarray]]) -> Figure:
    """Estimates against the truth, a panel for each parameter. `sets` holds (truth, estimates) by label."""
    figure, axes = panels(-(-len(names) // 4), 4, height=2.2, width=10, left=0.85)
    for column, (panel, name) in enumerate(zip(axes.flat, names, strict=False)):
        for index, (label, (truth, estimates)) in enumerate(sets.items()):
            look = {"ms": 1.5 if len(truth) > 300 else 3, "rasterized": len(truth) > MOST_VECTOR_POINTS}
            panel.plot(truth[:, column], estimates[:, column], mew=0, label=label, **look, **marked(index))
        ends = truth[:, column].min(), truth[:, column].max()
        panel.plot(ends, ends, "k--", lw=0.8)
        panel.set(xlabel=f"True {labelled(name)}", ylabel="Estimate" * (panel in axes[:, 0]))
        panel.locator_params(nbins=3)
        panel.tick_params(labelsize=8)
        panel.ticklabel_format(useOffset=False)
    for panel in axes.flat[len(names) :]:
        panel.set_visible(False)
    if len(sets) > 1:
        legend(figure, axes[0, 0], markerscale=2)
    return figure


def signal_errors(errors_mk: Mapping[str, np.ndarray]) -> Figure:
    """The share of test spectra whose error is at least so large, out to the worst one."""
    figure, ((panel,),) = panels(1, 1)
    for index, (name, errors) in enumerate(errors_mk.items()):
        shares = np.arange(len(errors), 0, -1) / len(errors)
        panel.step(
            np.sort(errors), shares, markevery=[-1], label=plain(name), **marked(index) | {"linestyle": "-"}
        )
    panel.set(xlabel=f"Rms error of {SIGNAL}", ylabel="Share of spectra with more")
    logarithmic(panel, "x")
    logarithmic(panel)
    legend(figure, panel)
    return figure


def calibration(names: Sequence[str], ranks: Mapping[str, np.ndarray]) -> Figure:
    """How often each central interval holds the truth, less what it should."""
    figure, (axes,) = panels(1, len(ranks), sharey=True)
    levels = np.linspace(0, 1, 26)
    for panel, (title, values) in zip(axes, ranks.items(), strict=True):
        chance = 2 * np.sqrt(levels * (1 - levels) / len(values))
        panel.fill_between(levels, -chance, chance, color=BAND)
        for column, name in enumerate(names):
            excess = [coverage(values[:, column], level) - level for level in levels]
            panel.plot(levels, excess, lw=1, color=colour(column), label=symbol(name))
        panel.set_title(plain(title), fontsize=10)
        panel.set_xlabel("Interval's level")
        panel.xaxis.set_major_formatter(decimal)
    axes[0].set_ylabel("Coverage − level")
    legend(figure, axes[0])
    return figure


def reconstructions(
    frequency_mhz: np.ndarray,
    signals: Mapping[str, xr.DataArray],
    label: str,
    *,
    residual_k: np.ndarray | None = None,
) -> Figure:
    """For each signal (frequency, statistic) in K: its bands about the `best_fit`, and below, less that curve.

    The data are drawn over them, given what that curve's fit leaves.
    """
    figure, axes = panels(2, len(signals), height=2.5, sharex=True)
    for (top, bottom), (title, signal_k) in zip(axes.T, signals.items(), strict=True):
        mk = 1000 * signal_k.to_pandas()
        for panel, less in ((top, 0), (bottom, mk["best_fit"])):
            for level, alpha in (("95", 0.2), ("68", 0.45)):
                band = mk[f"lo{level}"] - less, mk[f"hi{level}"] - less
                panel.fill_between(
                    frequency_mhz, *band, color=colour(0), alpha=alpha, lw=0, label=f"{level}%"
                )
            panel.plot(frequency_mhz, curve := mk["best_fit"] - less, "k", lw=0.8, label=label)
            if residual_k is not None:
                data = curve + 1000 * residual_k
                panel.plot(frequency_mhz, data, ".", ms=3, color=colour(1), label="data less the foreground")
        top.set_title(title, fontsize=10)
        bottom.set_xlabel(FREQUENCY)
    axes[0, 0].set_ylabel(SIGNAL)
    axes[1, 0].set_ylabel(f"Less the {label} [mK]")
    legend(figure, axes[0, 0])
    return figure


def corner(names: Sequence[str], samples: np.ndarray, reference: np.ndarray) -> Figure:
    """The joint posterior, pair by pair."""
    import corner as library

    # Smoothing is over one bin, so a bin must be narrow beside the posterior's core, whatever its tails.
    first, lower, upper, last = np.quantile(samples, [0.005, 0.25, 0.75, 0.995], axis=0)
    low, high = np.minimum(first, reference), np.maximum(last, reference)
    margin = 0.2 * (high - low) + 1e-9 * (1 + abs(high))
    bins = np.clip(4 * (high - low + 2 * margin) / np.maximum(upper - lower, margin / 100), 20, 200)
    figure = Figure(figsize=(max(1.2 * len(names) + 1.4, 4),) * 2)
    library.corner(
        samples,
        fig=figure,
        labels=list(map(labelled, names)),
        range=list(zip(low - margin, high + margin, strict=True)),
        bins=bins.astype(int).tolist(),
        truths=reference if len(names) > 1 else None,  # the library cannot mark a lone panel
        levels=(0.68, 0.95),
        smooth=1.0,
        color=colour(0),
        truth_color=colour(1),
        plot_datapoints=False,
        plot_density=False,
        fill_contours=True,
        max_n_ticks=4,
        labelpad=0.2,
        quiet=True,
    )
    if len(names) == 1:
        figure.axes[0].axvline(reference[0], color=colour(1))
    for panel in figure.axes:
        for axis in (panel.xaxis, panel.yaxis):
            if isinstance(formatter := axis.get_major_formatter(), ScalarFormatter):
                formatter.set_useOffset(False)
                if len(ticks := axis.get_ticklocs()):  # one at an edge would run into the next panel's
                    places = (ticks - axis.get_view_interval()[0]) / np.ptp(axis.get_view_interval())
                    axis.set_ticks(ticks[abs(places - 0.5) < 0.43])
    figure.subplots_adjust(left=(edge := 1.15 / figure.get_figwidth()), bottom=edge)
    return figure


def residuals(
    frequency_mhz: np.ndarray,
    spectrum_k: np.ndarray,
    residuals_k: Mapping[str, np.ndarray],
    noise_k: np.ndarray,
) -> Figure:
    """The spectrum, and each residual on one scale, unless that would flatten the smaller."""
    figure, axes = panels(1 + len(residuals_k), 1, height=2.0, sharex=True)
    first, *others = axes[:, 0]
    first.plot(frequency_mhz, spectrum_k, ".", ms=3, color=colour(0))
    first.set_ylabel(r"$T_\mathrm{sky}$ [K]")
    sizes_mk = rms_mk(np.array(list(residuals_k.values())))
    for panel, (title, residual_k), size in zip(others, residuals_k.items(), sizes_mk, strict=True):
        if panel is not others[0] and sizes_mk.max() < 10 * sizes_mk.min():
            panel.sharey(others[0])
        panel.fill_between(frequency_mhz, -1000 * noise_k, 1000 * noise_k, color=BAND, lw=0)
        panel.plot(frequency_mhz, 1000 * residual_k, ".-", ms=3, lw=0.6, color=colour(0))
        panel.set_title(f"{title}: {size:.1f} mK rms", fontsize=10)
        panel.set_ylabel(RESIDUAL)
    others[-1].set_xlabel(FREQUENCY)
    return figure


def flaws(curves: Mapping[str, tuple[np.ndarray, np.ndarray]]) -> Figure:
    """For each measurement its frequencies, and the flaw's median and 68% ends (3, channel) in K."""
    figure, ((panel,),) = panels(1, 1)
    for index, (name, (frequency_mhz, (median, low, high))) in enumerate(curves.items()):
        panel.fill_between(frequency_mhz, 1000 * low, 1000 * high, color=colour(index), alpha=0.3, lw=0)
        panel.plot(frequency_mhz, 1000 * median, color=colour(index), lw=1, label=plain(name))
    panel.set(xlabel=FREQUENCY, ylabel="Fitted flaw [mK]")
    if len(curves) > 1:
        legend(figure, panel)
    return figure


def depths(names: Sequence[str], quantiles_k: np.ndarray, ln_bayes: np.ndarray) -> Figure:
    """A row for each name, with its depth's median and 68% ends (3, row)."""
    figure, (left, right) = named_rows(names, 2)
    rows, (median, low, high) = np.arange(len(names)), 1000 * quantiles_k
    left.errorbar(median, rows, xerr=[median - low, high - median], ms=4, **marked(0))
    left.axvline(0, color="k", lw=0.8)
    left.set_xlabel("Depth [mK], 68%")
    right.barh(rows, ln_bayes, 0.6, color=colour(1))
    right.axvline(0, color="k", lw=0.8)
    right.axvline(DETECTED, color="k", lw=0.8, ls="--")
    right.set_xlabel(_EVIDENCE)
    right.use_sticky_edges = False
    logarithmic(right, "x", linear_within=10)
    return figure


def depths_and_evidence(depths_mk: np.ndarray, ln_bayes: np.ndarray, truth_mk: float) -> Figure:
    """Of scans (scan, without and with a signal)."""
    figure, ((left, right),) = panels(1, 2)
    for case, name in enumerate(("no signal", "a signal")):
        bins = np.histogram_bin_edges(depths_mk, 60)
        left.hist(depths_mk[:, case], bins, histtype="stepfilled", color=colour(case), alpha=0.7)
        right.plot(depths_mk[:, case], ln_bayes[:, case], ms=3, mew=0, label=name, **marked(case))
    for panel, label in ((left, "Scans"), (right, _EVIDENCE)):
        panel.axvline(truth_mk, color="k", lw=0.8, label="the signal's depth")
        panel.set(xlabel="Depth [mK]", ylabel=label)
    right.axhline(DETECTED, color="k", lw=0.8, ls="--", label="a detection's bar")
    logarithmic(right, linear_within=10)
    left.locator_params(axis="y", integer=True)
    legend(figure, right, markerscale=2)
    return figure
