"""From a job to its channels, and to its cases: each estimator with each instrument."""

from dataclasses import dataclass, replace

import numpy as np

from hpcsim.engine.errors import UserError
from hpcsim.global21.antenna import Antenna, measured_antenna, paper_antenna
from hpcsim.global21.experiment import Experiment, RadiometerNoise, Ranges, UniformNoise
from hpcsim.global21.reflection import read_reflection
from hpcsim.global21.settings import HIGHEST_MHZ, LOWEST_MHZ, MAX_CHANNELS, Global21Job
from hpcsim.global21.signal import SIGNALS
from hpcsim.global21.spectrum import Grid, normalised, read_spectrum

PAPER_ESTIMATORS = ("paper", "paper-line", "paper-line-no-signal")


@dataclass(frozen=True)
class Case:
    """One column of the stores. `other_hours` marks a test of the same network at another noise."""

    estimator: str
    instrument: str
    experiment: Experiment
    other_hours: float | None = None

    @property
    def model(self) -> str:
        return f"{self.estimator}-{self.instrument}"

    @property
    def label(self) -> str:
        return f"{self.model}-{self.other_hours:g}h" if self.other_hours else self.model

    @property
    def along_line(self) -> bool:
        return self.estimator.startswith("paper-line")

    @property
    def with_signal(self) -> bool:
        return not self.estimator.endswith("no-signal")


def job_grid(job: Global21Job) -> Grid:
    channels = job.channels
    if channels.file is None:
        weights = np.ones(channels.count)
        weights[channels.unused] = 0
        return Grid(np.linspace(channels.first_mhz, channels.last_mhz, channels.count), weights)
    spectrum = read_spectrum(channels.file.path, defaults=job.columns)
    used = spectrum.frequency_mhz[spectrum.weights > 0]
    if used[0] < LOWEST_MHZ or used[-1] > HIGHEST_MHZ or not 2 <= len(used) <= MAX_CHANNELS:
        raise UserError(
            f"{spectrum.path} has {len(used)} channels from {used[0]:g} to {used[-1]:g} MHz. A job takes "
            f"2 to {MAX_CHANNELS} between {LOWEST_MHZ:g} and {HIGHEST_MHZ:g} MHz: check the unit, or bin."
        )
    return Grid(spectrum.frequency_mhz, normalised(spectrum.weights))


def _antenna(job: Global21Job, instrument: str, frequency_mhz: np.ndarray) -> Antenna:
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
    return defaults | {name: (low, high) for name, (low, high) in chosen.items()}


def job_experiment(job: Global21Job, grid: Grid, instrument: str) -> Experiment:
    signal, foreground, frequency = (
        SIGNALS[job.signal.model],
        job.foreground.build(),
        grid.frequency_mhz[grid.used],
    )
    foreground_ranges = _ranges(foreground.ranges, job.foreground.ranges)
    if len(frequency) < (needed := 2 * (len(signal.ranges) + len(foreground_ranges) + 7)):
        raise UserError(
            f"The job uses {len(frequency)} channels, and its model needs {needed}. Give it more."
        )
    low, high = job.noise.level_mk
    uniform = job.noise.model == "uniform"
    return Experiment(
        frequency_mhz=frequency,
        weights=grid.weights[grid.used],
        signal=replace(signal, ranges=_ranges(signal.ranges, job.signal.ranges)),
        foreground=foreground,
        foreground_ranges=foreground_ranges,
        antenna=_antenna(job, instrument, frequency),
        noise=UniformNoise((low, high)) if uniform else RadiometerNoise(job.noise.hours, grid.width_mhz),
    )


def job_cases(job: Global21Job, grid: Grid) -> dict[str, list[Case]]:
    """By group. The group `evaluation` starts with the cases of `train`, in their order."""
    experiments = {instrument: job_experiment(job, grid, instrument) for instrument in job.instrument.cases}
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
