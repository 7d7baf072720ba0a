"""The baselines: plain healpy, and BROOM through its public calls. Nothing here imports hpcsim."""

import warnings
from dataclasses import dataclass
from types import SimpleNamespace

import healpy as hp
import numpy as np


@dataclass
class Setting:
    """One sky for all baselines. Spectra and windows run from ell = 0."""

    nside: int
    cl: np.ndarray  # BB, µK²
    window: np.ndarray
    depth_uk_arcmin: np.ndarray
    fwhm_arcmin: np.ndarray
    foreground: np.ndarray  # B maps (channel, pixel) under the window

    def __post_init__(self):
        self.lmax = len(self.cl) - 1
        beams = [hp.gauss_beam(np.radians(fwhm / 60), self.lmax, pol=True)[:, 2] for fwhm in self.fwhm_arcmin]
        self.noise_filters = self.window / np.array(beams)
        ell, m = hp.Alm.getlm(self.lmax)
        noise = np.radians(self.depth_uk_arcmin / 60)[:, None] * self.noise_filters
        self.sigma = np.vstack([np.sqrt(self.cl) * self.window, noise])[:, ell] / np.where(m, np.sqrt(2), 1)


def ilc_spectrum(setting, cmb, noise):
    maps = cmb + noise + setting.foreground
    weights = np.linalg.solve(maps @ maps.T, np.ones(len(maps)))
    cleaned = weights @ maps / weights.sum()
    return hp.anafast(cleaned, lmax=setting.lmax)[2:] / setting.window[2:] ** 2


def qu_noise_alm(rng, depth_uk_arcmin, nside, lmax, iterations=3):
    """The paper's noise: white Q and U pixels, turned into B harmonics."""
    sigma = np.radians(depth_uk_arcmin / 60) / np.sqrt(hp.nside2pixarea(nside))
    stokes = np.zeros((3, 12 * nside**2))
    stokes[1:] = sigma * rng.standard_normal(stokes[1:].shape)
    return hp.map2alm(stokes, lmax=lmax, pol=True, iter=iterations)[2]


def paper_recipe(setting, rng):
    """One realization as the paper describes it, with healpy's defaults."""
    nside, lmax = setting.nside, setting.lmax
    cmb = hp.synfast(setting.cl * setting.window**2, nside, lmax=lmax)
    noise = [
        hp.alm2map(hp.almxfl(qu_noise_alm(rng, depth, nside, lmax), window), nside)
        for depth, window in zip(setting.depth_uk_arcmin, setting.noise_filters, strict=True)
    ]
    return ilc_spectrum(setting, cmb, np.array(noise))


def draw_maps(setting, rng):
    alm = rng.standard_normal((len(setting.sigma), 2 * setting.sigma.shape[1])).view(complex) * setting.sigma
    return np.array(hp.alm2map(alm, setting.nside, pol=False))


def tuned_loop(setting, rng):
    """The same with the noise drawn as harmonics, and all maps made in one call."""
    maps = draw_maps(setting, rng)
    return ilc_spectrum(setting, maps[0], maps[1:])


def broom_ilc(ghz, nside, lmax, **run):
    """A function from healpy harmonics (channel, alm) to BROOM's cleaned map. `run` is its compsep entry.

    The input is at one resolution already and no pixel window is asked for, so BROOM does the ILC alone.
    """
    with warnings.catch_warnings(action="ignore"):
        import broom

    ones = [1.0] * len(ghz)
    settings = {
        "nside": nside,
        "lmax": lmax,
        "lmax_in": lmax,
        "data_type": "alms",
        "field_in": "B",
        "field_out": "B",
        "fwhm_out": 1e-3,
        "units": "uK_CMB",
        "instrument": {"frequency": list(ghz), "fwhm": [1e-3] * len(ghz), "depth_I": ones, "depth_P": ones},
        "bring_to_common_resolution": False,
        "pixel_window_in": False,
        "pixel_window_out": False,
        "save_compsep_products": False,
        "return_compsep_products": True,
        "compsep": [{"method": "ilc", "domain": "pixel", "component_out": "cmb"} | run],
    }
    config = broom.Configs(config=settings)

    def clean(alm, noise=None):
        """With `noise`, the map and what its weights make of that."""
        data = SimpleNamespace(total=alm.copy(), **({} if noise is None else {"noise": noise.copy()}))
        with warnings.catch_warnings(action="ignore"):
            found = broom.component_separation(config, data)
        return np.squeeze([getattr(found, name)[0] for name in vars(data)])

    return clean


def broom_needlets(peaks, bias):
    return {
        "domain": "needlet",
        "needlet_config": [{"needlet_windows": "cosine"}, {"ell_peaks": list(peaks)}],
        "ilc_bias": bias,
        "reduce_ilc_bias": False,
    }
