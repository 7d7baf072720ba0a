"""`apply` on the skies of ground_sky.py: coverage, and null tests on clean and on spoilt splits.

python benchmarks/ground_skies.py DATA RUN [--skies 40] [--ranks N]

RUN is trained first, if it is not yet.
"""

import argparse
import tempfile
from pathlib import Path

import healpy as hp
import numpy as np
from ground_sky import CHANNELS, HITS, GroundSky, table
from scipy.stats import kstest

from hpcsim import api

R = 0.01


def job(data, folder, labels, **changes):
    (folder / "channels.csv").write_text(table(data, labels))
    own = {
        "instrument": {"file": folder / "channels.csv"},
        "noise": {"hits": data / HITS, "sky_fraction": 0.1, "splits": 2},
        "evaluation": {"realizations": 10, "r": [R]},
    }
    return api.load_job("bmode-so", own | changes | {"training.estimators": ["robust"]})


def spoilers(sky, rng):
    """Each changes one split (2, pixel) of the channel named."""
    declination = np.degrees(np.arcsin(hp.pix2vec(sky.nside, np.arange(12 * sky.nside**2))[2]))
    stripes = 0.1 * np.sin(2 * np.pi * declination / 7)
    leak = sky.stokes(sky.gaussian(rng, np.full(sky.lmax + 1, 1e-5)) * [[1], [0]])
    return {
        "stripes of 0.1 µK in Q": ("BK15_150", lambda stokes: stokes + np.array([stripes, 0 * stripes])),
        "a gain 5% high": ("P353", lambda stokes: 1.05 * stokes),
        "false E modes": ("BK15_95", lambda stokes: stokes + leak),
    }


def applied(run, maps, **stated):
    return run.apply(maps, unit="uK_CMB", coordsys="C", polcconv="COSMO", **stated)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("run", type=Path)
    parser.add_argument("--skies", type=int, default=40)
    parser.add_argument("--ranks", type=int)
    options, rng = parser.parse_args(), np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as name:
        changes = {"sky.nside": 64, "sky.lmax": 95, "simulation.realizations": 2000}
        api.run_job(
            job(options.data.resolve(), Path(name), list(CHANNELS), **changes),
            options.run,
            ranks=options.ranks,
        )
    run, sky, found = (
        api.open_run(options.run),
        GroundSky(options.data, list(CHANNELS), ["d1", "s1", "a2"], R),
        [],
    )
    for _ in range(options.skies):
        maps, cl = sky.draw(rng)
        result = applied(run, maps)
        truth = result.bandpower_windows.values @ cl[result.multipole]
        inside = np.mean((result.cl_lo68 <= truth) & (truth <= result.cl_hi68)).item()
        found.append(result.assign(inside=inside, held=(result.r_lo95 < R) & (result.r_hi95 > R)))
    inside, held, estimate, sigma, overall, each = (
        np.array([result[name] for result in found])
        for name in ("inside", "held", "r_unbounded", "r_unbounded_sigma", "null_p_value", "null_tests")
    )
    print(f"coverage68 {inside.mean():.2f}; r is held in {held.sum()} of {len(held)}")
    print(f"r_unbounded {estimate.mean():.4f}, scatter {estimate.std():.4f}, stated {sigma.mean():.4f}")
    for test, values in zip(result.test.values, np.moveaxis(each, -1, 0), strict=True):
        print(
            f"{test}: {values.size} probabilities, uniform with p = {kstest(values.ravel(), 'uniform').pvalue:.2g}"
        )
    print(
        f"overall: uniform with p = {kstest(overall, 'uniform').pvalue:.2g}, and the lowest is {overall.min():.2g}"
    )
    for name, (label, spoil) in spoilers(sky, rng).items():
        result = applied(run, maps | {label: [maps[label][0], spoil(maps[label][1])]})
        print(f"{name}: p = {float(result.null_p_value):.1g}. {' '.join(result.cautions[:1])}")
