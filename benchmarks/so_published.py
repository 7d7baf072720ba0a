"""r from the Simons Observatory's published cross-spectra (Wolz et al. 2024), beside BBPower's fits to them.

    python benchmarks/so_published.py

The data are in $HPCSIM_TEST_DATA/so_published. They come with no covariance and no windows. So the windows are flat
in D_ell, the noise is SO's goal model with a level for each channel, and those levels and the sky fraction are
fitted to the scatter of the skies d0s0.
"""

import os
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

from hpcsim.bmode.inference.likelihood.cross import fit_spectra
from hpcsim.bmode.inference.likelihood.peak import Templates
from hpcsim.bmode.instrument import mission
from hpcsim.bmode.io.spectra.cosmomc import read_camb_bb
from hpcsim.bmode.sky.cross import CrossSpectra, as_pairs, bands_of, knox_covariance

FOLDER = Path(os.environ["HPCSIM_TEST_DATA"], "so_published")
GOAL = replace(mission("so-sat"), depth_uk_arcmin=np.array([35.3, 21.2, 2.6, 3.3, 6.3, 16.3]))
SPLITS = 4
SKIES = {"d0s0": 0, "d1s1": 0, "d10s5": 0, "r001_d0s0": 0.01}


def load(name):
    return as_pairs(np.load(FOLDER / f"dells_coadded_{name}.npz")["dl"])


def experiment():
    """The spectra of one sky, the templates, and the covariance as a function of the signal."""
    centres = np.load(FOLDER / "dells_coadded_d0s0.npz")["l"]
    ell = np.arange(2, int(centres[-1]) + 6)
    inside = abs(ell - centres[:, None]) < 5
    windows, modes = inside * ell * (ell + 1) / (2 * np.pi) / 10, inside @ (2 * ell + 1)
    lensing, both = (read_camb_bb(FOLDER / f"camb_lens_{name}_nico.dat", ell[-1]) for name in ("nobb", "r1"))
    skies, even = load("d0s0"), windows @ GOAL.noise_spectra(ell[-1]).T

    def covariance(logs, signal):
        noise = as_pairs((even * np.exp(logs[1:]))[:, None] * np.eye(len(GOAL)))
        return knox_covariance(signal, noise, np.exp(logs[0]) * modes, SPLITS)

    def misfit(logs):
        # All skies share one Galaxy, whose own sample variance is therefore not in their scatter.
        galaxy = skies.mean(axis=0) - (windows @ lensing)[:, None]
        own = knox_covariance(galaxy, 0 * galaxy, np.exp(logs[0]) * modes)
        variances = np.einsum("bpp->bp", covariance(logs, skies.mean(axis=0)) - own)
        return np.log(variances / skies.var(axis=0, ddof=1)).ravel()

    fitted = partial(covariance, least_squares(misfit, np.log([0.1, *np.ones(len(GOAL))]), loss="soft_l1").x)
    spectra = CrossSpectra(
        labels=GOAL.labels,
        bands=bands_of(GOAL),
        bandpowers=skies[0],
        windows=windows[:, None],
        covariance=fitted(skies.mean(axis=0)),
    )
    return spectra, Templates(lensing, both - lensing), fitted


def main():
    spectra, templates, covariance = experiment()
    print("sky        mean r  scatter  stated (1e-3)  bias/scatter  lensing  poor fits  detections  ms a sky")
    for name, truth in SKIES.items():
        start, rows = time.process_time(), []
        for sky in load(name):
            fit = fit_spectra(replace(spectra, bandpowers=sky), templates, covariance=covariance)
            rows.append([*fit.r_unbounded, fit.parameters["lensing"][0], not fit.is_good, fit.is_detected])
        (r, sigma, lensing, poor, detected), seconds = np.transpose(rows), time.process_time() - start
        scatter = r.std(ddof=1)
        print(
            f"{name:10}{1e3 * r.mean():7.2f}{1e3 * scatter:9.2f}{1e3 * sigma.mean():8.2f}"
            f"{(r.mean() - truth) / scatter:21.2f}{lensing.mean():9.3f}{poor.sum():11.0f}{detected.sum():12.0f}"
            f"{1e3 * seconds / len(r):10.1f}"
        )
    theirs = np.loadtxt(FOLDER / "params_cl_moments_d10s5.txt")[:, 2]
    print(
        f"BBPower with moments on d10s5: {1e3 * theirs.mean():.2f}, with a scatter of {1e3 * theirs.std(ddof=1):.2f}"
    )


if __name__ == "__main__":
    main()
