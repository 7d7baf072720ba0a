"""From a job's settings to the objects of the forward model. Nothing is read or imported before it is needed."""

import importlib.metadata
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from hpcsim.bmode.harmonics import Modes, count_modes
from hpcsim.bmode.instrument import Instrument
from hpcsim.bmode.instrument.tables import MIN_CHANNELS, unused_columns
from hpcsim.bmode.pipeline.settings import BModeJob
from hpcsim.bmode.pipeline.shared_model import context_of, instrument_of
from hpcsim.bmode.pipeline.surveys import cut_sky
from hpcsim.bmode.sky.effects import Calibration
from hpcsim.bmode.sky.foregrounds import PySMSky, RandomGalaxy
from hpcsim.bmode.sky.noise import WhiteNoise
from hpcsim.bmode.sky.observatory import Observatory
from hpcsim.bmode.sky.observe import ForwardModel, Term
from hpcsim.bmode.sky.parts import Effect, Foreground, Noise
from hpcsim.bmode.sky.sets import SkySet
from hpcsim.bmode.theory import Theory, compute_tau_slope, compute_theory
from hpcsim.engine.arrays import Arrays, cached
from hpcsim.engine.errors import UserError
from hpcsim.engine.job import afresh, plain
from hpcsim.engine.parts import blaming
from hpcsim.engine.stored.constants import stored_or
from hpcsim.engine.streams import stream

ROBUST_FREQUENCIES = 4  # the CMB, dust, synchrotron, and one that shows the noise
CONSTRAINED_FREQUENCIES = 8  # the CMB, five moments, and two to spare


def _instrument(job: BModeJob) -> Instrument:
    settings = job.instrument
    if job.experiment:
        return instrument_of(context_of(job.experiment))
    if settings.stored:
        return Instrument.from_rows(settings.stored)
    table = settings.read()
    if unknown := [label for label in settings.drop if label not in table.labels]:
        raise UserError(f"instrument.drop names {unknown[0]!r}. The channels are: {', '.join(table.labels)}.")
    table = table.select([index for index, label in enumerate(table.labels) if label not in settings.drop])
    if "ell_knee" in settings.ignore:
        table = replace(table, ell_knee=0 * table.ell_knee, alpha_knee=0 * table.alpha_knee)
    needed = max(
        MIN_CHANNELS,
        ROBUST_FREQUENCIES * job.has_robust,
        CONSTRAINED_FREQUENCIES * ("constrained" in job.ilc.methods),
    )
    if (count := len(set(table.frequency_ghz))) < needed:
        raise UserError(
            f"The instrument has {count} frequencies. The ILC needs {MIN_CHANNELS}, "
            f"robust {ROBUST_FREQUENCIES}, and the constrained ILC {CONSTRAINED_FREQUENCIES}."
        )
    if settings.bandpass and not table.has_band.any():
        raise UserError(
            "instrument.bandpass needs bandwidths. Give an instrument.file with a column bandwidth_ghz."
        )
    return table if settings.bandpass else table.without_bands()


def _try_part(name: str, draw: Callable[..., Any], shape: tuple[int, ...], with_e: bool) -> Modes:
    """Stop unless `draw(rng, with_e)` keeps what parts.py asks of a part."""
    with blaming(f"The part {name}"):
        drawn, again = (draw(np.random.default_rng(0), flag) for flag in (with_e, False))
    if not isinstance(drawn, Modes):
        raise UserError(f"The part {name} gives a {type(drawn).__name__}. Return Modes(b=..., e=...).")
    for letter, field in {"b": drawn.b, "e": drawn.e if with_e else drawn.b}.items():
        if not isinstance(field, np.ndarray) or field.shape != shape or field.dtype.kind != "f":
            found = (
                f"{field.dtype} of the shape {field.shape}"
                if isinstance(field, np.ndarray)
                else repr(field)[:40]
            )
            raise UserError(
                f"The part {name} gives {letter} as {found}. Give real harmonics of the shape {shape}."
            )
        if not np.isfinite(field).all():
            raise UserError(f"The part {name} gives {letter} with NaN or infinite values.")
    if not np.allclose(drawn.b, again.b, rtol=1e-5, atol=0):
        raise UserError(
            f"The part {name} gives another B for the same rng, so its skies could not be made again. Take every "
            "random number from rng, and draw B before E."
        )
    return drawn


