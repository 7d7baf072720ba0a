"""What a job observes with: its instrument, its resolution and its mask."""

from functools import cached_property

import numpy as np

from hpcsim.bmode import instrument
from hpcsim.bmode.harmonics import LMIN, multipoles, per_mode
from hpcsim.bmode.instrument import MIN_CHANNELS, Instrument, mission, read_instrument
from hpcsim.bmode.mask import MIN_SKY_FRACTION, apodise, latitude_cut
from hpcsim.bmode.settings import BModeJob
from hpcsim.bmode.transforms import Transform, transform
from hpcsim.bmode.windows import gaussian_beam, pixel_window
from hpcsim.engine.errors import UserError

MIN_FREQUENCIES = 8  # where moments are nulled: the CMB, five moments, and two to spare


def _instrument(job: BModeJob) -> Instrument:
    settings = job.instrument
    table = read_instrument(settings.file.path) if settings.file else mission(settings.name or "echo")
    if unknown := [label for label in settings.drop if label not in table.labels]:
        raise UserError(f"instrument.drop names {unknown[0]!r}. The channels are: {', '.join(table.labels)}.")
    table = table.select([index for index, label in enumerate(table.labels) if label not in settings.drop])
    needed = MIN_FREQUENCIES if job.has_robust or "constrained" in job.ilc.methods else MIN_CHANNELS
    if (count := len(set(table.frequency_ghz))) < needed:
        raise UserError(
            f"The instrument has {count} frequencies. The ILC needs {MIN_CHANNELS}, "
            f"and robust and the constrained ILC need {MIN_FREQUENCIES}."
        )
    if settings.bandpass and not table.bandwidth_ghz.any():
        raise UserError(
            "instrument.bandpass needs bandwidths. Give an instrument.file with a column bandwidth_ghz."
        )
    return table if settings.bandpass else table.without_bands()


class Observatory:
    def __init__(self, job: BModeJob) -> None:
        self.job, self.instrument = job, _instrument(job)
        self.nside, self.lmax, self.ell = job.sky.nside, job.sky.lmax, multipoles(job.sky.lmax)
        self.is_masked = job.mask.file is not None or job.mask.sky_fraction < 1
        self.noise = self.instrument.noise_spectra(self.lmax)

    @property
    def unused_columns(self) -> list[str]:
        file = self.job.instrument.file
        return instrument.unused_columns(file.path) if file else []

    @property
    def assumptions(self) -> list[str]:
        """What the simulations take for granted."""
        job, unused = self.job, self.unused_columns
        bands = "a top-hat band" if job.instrument.bandpass else "a single frequency, whatever its bandwidth"
        scatter = job.simulation.noise_scatter
        return [
            f"Each channel has {bands}, a Gaussian beam, and no error of gain or angle.",
            f"The noise is white and even, and within {scatter:.0%} of the instrument's table.",
            f"The lensing power is {job.sky.lensing:g} times the theory's, and tau is {job.cosmology.tau:g}.",
            *[f"The table's columns {', '.join(unused)} have no effect."] * bool(unused),
        ]

    @property
    def sphere(self) -> Transform:
        return transform(self.nside, self.lmax)

    @cached_property
    def window(self) -> np.ndarray:
        """Beam times pixel window, from ell = 0."""
        return gaussian_beam(60 * self.job.sky.beam_fwhm_deg, self.lmax) * pixel_window(self.nside, self.lmax)

    @cached_property
    def mode_window(self) -> np.ndarray:
        return per_mode(self.window[LMIN:])

    @cached_property
    def mask_weights(self) -> np.ndarray:
        """The apodised mask, which is 1 everywhere for the full sky."""
        settings = self.job.mask
        if not self.is_masked:
            return np.ones(12 * self.nside**2)
        if settings.file is None:
            return apodise(latitude_cut(settings.sky_fraction, self.nside))
        from hpcsim.bmode.fits import read_mask

        kept = read_mask(settings.file.path, self.nside, settings.column)
        if kept.mean() < MIN_SKY_FRACTION:
            raise UserError(
                f"{settings.file.path} keeps {kept.mean():.0%} of the sky, and {MIN_SKY_FRACTION:.0%} is needed. "
                "A mask is 1 where the sky is used."
            )
        return apodise(kept)
