"""A model file alone, on a user's spectra. Further measurements may bring their own models, and share its signal."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from hpcsim.engine.errors import UserError
from hpcsim.engine.parts import Source
from hpcsim.engine.streams import stream
from hpcsim.engine.training.model import Model, read_lone_model
from hpcsim.engine.training.threads import one_thread
from hpcsim.global21.inference import summary
from hpcsim.global21.inference.family import Family
from hpcsim.global21.inference.fit import Fit, fit
from hpcsim.global21.inference.flaws import DEFAULT, PRIORS
from hpcsim.global21.inference.measurement import Measurement
from hpcsim.global21.io.arrays import in_unit, spectra_of_arrays
from hpcsim.global21.io.days import Days
from hpcsim.global21.io.manifest import Entry, read_manifest
from hpcsim.global21.io.spectrum import OPTIONS, Columns, Spectrum, read_spectra
from hpcsim.global21.pipeline.setups import Setup

EFFORT = 4  # of a result, which can afford more than its other priors, its subsets or a test set
_SUB_BANDS = {"lower": (0, 0.8), "middle": (0.1, 0.9), "upper": (0.2, 1)}  # shares of the band
_LEAST_DAYS = 4  # for subsets of them
_ARRAYS = ("frequency_mhz", "temperature_k", "weights", "lst_hours")


class _Given(NamedTuple):
    setup: Setup
    spectra: Sequence[Spectrum]
    days: Days

    def measured(self, days: Days | None = None) -> Measurement:
        return self.setup.measurement(*self.setup.stacked(days or self.days)[:2], self.days.source)

    def subsets(self, shares: np.ndarray) -> Iterator[tuple[str, Days]]:
        days = self.days
        low, high = days.frequency_mhz[days.weights.any(axis=0)][[0, -1]]
        for name, span in _SUB_BANDS.items():
            ends = low + (high - low) * np.array(span)
            yield f"{name} band, {ends[0]:.0f} to {ends[1]:.0f} MHz", days.within(ends)
        if (count := (turns := days.turns).max() + 1) >= _LEAST_DAYS:
            halves = {
                ("earlier", "later"): turns < count / 2,
                ("odd", "even"): turns % 2 == 0,
                ("quieter", "noisier"): shares > np.median(shares),
            }
            for names, first in halves.items():
                for name, chosen in zip(names, (first, ~first), strict=True):
                    yield f"{name} {chosen.sum()} spectra", days.only(chosen)

    @property
    def assumptions(self) -> list[str]:
        spectra, used = self.spectra, self.days.weights.any(axis=0).sum()
        rows = max(len(one.lines) for one in spectra)
        unused = dict.fromkeys(n for one in spectra for n in one.unused)
        left_out = (
            f"{rows - used} of the {rows} channels are left out, as empty, of weight 0, or outside the band."
        )
        stacked = (
            f"{len(self.days.bins)} of the {len(spectra)} spectra have data. They are of one antenna, and are stacked "
            "with weights from their noise; a manifest makes them separate measurements."
        )
        return [
            *self.setup.notes["assumptions"],
            *[left_out] * int(used < rows),
            *[stacked] * (len(spectra) > 1),
            *[f"The file's columns {', '.join(map(repr, unused))} are not used."] * bool(unused),
        ]


class Analyst:
    def __init__(self, model: Model, sources: Mapping[str, Source]) -> None:
        self.setup, self._sources = Setup(model, sources), sources
        self._families: dict[tuple[bytes, float], Family] = {}

    def family(self, measurements: Sequence[Measurement]) -> Family:
        experiment = self.setup.experiment
        own = experiment.frequency_mhz
        frequency = np.unique(np.concatenate([own, *(one.frequency_mhz for one in measurements)]))
        if self.setup.job.signal.model in ("free-form", "table") and np.ptp(frequency) > np.ptp(own):
            raise UserError(
                f"This model's signal is known only from {own[0]:g} to {own[-1]:g} MHz, and the measurements span "
                f"{frequency[0]:g} to {frequency[-1]:g}. Narrow their bands, or apply a model that has them all."
            )
        noise = 4.0 ** np.floor(np.log2(min(one.noise.of_mean_k for one in measurements)) / 2)
        if (key := (frequency.tobytes(), noise)) not in self._families:
            self._families[key] = Family(experiment, frequency, noise)
        return self._families[key]

    def fit(self, measurements: Sequence[Measurement], rng: np.random.Generator, **options: Any) -> Fit:
        """What `apply`, the reports and the benchmarks all call."""
        return fit(self.family(measurements), measurements, rng, **options)

    def _setup(self, path: Path | str | None) -> Setup:
        if path is None:
            return self.setup
        model = read_lone_model(Path(path).expanduser())
        if not model.study.startswith("global21") or "job" not in model.context.notes:
            raise UserError(
                f"{path} is no model for 21-cm spectra. Give one of global21-robust's kind, or of a drift scan."
            )
        return Setup(model, self._sources)

    def apply_files(self, files: Sequence[Path], options: Mapping[str, Any]) -> xr.Dataset:
        options = {name.replace("_", "-"): value for name, value in options.items()}
        instrument = self.setup.notes["instrument"]
        if options.get("instrument", instrument) != instrument:
            raise UserError(f"This model is for the instrument {instrument}. Leave out --instrument.")
        if strays := sorted(set(options) - {"instrument", "band", "manifest", *OPTIONS.values()}):
            raise UserError(f"--{strays[0]} does not apply to a 21-cm spectrum. Leave it out.")
        entries = {files[0].name: Entry(None, None, list(files))} if files else {}
        entries = read_manifest(options["manifest"]) if "manifest" in options else entries
        paths = [path.resolve() for entry in entries.values() for path in entry.files]
        if not paths or len(set(paths)) < len(paths):
            raise UserError("Give one file of spectra or several, each once.")
        if missing := [path for path in files if path.resolve() not in paths]:
            raise UserError(f"{missing[0]} has no row in the manifest. Add one, or leave the file out.")
        # The reader checks the units, where it can name the column that they belong to.
        columns = Columns.model_construct(**{key: options.get(flag) for key, flag in OPTIONS.items()})
        given = {}
        for name, entry in entries.items():
            setup = self._setup(entry.model)
            spectra = [
                one
                for path in entry.files
                for one in read_spectra(path, given=columns, defaults=setup.job.columns)
            ]
            given[name] = _Given(setup, spectra, setup.days(spectra, entry.band_mhz or options.get("band")))
        return self._measure(given)

    def apply(
        self,
        frequency_mhz: np.ndarray,
        temperature_k: np.ndarray,
        weights: np.ndarray | None = None,
        *,
        lst_hours: np.ndarray | None = None,
        band: Sequence[float] | None = None,
        others: Sequence[Mapping[str, Any]] = (),
    ) -> xr.Dataset:
        """Each of `others` is a further measurement, with these keywords, and with a `model` file if it has its own."""
        first, given = dict(zip(_ARRAYS, (frequency_mhz, temperature_k, weights, lst_hours), strict=True)), {}
        for number, own in enumerate([first | {"band": band}, *others], 1):
            if not set(_ARRAYS[:2]) <= set(own) <= {*_ARRAYS, "band", "model"}:
                raise UserError(
                    f"One of others has the keys {list(own)}. Give frequency_mhz and temperature_k, "
                    "and any of weights, lst_hours, band and model."
                )
            setup, spectra = self._setup(own.get("model")), spectra_of_arrays(*map(own.get, _ARRAYS))
            ends = None if own.get("band") is None else in_unit("band", own["band"], "MHz").tolist()
            given[f"measurement {number}"] = _Given(setup, spectra, setup.days(spectra, ends))
        return self._measure(given)

    def _measure(self, given: Mapping[str, _Given]) -> xr.Dataset:
        first, *others = given.values()
        rng = stream(self.setup.job.seed, "apply", "posterior", 0)
        with one_thread():
            measurements = [one.measured() for one in given.values()]
            shares = np.concatenate([one.setup.stacked(one.days)[2] for one in given.values()])
            fits = {
                name: self.fit(measurements, rng, prior=name, effort=EFFORT if name == DEFAULT else 2)
                for name in PRIORS
            }
            if others:
                parts = {
                    f"{name} alone": self.fit([one], rng, effort=2)
                    for name, one in zip(given, measurements, strict=True)
                }
            else:
                subsets = (pair for pair in first.subsets(shares) if pair[1].has_enough)
                parts = {name: self.fit([first.measured(days)], rng) for name, days in subsets}
            plain = measurements[0].plain if not others and first.setup is self.setup else None
            result = summary.result(fits, parts, list(given), plain, rng)
        ranges = ", ".join(
            f"{name} {low:g} to {high:g}" for name, (low, high) in self.setup.experiment.signal_ranges.items()
        )
        assumptions = [
            f"A signal has the model's shape, with flat priors: {ranges}. The verdict weighs it against smooth "
            "foregrounds and the instrument's flaws. It does not show that a feature is cosmological.",
            *(f"{name}: " * bool(others) + text for name, one in given.items() for text in one.assumptions),
        ]
        cautions = [
            f"The tests of {name}'s model: {one.setup.tests.summary}"
            for name, one in given.items()
            if one.setup is not self.setup and not one.setup.tests.passed
        ]
        if any(one.tests.missed_grossly for one in (self.setup, *(own.setup for own in given.values()))):
            for key in {"verdict", "model_verdict", "subset_verdict"} & set(result):
                result[key] = result[key].where(result[key] != "detected", "ambiguous")
        return result.assign(spectrum_shares=("day", shares)).assign_attrs(
            source=", ".join(given) if others else first.days.source,
            assumptions=assumptions,
            cautions=cautions + result.cautions,
        )
