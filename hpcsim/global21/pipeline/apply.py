"""A model file alone, on a user's spectra."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from hpcsim.engine.errors import UserError
from hpcsim.engine.job import Document, check
from hpcsim.engine.parts import Source
from hpcsim.engine.streams import stream
from hpcsim.engine.training.model import Model, ModelTests
from hpcsim.engine.training.threads import one_thread
from hpcsim.global21.antenna import KnownAntenna
from hpcsim.global21.curves import Tabulated
from hpcsim.global21.inference.measurement import Measurement
from hpcsim.global21.inference.modes import signal_modes
from hpcsim.global21.inference.networks import MixtureNetwork
from hpcsim.global21.inference.stacking import Stack, stack
from hpcsim.global21.inference.verdict.evidence import Evidence
from hpcsim.global21.inference.verdict.family import Family
from hpcsim.global21.inference.verdict.summary import as_columns, brief
from hpcsim.global21.io.arrays import in_unit, spectra_of_arrays
from hpcsim.global21.io.days import LEAST_CHANNELS, Days, days_on_grid
from hpcsim.global21.io.spectrum import OPTIONS, Columns, Grid, Spectrum, read_spectra
from hpcsim.global21.pipeline.cases import job_antenna, job_experiment
from hpcsim.global21.pipeline.settings import Global21Job, SpectralJob

_SUB_BANDS = {"lower": (0, 0.8), "middle": (0.1, 0.9), "upper": (0.2, 1)}  # shares of the band
_LEAST_DAYS = 4  # for subsets of them


def stored_curves(arrays: Mapping[str, np.ndarray]) -> Tabulated | None:
    return Tabulated(arrays["curve_mhz"], arrays["curves_k"]) if "curves_k" in arrays else None


class Reader:
    """What applying either kind of model shares: files and arrays, sub-bands, and subsets of the days."""

    job: SpectralJob
    grid: Grid
    family: Family
    notes: Mapping[str, Any]
    tests: ModelTests

    def evidence(self, days: Days, rng: np.random.Generator) -> Evidence:
        raise NotImplementedError

    def result(self, days: Days, rng: np.random.Generator) -> xr.Dataset:
        raise NotImplementedError

    def shares(self, days: Days) -> np.ndarray:
        """Of each spectrum in the weight of its stack."""
        raise NotImplementedError

    def apply_files(self, files: Sequence[Path], options: Mapping[str, Any]) -> xr.Dataset:
        options = {name.replace("_", "-"): value for name, value in options.items()}
        if options.get("instrument", self.notes["instrument"]) != self.notes["instrument"]:
            raise UserError(
                f"This model is for the instrument {self.notes['instrument']}. Leave out --instrument."
            )
        if strays := sorted(set(options) - {"instrument", "band", *OPTIONS.values()}):
            raise UserError(f"--{strays[0]} does not apply to a 21-cm spectrum. Leave it out.")
        if not files or len({path.resolve() for path in files}) < len(files):
            raise UserError("Give one file of spectra or several, each once.")
        # The reader checks the units, where it can name the column that they belong to.
        given = Columns.model_construct(**{key: options.get(flag) for key, flag in OPTIONS.items()})
        spectra = [
            one for path in files for one in read_spectra(path, given=given, defaults=self.job.columns)
        ]
        return self._measure(spectra, options.get("band"))

    def apply(
        self,
        frequency_mhz: np.ndarray,
        temperature_k: np.ndarray,
        weights: np.ndarray | None = None,
        *,
        lst_hours: np.ndarray | None = None,
        band: Sequence[float] | None = None,
    ) -> xr.Dataset:
        spectra = spectra_of_arrays(frequency_mhz, temperature_k, weights, lst_hours)
        return self._measure(spectra, None if band is None else in_unit("band", band, "MHz").tolist())

    def _subsets(self, days: Days) -> Iterator[tuple[str, Days]]:
        low, high = days.frequency_mhz[days.weights.any(axis=0)][[0, -1]]
        for name, span in _SUB_BANDS.items():
            ends = low + (high - low) * np.array(span)
            yield f"{name} band, {ends[0]:.0f} to {ends[1]:.0f} MHz", days.within(ends)
        turns = days.turns
        if (count := turns.max() + 1) >= _LEAST_DAYS:
            shares = self.shares(days)
            halves = {
                ("earlier", "later"): turns < count / 2,
                ("odd", "even"): turns % 2 == 0,
                ("quieter", "noisier"): shares > np.median(shares),
            }
            for names, first in halves.items():
                for name, chosen in zip(names, (first, ~first), strict=True):
                    yield f"{name} {chosen.sum()} spectra", days.only(chosen)

    def _stability(self, days: Days) -> list[dict[str, Any]]:
        rows: list[dict[str, Any]] = []
        for number, (name, subset) in enumerate(self._subsets(days)):
            if subset.weights.any(axis=0).sum() >= LEAST_CHANNELS:
                evidence = self.evidence(subset, rng := stream(self.job.seed, "apply", "subset", number))
                rows.append({"name": name, **brief(evidence, evidence.draws(1000, rng).unit)})
        return rows

    def days(self, spectra: Sequence[Spectrum], band: Sequence[float] | None) -> Days:
        return days_on_grid(spectra, self.grid, band)

    def _measure(self, spectra: Sequence[Spectrum], band: Sequence[float] | None) -> xr.Dataset:
        days = self.days(spectra, band)
        with one_thread():
            result, subsets = (
                self.result(days, stream(self.job.seed, "apply", "posterior", 0)),
                self._stability(days),
            )
            shares = self.shares(days)
        ranges = ", ".join(
            f"{name} {low:g} to {high:g}"
            for name, (low, high) in self.family.experiment.signal_ranges.items()
        )
        used, rows = result.sizes["frequency"], max(len(one.lines) for one in spectra)
        unused = dict.fromkeys(name for one in spectra for name in one.unused)
        assumptions = [
            f"A signal has the model's shape, with flat priors: {ranges}. The verdict weighs it against the "
            "foregrounds, "
            "ripples and noises of the table of models. It does not show that a feature is cosmological.",
            *self.notes["assumptions"],
            *[
                f"{rows - used} of the {rows} channels are left out, as empty, of weight 0, or outside the band."
            ]
            * (used < rows),
            *[
                f"{len(shares)} of the {len(spectra)} spectra have data. Repeats are stacked, with weights "
                "from their scatter."
            ]
            * (len(spectra) > 1),
            *[f"The file's columns {', '.join(map(repr, unused))} are not used."] * bool(unused),
        ]
        low, high = float(result.depth_lo95), float(result.depth_hi95)
        odd = [
            str(row["name"])
            for row in subsets
            if not (row["depth_lo95"] <= high and low <= row["depth_hi95"])
        ]
        cautions = [f"The depth is not stable: it differs for the {'; '.join(odd)}."] * bool(odd)
        if self.tests.missed_grossly and result.verdict == "detected":
            result = result.assign(verdict="ambiguous")
        result = result.assign(as_columns(subsets, "subset") | {"spectrum_shares": ("day", shares)})
        return result.assign_attrs(
            source=days.source, assumptions=assumptions, cautions=result.cautions + cautions
        )


class Analyst(Reader):
    """Reads what `Global21Study.context` wrote."""

    def __init__(self, model: Model, sources: Mapping[str, Source]) -> None:
        arrays, self.notes, self.tests = model.context.arrays, model.context.notes, model.tests
        self.job = job = check(Global21Job, Document(Path("The model"), self.notes["job"]), sources=sources)
        self.grid = Grid(arrays["frequency_mhz"], arrays["weights"])
        used = self.grid.frequency_mhz[self.grid.used]
        antenna = (
            KnownAntenna(used, arrays["gain"])
            if "gain" in arrays
            else job_antenna(job, job.instrument.cases[0], used)
        )
        experiment = job_experiment(job, self.grid, antenna, stored_curves(arrays))
        self.family = Family(experiment, signal_modes(experiment))
        self.network = MixtureNetwork.of(model, experiment.target_count)

    @staticmethod
    def _stack(days: Days) -> Stack:
        return stack(days.frequency_mhz, days.spectra_k, days.weights)

    def _measurement(self, days: Days) -> Measurement:
        channels = np.flatnonzero((found := self._stack(days)).weights)
        weights = found.weights[channels]
        return Measurement(
            self.family, channels, found.spectrum_k[channels], weights / weights.mean(), source=days.source
        )

    def shares(self, days: Days) -> np.ndarray:
        return self._stack(days).shares

    def evidence(self, days: Days, rng: np.random.Generator) -> Evidence:
        return self._measurement(days).evidence(rng)

    def result(self, days: Days, rng: np.random.Generator) -> xr.Dataset:
        return self._measurement(days).result(self.network, rng)
