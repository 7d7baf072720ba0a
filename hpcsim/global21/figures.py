"""Figures of the reports and of `apply`."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from hpcsim.engine.lesson import Model
from hpcsim.global21.experiment import Experiment
from hpcsim.global21.scores import coverage

FREQUENCY = "Frequency (MHz)"
SIGNAL = "21-cm signal (mK)"
_MOST_POINTS = 1000


def panels(rows: int, columns: int, *, size: tuple[float, float] = (3.2, 2.8)) -> tuple[Figure, np.ndarray]:
    figure = Figure(figsize=(max(5.0, size[0] * columns), size[1] * rows + 0.3), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False)


def curves(
    frequency_mhz: np.ndarray, families: Mapping[str, np.ndarray], label: str, *, log: bool = False
) -> Figure:
    """A panel for each family of curves (curve, channel)."""
    figure, axes = panels(1, len(families), size=(2.6 if len(families) > 2 else 5, 3))
    for panel, (title, family) in zip(axes[0], families.items(), strict=True):
        panel.plot(frequency_mhz, family.T, color="C0", lw=0.7, alpha=min(1, 10 / len(family)))
        panel.set(title=title, xlabel=FREQUENCY, yscale="log" if log else "linear")
    axes[0, 0].set_ylabel(label)
    return figure


def losses(models: Mapping[str, Model], label: str, *, log: bool = False) -> Figure:
    figure, axes = panels(1, 1, size=(8, 3.4))
    for index, (name, model) in enumerate(models.items()):
        epochs = np.arange(1, len(model.train_loss) + 1)
        axes[0, 0].plot(epochs, model.train_loss, f"C{index}--", lw=0.8)
        axes[0, 0].plot(epochs, model.validation_loss, f"C{index}", label=name)
    axes[0, 0].set(xlabel="Epoch", ylabel=label, yscale="log" if log else "linear")
    axes[0, 0].legend()
    return figure


def recovery(names: Sequence[str], sets: Mapping[str, tuple[np.ndarray, np.ndarray]]) -> Figure:
    """Estimates against the truth, a panel for each parameter. `sets` holds (truth, estimates) by label."""
    figure, axes = panels(-(-len(names) // 4), 4, size=(2.7, 2.3))
    for column, (panel, name) in enumerate(zip(axes.flat, names, strict=False)):
        for label, (truth, estimates) in sets.items():
            points = truth[:_MOST_POINTS, column], estimates[:_MOST_POINTS, column]
            panel.plot(*points, ".", ms=2 if len(truth) > 300 else 4, label=label)
        ends = truth[:, column].min(), truth[:, column].max()
        panel.plot(ends, ends, "k--", lw=0.8)
        panel.set(xlabel=f"True {name}", ylabel="Estimate")
        panel.locator_params(nbins=3)
    for panel in axes.flat[len(names) :]:
        panel.set_visible(False)
    if len(sets) > 1:
        figure.legend(
            *axes[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=3, markerscale=3
        )
    return figure


def calibration(names: Sequence[str], ranks: Mapping[str, np.ndarray]) -> Figure:
    """How often each central interval holds the truth, less what it should."""
    figure, axes = panels(1, len(ranks), size=(2.6 if len(ranks) > 2 else 5, 3))
    levels = np.linspace(0, 1, 26)
    for panel, (title, values) in zip(axes[0], ranks.items(), strict=True):
        chance = 2 * np.sqrt(levels * (1 - levels) / len(values))
        panel.fill_between(levels, -chance, chance, color="0.88")
        for column, name in enumerate(names):
            panel.plot(
                levels, [coverage(values[:, column], level) - level for level in levels], lw=1, label=name
            )
        panel.sharey(axes[0, 0])
        panel.set(title=title, xlabel="Level of the interval")
    axes[0, 0].set_ylabel("Coverage − level")
    figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside right center")
    return figure


def signal_quantiles_k(experiment: Experiment, samples: np.ndarray) -> np.ndarray:
    """(5, channel): the 95% and 68% lower ends, the median, then the upper ends."""
    return np.quantile(experiment.signal_k(samples), [0.025, 0.16, 0.5, 0.84, 0.975], axis=0)


def _bands(panel: Axes, frequency_mhz: np.ndarray, quantiles_mk: np.ndarray) -> None:
    panel.fill_between(frequency_mhz, *quantiles_mk[[0, 4]], color="C0", alpha=0.2, lw=0, label="95%")
    panel.fill_between(frequency_mhz, *quantiles_mk[[1, 3]], color="C0", alpha=0.45, lw=0, label="68%")


def reconstructions(
    experiment: Experiment, examples: Mapping[str, tuple[np.ndarray, np.ndarray]], label: str
) -> Figure:
    """For each (reference parameters, samples): the signal with bands, and below, less the reference."""
    figure, axes = panels(2, len(examples), size=(3.4 if len(examples) > 1 else 8, 2.5))
    frequency = experiment.frequency_mhz
    for (top, bottom), (title, (reference, samples)) in zip(axes.T, examples.items(), strict=True):
        quantiles, curve = (
            1000 * signal_quantiles_k(experiment, samples),
            1000 * experiment.signal_k(reference),
        )
        _bands(top, frequency, quantiles)
        _bands(bottom, frequency, quantiles - curve)
        top.plot(frequency, curve, "k", lw=0.8, label=label)
        top.set_title(title)
        bottom.axhline(0, color="k", lw=0.8)
        bottom.set_xlabel(FREQUENCY)
    axes[0, 0].set_ylabel(SIGNAL)
    axes[1, 0].set_ylabel(f"Less the {label} (mK)")
    axes[0, 0].legend(fontsize="small")
    return figure


def corner(names: Sequence[str], samples: np.ndarray, reference: np.ndarray) -> Figure:
    """The joint posterior, pair by pair."""
    figure = Figure(figsize=(1.3 * len(names) + 1,) * 2)
    grid = figure.add_gridspec(len(names), len(names), hspace=0.08, wspace=0.08, top=0.98, right=0.98)
    for row, column in np.transpose(np.tril_indices(len(names))).tolist():
        panel = figure.add_subplot(grid[row, column])
        if row == column:
            panel.hist(samples[:, column], bins=25, histtype="stepfilled", alpha=0.6)
            panel.axvline(reference[column], color="C3", lw=1)
        else:
            panel.plot(*samples[:_MOST_POINTS, [column, row]].T, ".", ms=1.5, alpha=0.4)
            panel.plot(reference[column], reference[row], "+", color="C3", ms=9)
        bottom, left = row == len(names) - 1, column == 0 and row > 0
        panel.locator_params(nbins=3)
        panel.tick_params(labelsize=7, labelbottom=bottom, labelleft=left, left=row > column)
        panel.set(xlabel=names[column] if bottom else "", ylabel=names[row] if left else "")
    return figure


def residuals(
    frequency_mhz: np.ndarray, spectrum_k: np.ndarray, residual_k: np.ndarray, noise_k: np.ndarray
) -> Figure:
    figure, axes = panels(2, 1, size=(8, 2.5))
    axes[0, 0].plot(frequency_mhz, spectrum_k, ".", ms=3)
    axes[0, 0].set(ylabel="Spectrum (K)")
    axes[1, 0].fill_between(frequency_mhz, -1000 * noise_k, 1000 * noise_k, color="0.88", lw=0)
    axes[1, 0].plot(frequency_mhz, 1000 * residual_k, ".-", ms=3, lw=0.6)
    axes[1, 0].set(xlabel=FREQUENCY, ylabel="Residual (mK)")
    return figure
