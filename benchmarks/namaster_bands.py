"""Band powers of skies with a CMB alone, beside NaMaster's purified ones. It needs the package pymaster.

python benchmarks/namaster_bands.py DATA [--skies 100]

NaMaster gets each of several apodisations, and its lowest scatter in each band is shown.
"""

import argparse
from pathlib import Path

import healpy as hp
import numpy as np
import pandas as pd
import pymaster
from known_noise import KnownNoise, cut_sky
from outside_sky import camb_spectra

from hpcsim.bmode.inference.spectra.cleaned import Spectrum
from hpcsim.bmode.io import survey, windowing


def namaster(mask, edges, degrees):
    nside = hp.npix2nside(len(mask))
    window, lmax = pymaster.mask_apodization(mask, degrees, "C2"), 3 * nside - 1
    edges = np.array([*[2] * (edges[0] > 2), *edges, *range(edges[-1] + 20, lmax - 10, 20), lmax + 1])
    ell = np.arange(2, lmax + 1)
    bins = pymaster.NmtBin(
        bpws=np.searchsorted(edges, ell, "right") - 1, ells=ell, weights=2.0 * ell + 1, lmax=lmax
    )
    empty = pymaster.NmtField(window, None, spin=2, purify_b=True)
    workspace = pymaster.NmtWorkspace.from_fields(empty, empty, bins)

    def bands(stokes):
        field = pymaster.NmtField(window, stokes, purify_b=True, n_iter=0)
        return workspace.decouple_cell(pymaster.compute_coupled_cell(field, field))[3]

    return bands


def compare(name, coverage, mask, frame, apodisations, count):
    scales, rng, nside = coverage.scales, np.random.default_rng(0), hp.npix2nside(len(mask))
    spectra = camb_spectra(0.0, 2 * nside)
    theory, first = spectra[2, 2 : scales.lmax + 1], int(scales.lmin > 2)
    estimator, peers = (
        KnownNoise(coverage, 1e-6 * theory),
        [namaster(mask, scales.edges, d) for d in apodisations],
    )
    ell, m = hp.Alm.getlm(2 * nside)
    ours, theirs, leaks = [], [], []
    for _ in range(count):
        real, imaginary = rng.standard_normal((2, 2, len(ell)))
        e, b = np.where(m, (real + 1j * imaginary) / np.sqrt(2), real) * np.sqrt(spectra[1:3, ell])
        both, e_alone = (np.array(hp.alm2map_spin([e, own], nside, 2, 2 * nside)) for own in (b, 0 * b))
        found, leak = (
            Spectrum(estimator(windowing.harmonics(s, coverage, frame, 0)[1, 1]), theory)
            for s in (both, e_alone)
        )
        ours.append(found.bandpowers)
        leaks.append(leak.bandpowers)
        theirs.append([peer(both)[first:][: len(found.bandpowers)] for peer in peers])
    unit, best = found.band_windows @ theory, np.std(theirs, axis=0).argmin(axis=0)
    theirs = np.take_along_axis(np.array(theirs), best[None, None], axis=1)[:, 0]
    table = {
        "from": scales.edges[:-1],
        "leak": np.mean(leaks, axis=0) / unit,
        "mean": np.mean(ours, axis=0) / unit,
        "NaMaster's": theirs.mean(axis=0) / unit,
        "difference in its errors": np.mean(ours - theirs, axis=0) / theirs.std(axis=0),
        "scatter": np.std(ours, axis=0) / unit,
        "stated": np.sqrt(found.band_covariance(theory).diagonal()) / unit,
        "its scatter": theirs.std(axis=0) / unit,
        "at degrees": np.take(apodisations, best),
    }
    print(
        f"{name}, over lensing:\n{pd.DataFrame(table).to_string(float_format='{:.3f}'.format, index=False)}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--skies", type=int, default=100)
    options = parser.parse_args()
    planck, so = (
        options.data / "masks/planck_gal_binary_nside64.fits",
        options.data / "so_sat/norm_nHits_SA_35FOV.fits",
    )
    mask = hp.ud_grade(survey.read_mask(planck, "GAL070")[0], 128)
    compare(
        "GAL070", cut_sky(survey.kept_by_mask(planck, "GAL070", None)), mask, "G", [6.0, 12.0], options.skies
    )
    kept, hits = survey.read_hits(so, None, None, is_variance=None, sky_fraction=0.1)
    mask = 1.0 * (hp.ud_grade(hp.read_map(so), 128) > 0.02)  # with no noise, even weights are the best
    compare("SO's footprint", cut_sky(kept, lmin=30, lmax=159), mask, "C", [3.0, 6.0], options.skies)
