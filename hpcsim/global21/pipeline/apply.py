"""The robust estimator, from its model file alone, on a user's spectrum."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from hpcsim.engine.errors import UserError
from hpcsim.engine.job import Document, check
from hpcsim.engine.parts import Source
from hpcsim.engine.streams import stream
from hpcsim.engine.training.model import Model
from hpcsim.global21.antenna import KnownAntenna
from hpcsim.global21.inference.measurement import measure
from hpcsim.global21.inference.modes import signal_modes
from hpcsim.global21.inference.networks import MixtureNetwork
from hpcsim.global21.io.spectrum import OPTIONS, Columns, Grid, Spectrum, on_grid, read_spectrum, spectrum_of
from hpcsim.global21.pipeline.cases import job_antenna, job_experiment
from hpcsim.global21.pipeline.settings import Global21Job


class Analyst:
    """Reads what `Global21Study.context` wrote."""

    def __init__(self, model: Model, sources: Mapping[str, Source]) -> None:
        arrays, self._notes = model.context.arrays, model.context.notes
        self.job = job = check(Global21Job, Document(Path("The model"), self._notes["job"]), sources=sources)
        self.grid = Grid(arrays["frequency_mhz"], arrays["weights"])
        used = self.grid.frequency_mhz[self.grid.used]
        antenna = (
            KnownAntenna(used, arrays["gain"])
            if "gain" in arrays
            else job_antenna(job, job.instrument.cases[0], used)
        )
        self.experiment = job_experiment(job, self.grid, antenna)
        self.modes = signal_modes(self.experiment)
        self.network = MixtureNetwork.of(model, self.experiment.target_count)

    def apply_files(self, files: Sequence[Path], options: Mapping[str, Any]) -> xr.Dataset:
        options = {name.replace("_", "-"): value for name, value in options.items()}
        if options.get("instrument", self._notes["instrument"]) != self._notes["instrument"]:
            raise UserError(
                f"This model is for the instrument {self._notes['instrument']}. Leave out --instrument."
            )
        if strays := sorted(set(options) - {"instrument", *OPTIONS.values()}):
            raise UserError(f"--{strays[0]} does not apply to a 21-cm spectrum. Leave it out.")
        if len(files) != 1:
            raise UserError(
                f"{len(files)} files were given, and the 21-cm study takes one spectrum. Apply each alone."
            )
        # The reader checks the units, where it can name the column that they belong to.
        chosen: dict[str, Any] = {key: options.get(flag) for key, flag in OPTIONS.items()}
        return self._measure(
            read_spectrum(files[0], given=Columns.model_construct(**chosen), defaults=self.job.columns)
        )

    def apply(
        self, frequency_mhz: np.ndarray, temperature_k: np.ndarray, weights: np.ndarray | None = None
    ) -> xr.Dataset:
        given: list[np.ndarray] = [
            np.ma.asarray(a, float).filled(np.nan)
            for a in (frequency_mhz, temperature_k, weights)
            if a is not None
        ]
        if given[0].ndim != 1 or any(array.shape != given[0].shape for array in given):
            raise UserError(
                f"The arrays have the shapes {[a.shape for a in given]}. Give each one value a channel."
            )
        return self._measure(spectrum_of(Path("the arrays"), np.arange(1, len(given[0]) + 1), *given))

    def _measure(self, spectrum: Spectrum) -> xr.Dataset:
        channels, spectrum_k, weights = on_grid(spectrum, self.grid)
        experiment, modes = self.experiment.on_channels(channels, weights), self.modes.on_channels(channels)
        rng = stream(self.job.seed, "apply", "posterior", 0)
        result = measure(spectrum_k, experiment, modes, self.network, rng, source=str(spectrum.path))
        ranges = ", ".join(
            f"{name} {low:g} to {high:g}" for name, (low, high) in experiment.signal_ranges.items()
        )
        used, rows = len(channels), len(spectrum.lines)
        left_out = f"{rows - used} of the {rows} channels are left out, as empty, of weight 0, or unused in the model."
        assumptions = [
            f"There is a signal of the model's shape, with flat priors: {ranges}. A good fit shows that the model "
            "can describe the spectrum, not that the feature is cosmological.",
            *self._notes["assumptions"],
            *[left_out] * (used < rows),
            *[f"The file's columns {', '.join(map(repr, spectrum.unused))} are not used."]
            * bool(spectrum.unused),
        ]
        return result.assign_attrs(source=spectrum.path.name, assumptions=assumptions)
