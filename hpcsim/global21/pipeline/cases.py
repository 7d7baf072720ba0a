"""From a job to its channels, and to its cases: each estimator with each instrument."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from hpcsim.engine.errors import UserError
from hpcsim.engine.parts import Deferred, blaming
from hpcsim.global21.antenna import measured_antenna, paper_antenna
from hpcsim.global21.curves import FreeForm, Tabulated
from hpcsim.global21.foreground import FiveTerm
from hpcsim.global21.io.curves import read_curves
from hpcsim.global21.io.reflection import read_reflection
from hpcsim.global21.io.spectrum import Grid, normalised, read_spectra
from hpcsim.global21.pipeline.settings import HIGHEST_MHZ, LOWEST_MHZ, MAX_CHANNELS, Global21Job, SpectralJob
from hpcsim.global21.signal import SIGNALS
from hpcsim.global21.sky.cases import PAPER_ESTIMATORS, Case
from hpcsim.global21.sky.experiment import Experiment
from hpcsim.global21.sky.noise import RadiometerNoise, UniformNoise
from hpcsim.global21.sky.parts import Instrument, Ranges, Signal

_TRIAL_DRAWS, _TRIAL_CHANNELS = 50_000, 64  # which find a fault in 0.01% of a prior
_BAND_DRAWS, _LEAST_SEEN = 2000, 0.01  # of the prior's signals, the share that must peak within the band


def _own(job: SpectralJob, name: str, method: str) -> Any:
    """The user's part of this name, or None."""
    return Deferred(job.parts[name], method) if name in job.parts else None


def job_grid(job: SpectralJob) -> Grid:
    channels = job.channels
    if channels.file is None:
        weights = np.ones(channels.count)
        weights[channels.unused] = 0
        return Grid(np.linspace(channels.first_mhz, channels.last_mhz, channels.count), weights)
    spectrum, *others = read_spectra(channels.file.path, defaults=job.columns)
    if others:  # whose flags differ, so every channel that any has is used
        frequency = np.unique(
            np.concatenate([one.frequency_mhz[one.weights > 0] for one in (spectrum, *others)])
        )
        spectrum = replace(spectrum, frequency_mhz=frequency, weights=np.ones(len(frequency)))
    used = spectrum.frequency_mhz[spectrum.weights > 0]
    if used[0] < LOWEST_MHZ or used[-1] > HIGHEST_MHZ or not 2 <= len(used) <= MAX_CHANNELS:
        raise UserError(
            f"{spectrum.path} has {len(used)} channels from {used[0]:g} to {used[-1]:g} MHz. A job takes "
            f"2 to {MAX_CHANNELS} between {LOWEST_MHZ:g} and {HIGHEST_MHZ:g} MHz: check the unit, or bin."
        )
    return Grid(spectrum.frequency_mhz, normalised(spectrum.weights))


def job_antenna(job: Global21Job, instrument: str, frequency_mhz: np.ndarray) -> Instrument:
    if own := _own(job, instrument, "gain"):
        return own
    file = job.instrument.reflection_file
    if instrument != "measured" or file is None:
        return paper_antenna(instrument, frequency_mhz, variation=job.instrument.variation)
    measured, gamma = read_reflection(file.path, unit=job.instrument.reflection_unit)
    if measured[0] > frequency_mhz[0] + 1e-6 or measured[-1] < frequency_mhz[-1] - 1e-6:
        raise UserError(
            f"{file.path} covers {measured[0]:g} to {measured[-1]:g} MHz, but the channels span "
            f"{frequency_mhz[0]:g} to {frequency_mhz[-1]:g} MHz. Narrow them, or set "
            "instrument.reflection_unit."
        )
    return measured_antenna(measured, gamma, frequency_mhz)


def _ranges(defaults: Ranges, chosen: dict[str, list[float]]) -> Ranges:
    return dict(defaults) | {name: (low, high) for name, (low, high) in chosen.items()}


def _signal(job: SpectralJob, frequency_mhz: np.ndarray) -> Signal:
    settings = job.signal
    if settings.model == "free-form":
        return FreeForm(frequency_mhz[0], frequency_mhz[-1], settings.knots)
    if settings.model != "table":
        return _own(job, settings.model, "evaluate") or SIGNALS[settings.model]
    if settings.file is None:
        raise UserError('signal.model = "table" needs the curves. Give them as signal.file.')
    return Tabulated(*read_curves(settings.file.path, settings.unit, frequency_mhz))


def curve_arrays(experiment: Experiment) -> dict[str, np.ndarray]:
    """What a model file holds in place of signal.file."""
    signal = experiment.signal
    return (
        {"curve_mhz": signal.frequency_mhz, "curves_k": signal.curves_k}
        if isinstance(signal, Tabulated)
        else {}
    )


def without_files(values: dict[str, Any]) -> dict[str, Any]:
    """Of a job, for a model file."""
    return values | {"signal": {key: value for key, value in values["signal"].items() if key != "file"}}


def scan_experiment(
    job: SpectralJob, grid: Grid, level_mk: float, signal: Signal | None = None
) -> Experiment:
    """A drift scan's channels and signal. Its foreground and noise only say how fine the signal's modes are."""
    frequency = grid.frequency_mhz[grid.used]
    signal = signal or _signal(job, frequency)
    return Experiment(
        frequency_mhz=frequency,
        weights=grid.weights[grid.used],
        signal=signal,
        signal_ranges=_ranges(signal.ranges, job.signal.ranges),
        foreground=FiveTerm(),
        foreground_ranges=FiveTerm().ranges,
        antenna=paper_antenna("perfect", frequency),
        noise=UniformNoise((level_mk / 2, level_mk)),
    )


