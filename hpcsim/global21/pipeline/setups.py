"""What a model file says of one antenna: how its spectra become a measurement."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from hpcsim.engine.errors import UserError
from hpcsim.engine.job import Document, check
from hpcsim.engine.parts import Source
from hpcsim.engine.training.model import Model
from hpcsim.global21.antenna import KnownAntenna
from hpcsim.global21.curves import Tabulated
from hpcsim.global21.inference.measurement import LearntScans, Measurement, of_scan, of_spectrum
from hpcsim.global21.inference.modes import signal_modes
from hpcsim.global21.inference.stacking import stack
from hpcsim.global21.io.days import LEAST_CHANNELS, Days, days_on_grid
from hpcsim.global21.io.spectrum import Grid, Spectrum
from hpcsim.global21.pipeline.cases import job_antenna, job_experiment, scan_experiment
from hpcsim.global21.pipeline.drift_settings import DriftJob
from hpcsim.global21.pipeline.settings import Global21Job
from hpcsim.global21.sky.drift import bin_centres

_OFF_CENTRE = 0.05  # of a bin: room for times that were rounded in print


class Setup:
    """Reads what a study's `context` wrote. A single spectrum has one bin, and a drift scan has the job's."""

    def __init__(self, model: Model, sources: Mapping[str, Source]) -> None:
        arrays, self.notes, self.tests = model.context.arrays, model.context.notes, model.tests
        self.grid = Grid(arrays["frequency_mhz"], arrays["weights"])
        document = Document(Path("The model"), self.notes["job"])
        used, self._learnt = self.grid.frequency_mhz[self.grid.used], None
        curves = Tabulated(arrays["curve_mhz"], arrays["curves_k"]) if "curves_k" in arrays else None
        self.job: DriftJob | Global21Job
        if "unit_k" in arrays:
            self.job = drift = check(DriftJob, document, sources=sources)
            self.bins, unit, state = drift.site.bins, arrays["unit_k"], model.state
            self.experiment = scan_experiment(drift, self.grid, drift.noise.level_mk, curves)
            modes = (np.exp(state["log_widths"])[:, None] * state["modes"]).reshape(-1, *unit.shape)
            self._learnt = LearntScans(
                used, state["mean"].reshape(unit.shape) * unit, modes * unit, unit, arrays["gain"]
            )
        else:
            self.job = job = check(Global21Job, document, sources=sources)
            antenna = (
                KnownAntenna(used, arrays["gain"])
                if "gain" in arrays
                else job_antenna(job, job.instrument.cases[0], used)
            )
            self.bins, self.experiment = 1, job_experiment(job, self.grid, antenna, curves)
            self._modes = signal_modes(self.experiment)

    def days(self, spectra: Sequence[Spectrum], band: Sequence[float] | None) -> Days:
        days = days_on_grid(spectra, self.grid, band)
        if not self._learnt:
            return days
        places = days.lst_hours * self.bins / 24 - 0.5
        if len(strays := days.lst_hours[~(abs(places - places.round()) < _OFF_CENTRE)]):
            centres = ", ".join(f"{hours:g}" for hours in bin_centres(self.bins)[:3])
            problem = "no sidereal time" if np.isnan(strays[0]) else f"the sidereal time {strays[0]:g} h"
            raise UserError(
                f"{days.source} has a spectrum with {problem}. Average over the run's {self.bins} bins, and give "
                f"their centres ({centres}, ... h) in a column lst."
            )
        days = replace(days, bins=places.round().astype(int) % self.bins)
        if not days.has_enough:
            raise UserError(
                f"{days.source} has no bin of sidereal time with data in {LEAST_CHANNELS} channels."
            )
        return days

    def stacked(self, days: Days) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The temperatures and the weights (bin, channel), and each spectrum's share in its bin."""
        spectra, weights = np.zeros((2, self.bins, len(days.frequency_mhz)))
        shares = np.zeros(len(days.bins))
        for own in np.unique(days.bins):
            rows = days.bins == own
            spectra[own], weights[own], shares[rows] = stack(
                days.frequency_mhz, days.spectra_k[rows], days.weights[rows]
            )
        weights[np.count_nonzero(weights, axis=1) < LEAST_CHANNELS] = 0
        return spectra, weights, shares

    def measurement(self, spectra_k: np.ndarray, weights: np.ndarray, source: str) -> Measurement:
        """Both are (bin, channel)."""
        if self._learnt:
            return of_scan(self._learnt, spectra_k, weights / self.experiment.weights, source)
        return of_spectrum(self.experiment, self._modes, spectra_k[0], weights[0], source)
