"""Skies as a user would make them: CAMB, healpy and pysm3 alone, with E modes and pixel noise.

Nothing here imports hpcsim.
"""

import camb
import healpy as hp
import numpy as np
import pysm3
import pysm3.units as u


def camb_spectra(r, lmax):
    """TT, EE, BB and TE (4, ell) in µK², lensed, for Planck 2018."""
    parameters = camb.set_params(
        H0=67.66, ombh2=0.02242, omch2=0.11933, ns=0.9665, As=2.105e-9, mnu=0.06, tau=0.0561,
        r=r, WantTensors=r > 0, lmax=2500, lens_potential_accuracy=1,
    )  # fmt: skip
    return camb.get_results(parameters).get_total_cls(lmax, CMB_unit="muK", raw_cl=True).T


class OutsideSky:
    """`channels` are rows of (GHz, FWHM in arcmin, depth in µK arcmin). `pixwin` is healpy's data folder."""

    def __init__(self, channels, presets, r, *, nside, pixwin, lmax=500):
        self.channels, self.nside, self.lmax, self.spectra = channels, nside, lmax, camb_spectra(r, lmax)
        pixel = hp.pixwin(nside, pol=True, lmax=lmax, datapath=str(pixwin))[1] if pixwin else 1
        ell = hp.Alm.getlm(lmax)[0]
        beams = [hp.gauss_beam(np.radians(fwhm / 60), lmax, pol=True)[:, 2] for _, fwhm, _ in channels]
        self.windows = [(beam * pixel)[ell] for beam in beams]
        self.sky = pysm3.Sky(nside=64, preset_strings=presets)
        self.with_new_foregrounds()

    def with_new_foregrounds(self):
        self.foregrounds = []
        for ghz in self.channels[:, 0] * u.GHz:
            emission = self.sky.get_emission(ghz).to(u.uK_CMB, equivalencies=u.cmb_equivalencies(ghz))
            alm = hp.map2alm(emission.value.astype(float), lmax=150, pol=True)[1:]
            self.foregrounds.append(np.array([hp.resize_alm(a, 150, 150, self.lmax, self.lmax) for a in alm]))
        return self

    def draw(self, rng):
        """Q and U (channel, 2, pixel) in µK_CMB, and the CMB's own BB from ell = 0."""
        ell, m = hp.Alm.getlm(self.lmax)
        real, imaginary = rng.standard_normal((2, 2, len(ell)))
        cmb = np.where(m, (real + 1j * imaginary) / np.sqrt(2), real) * np.sqrt(self.spectra[1:3, ell])
        maps = []
        for (_, _, depth), window, foreground in zip(
            self.channels, self.windows, self.foregrounds, strict=True
        ):
            stokes = np.array(hp.alm2map_spin(list((cmb + foreground) * window), self.nside, 2, self.lmax))
            maps.append(stokes + self.noise(rng, depth))
        return np.array(maps), hp.alm2cl(cmb[1])

    def noise(self, rng, depth):
        return rng.standard_normal((2, 12 * self.nside**2)) * depth / hp.nside2resol(self.nside, arcmin=True)


def write(path, stokes, ghz, *, unit="uK_CMB", nest=False, **cards):
    """An IQU file in float32, as healpy writes it."""
    maps = [np.zeros_like(stokes[0]), *(hp.reorder(stokes, r2n=True) if nest else stokes)]
    header = [("FREQ", ghz), *cards.items()]
    hp.write_map(
        path, maps, nest=nest, dtype=np.float32, column_units=unit, extra_header=header, overwrite=True
    )
    return path