def job_experiment(
    job: Global21Job, grid: Grid, antenna: Instrument, signal: Signal | None = None
) -> Experiment:
    signal = signal or _signal(job, grid.frequency_mhz[grid.used])
    foreground = _own(job, job.foreground.model, "evaluate") or job.foreground.build()
    low, high = job.noise.level_mk
    noise = (
        UniformNoise((low, high))
        if job.noise.model == "uniform"
        else RadiometerNoise(job.noise.hours, grid.width_mhz)
    )
    experiment = Experiment(
        frequency_mhz=grid.frequency_mhz[grid.used],
        weights=grid.weights[grid.used],
        signal=signal,
        signal_ranges=_ranges(signal.ranges, job.signal.ranges),
        foreground=foreground,
        foreground_ranges=_ranges(foreground.ranges, job.foreground.ranges),
        antenna=antenna,
        noise=_own(job, job.noise.model, "sigma_k") or noise,
    )
    names = [name for part in (signal, experiment.noise, foreground, antenna) for name in part.ranges]
    if twice := [name for name in names if names.count(name) > 1]:
        raise UserError(f"Two parts have a parameter {twice[0]}. Rename it in the ranges of your own.")
    if (channels := grid.used.sum()) < (needed := 2 * (len(signal.ranges) + len(foreground.ranges) + 7)):
        raise UserError(f"The job uses {channels} channels, and its model needs {needed}. Give it more.")
    return experiment


def _trial(experiment: Experiment) -> tuple[Experiment, np.ndarray]:
    """The experiment on a few channels, and many draws from its prior."""
    channels = np.unique(np.linspace(0, len(experiment.frequency_mhz) - 1, _TRIAL_CHANNELS).astype(int))
    unit = np.random.default_rng(0).random((_TRIAL_DRAWS, len(experiment.names)))
    return experiment.on_channels(channels), experiment.from_unit(unit)


def try_parts(experiment: Experiment) -> None:
    """Run each part on a batch, so that a mistake in one shows before any work starts."""
    vectors = experiment.from_unit(np.random.default_rng(0).random((2, 3, len(experiment.names))))
    shape, count = (2, 3, len(experiment.frequency_mhz)), experiment.target_count
    parts: dict[str, Callable[[Experiment, np.ndarray], np.ndarray]] = {
        "signal": partial(Experiment.signal_k, dtype=np.float64),
        "foreground": lambda own, values: own.foreground_k(values[..., count:]),
        "instrument": lambda own, values: own.gain(values[..., count:]) * np.ones((*values.shape[:-1], 1)),
        "noise": lambda own, values: np.log(own.noise_k(values)),
    }
    coarse, draws = _trial(experiment)
    for name, evaluate in parts.items():
        with blaming(f"The {name}"), np.errstate(all="ignore"):
            batch, alone = (np.asarray(evaluate(experiment, own)) for own in (vectors, vectors[1, 2]))
        if (
            batch.shape != shape
            or alone.shape != shape[2:]
            or not np.allclose(batch[1, 2], alone, equal_nan=True)
        ):
            raise UserError(
                f"The {name} does not treat each model of a batch by itself. For parameters of the shape "
                f"(2, 3, 1) it should give {shape}, and for those of the shape (1,) it should give {shape[2:]}."
            )
        with blaming(f"The {name}"), np.errstate(all="ignore"):
            is_finite = np.isfinite(evaluate(coarse, draws)).all(axis=-1)
        if not is_finite.all():
            values = zip(experiment.names, draws[~is_finite][0], strict=True)
            raise UserError(
                f"The {name} is not finite{' and positive' * (name == 'noise')} in {(~is_finite).mean():.2%} of "
                f"the prior, as at {', '.join(f'{key} = {value:.4g}' for key, value in values)}. Mend it, or "
                "narrow its ranges."
            )


def refuse_signal_outside_band(experiment: Experiment) -> None:
    """A trough in the band would then be `not detected`, whatever its depth."""
    coarse, draws = _trial(experiment)
    curves = coarse.signal_k(draws[:_BAND_DRAWS])
    strongest = abs(curves).argmax(axis=1)
    # A step in emission, as reionization gives, is strongest at an end of any band.
    is_seen = (strongest % (curves.shape[1] - 1) > 0) | (curves.max(axis=1) > -curves.min(axis=1))
    if is_seen.mean() < _LEAST_SEEN:
        low, high = experiment.frequency_mhz[[0, -1]]
        raise UserError(
            f"The signal's prior lies outside the channels, {low:g} to {high:g} MHz: {1 - is_seen.mean():.0%} of "
            "its troughs are deepest at an end of them. Move it with signal.ranges, such as nu0."
        )


def job_cases(job: Global21Job, grid: Grid) -> dict[str, list[Case]]:
    """By group. The group `evaluation` starts with the cases of `train`, in their order."""
    experiments = {
        name: job_experiment(job, grid, job_antenna(job, name, grid.frequency_mhz[grid.used]))
        for name in job.instrument.cases
    }
    estimators = PAPER_ESTIMATORS if job.recipe == "paper" else ("robust",)
    train = [Case(estimator, *item) for estimator in estimators for item in experiments.items()]
    others = [
        replace(
            case,
            experiment=replace(case.experiment, noise=RadiometerNoise(hours, grid.width_mhz)),
            other_hours=hours,
        )
        for hours in sorted(set(job.evaluation.other_hours) - {job.noise.hours})
        for case in train
    ]
    return {"train": train, "evaluation": train + others}
