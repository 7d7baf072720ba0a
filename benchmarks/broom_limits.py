"""robust beside BROOM's needlet ILC, on a run's own test skies and with the same likelihood.

python benchmarks/broom_limits.py RUN [--skies 100] [--sky-fraction 1 0.6] [FOREGROUND]...

BROOM's noise is measured by passing a second realization through each sky's weights, and subtracted.
"""

import argparse
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
from known_noise import KnownNoise, cut_sky
from peers import broom_ilc, broom_needlets

from hpcsim.bmode.harmonics import per_mode, spectrum, to_complex
from hpcsim.bmode.inference.estimate import Estimate
from hpcsim.bmode.needlets import default_peaks
from hpcsim.bmode.report.scores import EstimatedCl, score, score_bands, score_fits
from hpcsim.bmode.sky.survey import purity
from hpcsim.bmode.sky.survey.footprint import NSIDE, latitude_cut
from hpcsim.bmode.transforms import transform
from hpcsim.studies import existing_run

NOISE_ERROR = 0.05  # of the subtracted level
SHOWN = ["r_upper95_fixed_lensing", "r_upper95", "r_median", "r_false_detection", "r_coverage95"]
SHOWN += ["bias_sigma", "coverage68", "lensing_median", "lensing_coverage95"]


def scores(read, truth, r):
    cl, sigma, bands = read("cl"), read("cl_sigma"), truth @ observatory.scales.band_averages.T
    found = score(EstimatedCl(cl, (cl - sigma, cl + sigma)), truth, np.zeros(1))
    return found | score_bands(read, bands) | score_fits(read, r, 1.0)


def cleaned_by_broom(skies, rows, view):
    """B harmonics (sky, the map or its noise, mode)."""
    rng, sigma, sphere = (
        np.random.default_rng(0),
        per_mode(np.sqrt(observatory.noise)),
        transform(nside, lmax),
    )
    pairs = [(skies.one(row, view)[0].b, sigma * rng.standard_normal(sigma.shape)) for row in rows]
    return sphere.analyze(np.array([clean(*to_complex(np.array(pair))) for pair in pairs]))


@cache
def band_limited_cut(fraction):
    """BROOM's map has no power above lmax, so none reaches the last bands from there."""
    cut = cut_sky(latitude_cut(fraction, NSIDE), lmax=lmax)
    cut.coupling = purity.coupling(cut.footprint.window, lmax)[:, : lmax - 1] / cut.boost[:, None]
    return cut


def through_the_likelihood(alm, fraction, r):
    coverage = band_limited_cut(fraction) if fraction < 1 else observatory.coverage
    pure = coverage.pure(alm)
    noise = spectrum(alm[:, 1]).mean(axis=0)
    if fraction < 1:  # BROOM's noise is lower away from the plane
        noise *= (
            spectrum(pure[:, 1])[:, coverage.scales.high].mean()
            / (coverage.coupling @ noise)[coverage.scales.high].mean()
        )
    estimator = KnownNoise(coverage, noise, NOISE_ERROR)
    rows = [
        one.summary(priors.theory.spectrum(r))
        | {"cl": one.spectrum.cl, "cl_sigma": one.spectrum.sigma, "refused": 0}
        for one in (Estimate(b, estimator(b), None, {}, priors) for b in pure[:, 0])
    ]
    return lambda name: np.array([row[name] for row in rows])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("foregrounds", nargs="*")
    parser.add_argument("--skies", type=int, default=100)
    parser.add_argument("--sky-fraction", type=float, nargs="+", default=[1, 0.6])
    parser.add_argument("--bias", type=float, default=0.01, help="BROOM's ilc_bias")
    options = parser.parse_intermixed_args()
    run = existing_run(options.run)
    observatory, skies = run.study.observatory, run.study.skies("evaluation", run.sims)
    lmax, nside = observatory.lmax, 2 * observatory.nside  # at which BROOM's transforms are exact
    clean = broom_ilc(
        observatory.instrument.frequency_ghz, nside, lmax, **broom_needlets(default_peaks(lmax), options.bias)
    )
    priors = skies.priors()
    table, names = {}, run.scored.groups["evaluation"].tables[0].variables
    stored = {key: run.scored.read("evaluation", key) for key in names}
    for name in options.foregrounds or skies.set.foregrounds:
        view = skies.set.foregrounds.index(name)
        for r in (0.0, 0.01):
            rows = np.flatnonzero(skies.read("r") == r)[: options.skies]
            truth, alm = (
                run.reduced.read("evaluation", "cl_true")[rows],
                cleaned_by_broom(skies, rows.tolist(), view),
            )
            table[name, r, "robust"] = scores(
                {key: values[rows, view] for key, values in stored.items()}.get, truth, r
            )
            for fraction in options.sky_fraction:
                table[name, r, f"BROOM, {fraction:.0%}"] = scores(
                    through_the_likelihood(alm, fraction, r), truth, r
                )
    print(pd.DataFrame(table).T[SHOWN].to_string(float_format="{:.3g}".format))
