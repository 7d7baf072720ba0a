"""Validation Galaxies that training never sees: each kind lies outside the family's ranges in its own way."""

import numpy as np

from hpcsim.bmode.harmonics import Modes, per_mode
from hpcsim.bmode.sky.foregrounds import RandomGalaxy

ONE_DUST = {"dust_layers": (1, 1), "decorrelated_share": (0, 0), "dust_kelvin_scatter": (0, 0.01)}
KINDS = {
    # Even dust, under a synchrotron and an AME whose spectra vary on the largest scales
    "red": ONE_DUST
    | {
        "dust_beta_scatter": (0, 0.01),
        "synchrotron_slope": (-3.6, -3.0),
        "synchrotron_index_scatter": (0.04, 0.15),
        "synchrotron_variation_slope": (-4.5, -3.5),
        "ame_amplitude": (10, 40),
        "ame_variation_slope": (-4, -3),
    },
    # A dust index that varies from pixel to pixel
    "white": ONE_DUST | {"dust_beta_scatter": (0.15, 0.4), "dust_variation_slope": (0, 1)},
    "clumpy": {
        "clumps": (0.7, 1.0),
        "dust_thickness_deg": (1, 2),
        "dust_contrast": (80, 200),
        "dust_slope": (-3.3, -2.9),
    },
    "layered": {
        "dust_layers": (4, 4),
        "dust_alignment": (0, 0.3),
        "dust_beta": (1.2, 2.0),
        "dust_kelvin": (12, 27),
        "dust_beta_scatter": (0, 0.1),
    },
    "even": ONE_DUST
    | dict.fromkeys(["dust_beta_scatter", "synchrotron_index_scatter", "ame_peak_scatter"], (0, 0.01)),
}


def skies(observatory, theory, galaxies, realizations):
    """Each Galaxy's kind, and its skies with r = 0 and the table's noise."""
    rng, instrument, reach = np.random.default_rng(7), observatory.instrument, observatory.reach

    def gaussian(cl):
        sigma = per_mode(np.sqrt(np.atleast_2d(cl)))
        return sigma * rng.standard_normal((realizations, *sigma.shape))

    for kind, ranges in KINDS.items():
        for _ in range(galaxies):
            galaxy = RandomGalaxy(**ranges).draw(rng, instrument, reach, with_e=True)
            b, e = (
                own + gaussian(cl) + gaussian(instrument.noise_spectra(reach))
                for own, cl in zip(galaxy, (theory.spectrum(0), theory.e_spectrum(0)), strict=True)
            )
            yield kind, observatory.see(Modes(b, e))
