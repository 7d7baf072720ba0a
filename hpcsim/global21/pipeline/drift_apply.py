"""The model of drift scans, from its file alone, on a user's spectra."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import xarray as xr

from hpcsim.engine.errors import UserError
from hpcsim.engine.job import Document, check
from hpcsim.engine.parts import Source
from hpcsim.engine.training.model import Model
from hpcsim.global21.inference.drift import ScanEstimator
from hpcsim.global21.inference.modes import signal_modes
from hpcsim.global21.inference.stacking import stack
from hpcsim.global21.inference.verdict.evidence import Evidence
from hpcsim.global21.inference.verdict.family import Family
from hpcsim.global21.io.days import Days
from hpcsim.global21.io.spectrum import Grid, Spectrum
from hpcsim.global21.pipeline.apply import Reader, stored_curves
from hpcsim.global21.pipeline.cases import scan_experiment
from hpcsim.global21.pipeline.drift_settings import DriftJob
from hpcsim.global21.sky.drift import bin_centres

_OFF_CENTRE = 0.05  # of a bin: room for times that were rounded in print


class ScanAnalyst(Reader):
    """Reads what `DriftStudy.context` wrote."""

    def __init__(self, model: Model, sources: Mapping[str, Source]) -> None:
        arrays, self.notes, self.tests = model.context.arrays, model.context.notes, model.tests
        self.job = job = check(DriftJob, Document(Path("The model"), self.notes["job"]), sources=sources)
        self.grid, self._bins = Grid(arrays["frequency_mhz"], arrays["weights"]), job.site.bins
        experiment = scan_experiment(job, self.grid, job.noise.level_mk, stored_curves(arrays))
        self.family = Family(experiment, signal_modes(experiment))
        self.estimator = ScanEstimator(self.family, model, arrays["unit_k"], arrays["gain"])

    def days(self, spectra: Sequence[Spectrum], band: Sequence[float] | None) -> Days:
        days = super().days(spectra, band)
        places = days.lst_hours * self._bins / 24 - 0.5
        if len(strays := days.lst_hours[~(abs(places - places.round()) < _OFF_CENTRE)]):
            centres = ", ".join(f"{hours:g}" for hours in bin_centres(self._bins)[:3])
            problem = "no sidereal time" if np.isnan(strays[0]) else f"the sidereal time {strays[0]:g} h"
            raise UserError(
                f"{days.source} has a spectrum with {problem}. Average over the run's {self._bins} bins, and give "
                f"their centres ({centres}, ... h) in a column lst."
            )
        return replace(days, bins=places.round().astype(int) % self._bins)

    def _scan(self, days: Days) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The temperatures and the weights (bin, channel), and each spectrum's share in its bin."""
        (scan, weights), shares = np.zeros((2, self._bins, len(days.frequency_mhz))), np.zeros(len(days.bins))
        for own in np.unique(days.bins):
            rows = days.bins == own
            scan[own], relative, shares[rows], _ = stack(
                days.frequency_mhz, days.spectra_k[rows], days.weights[rows]
            )
            weights[own] = relative / np.sum(shares[rows] ** 2)
        return scan, weights / self.grid.weights[self.grid.used], shares

    def shares(self, days: Days) -> np.ndarray:
        return self._scan(days)[2]

    def evidence(self, days: Days, rng: np.random.Generator) -> Evidence:
        return self.estimator.evidence(*self._scan(days)[:2], rng, source=days.source)

    def result(self, days: Days, rng: np.random.Generator) -> xr.Dataset:
        return self.estimator.result(*self._scan(days)[:2], rng, source=days.source)