class Assembly:
    def __init__(self, job: BModeJob) -> None:
        self.job, sky, instrument = job, job.sky, _instrument(job)
        self.observatory = Observatory(
            instrument=instrument,
            nside=sky.nside,
            lmax=sky.lmax,
            beam_fwhm_deg=sky.beam_fwhm_deg,
            lmin=sky.lmin,
            splits=job.noise.splits,
            cut=partial(cut_sky, job, instrument) if job.is_cut else None,
        )
        self._foregrounds: dict[str, Foreground] = {"random": RandomGalaxy(), "synthetic": RandomGalaxy()}

    def _from_camb(self, name: str, compute: Callable[..., Arrays]) -> Arrays:
        cosmology, lmax = plain(self.job.cosmology), self.observatory.reach
        key = cosmology | {"lmax": lmax, "camb": importlib.metadata.version("camb")}
        return cached(name, key, partial(compute, lmax, **cosmology))

    @cached_property
    def theory(self) -> Theory:
        return Theory(**self._from_camb("spectra", lambda *a, **k: vars(compute_theory(*a, **k))))

    def theory_of_run(self) -> Theory:
        """As the run stored it, since another CAMB gives another. It has EE only if the job does."""
        terms = stored_or("theory", lambda: self.theory.terms)
        if not self.job.has_e:
            return Theory(terms)
        return Theory(terms, stored_or("theory_e", lambda: np.asarray(self.theory.e_terms)))

    @cached_property
    def tau_slope(self) -> np.ndarray:
        return self._from_camb("tau", lambda *a, **k: {"slope": compute_tau_slope(*a, **k)})["slope"]

    @cached_property
    def noise(self) -> Noise:
        part = self.job.parts.get(self.job.simulation.noise)
        return part.build("draw") if part else WhiteNoise()

    @cached_property
    def effects(self) -> dict[str, Effect]:
        names = self.job.simulation.effects
        return {name: self.job.parts[name].build("apply", {"calibration": Calibration}) for name in names}

    @property
    def needs_e(self) -> bool:
        """To make B."""
        return bool(self.job.has_hits) or any(
            getattr(effect, "needs_e", True) for effect in self.effects.values()
        )

    def foreground(self, name: str, sky_set: SkySet, draw: int = 0) -> Foreground:
        if name in self.job.parts and name not in self._foregrounds:
            from hpcsim.bmode.io.templates import MapFolder

            part, dropped = self.job.parts[name], tuple(self.job.instrument.drop)
            self._foregrounds[name] = (
                MapFolder(Path(part.folder), dropped)
                if part.folder
                else part.build("draw", {"galaxy": RandomGalaxy})
            )
        options = {
            "nside": self.job.sky.pysm_nside,
            "seed": sky_set.seed,
            "draws": sky_set.draws,
            "index": draw,
        }
        return self._foregrounds.get(name) or PySMSky(preset=name, **options)  # type: ignore[arg-type]

    def stand_in_for(self, presets: Iterable[str]) -> None:
        """Random Galaxies, which need no templates."""
        self._foregrounds |= dict.fromkeys(presets, RandomGalaxy())

    def terms(self, sky_set: SkySet, model: int) -> list[Term]:
        """What the set's foreground of this number is the sum of."""
        draw = model % sky_set.draws

        def rng(name: str) -> np.random.Generator:
            if name == "synthetic":  # a member of about median difficulty, the same for every seed
                return stream(0, "synthetic", "galaxy", 1 + draw)
            return stream(
                sky_set.seed, sky_set.name, "galaxy" if name == "random" else f"foreground {name}", draw
            )

        names = sky_set.foregrounds[model // sky_set.draws].split("+")
        return [(self.foreground(name, sky_set, draw), rng(name)) for name in names]

    def forward_model(
        self, sky_set: SkySet, theory: Theory, window: np.ndarray, *, with_e: bool
    ) -> ForwardModel:
        observatory = self.observatory

        def uneven(noise: Modes) -> Modes:
            return observatory.coverage.with_hits(noise, observatory.beams)

        return ForwardModel(
            instrument=self.observatory.instrument,
            window=window,
            theory=theory,
            set=sky_set,
            noise=self.noise,
            effects=self.effects,
            with_e=with_e,
            uneven=uneven if self.job.has_hits else None,
        )

    def try_parts(self, sets: list[SkySet]) -> None:
        """Run each class once, so that a mistake in it shows before any work starts."""
        instrument, lmax, with_e = (
            self.observatory.instrument,
            self.observatory.reach,
            self.job.has_e,
        )
        shape = (len(instrument), count_modes(lmax))
        if self.needs_e and not with_e:
            raise UserError("An effect needs E modes. Set simulation.e_modes = true.")
        if (name := self.job.simulation.noise) in self.job.parts:
            _try_part(
                name, lambda rng, e: self.noise.draw(rng, instrument, lmax, 2, with_e=e), (2, *shape), with_e
            )
        for name, effect in self.effects.items():
            sky = Modes(*np.random.default_rng(0).standard_normal((2, 2, *shape))).only(e=with_e)
            _try_part(name, partial(_apply_to_copy, effect, instrument, sky), (2, *shape), with_e)
        classes = {
            n: s for s in reversed(sets) for n in s.terms if n in self.job.parts and self.job.parts[n].code
        }
        varies = "random" in sets[0].terms
        for name, sky_set in classes.items():
            draw = partial(_draw_galaxy, self.foreground(name, sky_set), instrument, lmax)
            first = _try_part(name, draw, shape, with_e)
            varies |= sky_set is sets[0] and not np.array_equal(
                first.b, draw(np.random.default_rng(1), False).b
            )
        if self.job.has_robust and not varies:
            raise UserError(
                f"robust would learn simulation.foreground = {self.job.simulation.foreground!r} by heart, since "
                'every draw is the same. Take its randomness from rng, or set training.estimators to ["paper"].'
            )

    @property
    def unused_columns(self) -> list[str]:
        settings = self.job.instrument
        unknown = unused_columns(settings.file.path) if settings.file and not settings.stored else []
        return unknown + ["ell_knee"] * ("ell_knee" in settings.ignore)

    @property
    def reads_as_stored(self) -> bool:
        """Whether today's rules find in the table the channels that a stored run was made with."""
        try:
            return _instrument(afresh(self.job)).rows() == self.observatory.instrument.rows()
        except UserError:
            return False

    def _folder_assumptions(self) -> list[str]:
        return [
            f"The maps of {name} are Galactic and in the COSMO convention, unless they state otherwise."
            for name, part in self.job.parts.items()
            if part.folder
        ]

    @property
    def assumptions(self) -> list[str]:
        """What the simulations take for granted."""
        job, simulation, unused = self.job, self.job.simulation, self.unused_columns
        bands = (
            "a top-hat band"
            if self.observatory.instrument.bandwidth_ghz.any()
            else "a single frequency, whatever its bandwidth"
        )
        noise = f"that of the part {simulation.noise}" if simulation.noise in job.parts else "as in the table"
        errors, curves = job.errors, self.observatory.instrument.curves
        spread = "follows the hit map" if job.has_hits else "is even over the sky"
        measured = f" But these are as measured: {', '.join(curves)}." * bool(curves)
        flaws = [
            f"The noise {spread}, and is independent between channels and {noise}, within {errors.noise:.0%} "
            f"in amplitude, with any further 1/f knee up to ell = {errors.ell_knee:g}.",
            f"Gains are right to {errors.gain:.1%} rms by channel and {errors.common_gain:.1%} in common, and "
            f"angles to {errors.angle_deg:g} and {errors.common_angle_deg:g} degrees.",
        ]
        perfect = [
            f"The noise {spread}, and is {noise}, within {simulation.noise_scatter:.0%} in amplitude.",
            f"The lensing power is {job.sky.lensing:g} times the theory's, and tau is {job.cosmology.tau:g}.",
        ]
        effects = f", and the effects {', '.join(simulation.effects)}" * bool(simulation.effects)
        return [
            *[f"The Galaxy is like the training foreground, {simulation.foreground}."] * bool(job.networks),
            f"Each channel has a Gaussian beam and {bands}{effects}.{measured}",
            *(flaws if job.uses_robust or job.answers_with_parametric else perfect),
            *self._folder_assumptions(),
            *[f"The table's columns {', '.join(unused)} have no effect."] * bool(unused),
        ]


def _draw_galaxy(
    part: Foreground, instrument: Instrument, lmax: int, rng: np.random.Generator, with_e: bool
) -> Modes:
    return part.draw(rng, instrument, lmax, with_e=with_e)


def _apply_to_copy(
    effect: Effect, instrument: Instrument, sky: Modes, rng: np.random.Generator, _: bool
) -> Modes:
    return effect.apply(rng, instrument, sky.map(np.copy))
