"""How much of an added CMB shows in robust's band powers.

    python benchmarks/response.py RUN [--skies 100]

Each test sky is measured with its B, with minus that, and with none. The two signs cancel the chance correlation with
the error, and the sky without takes away any bias that does not depend on the CMB. What is added is compared with the
band powers of the CMB alone, under the weights of the sky without it, which cancels cosmic variance.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np

from hpcsim.bmode.harmonics import Modes
from hpcsim.bmode.inference.robust import Robust
from hpcsim.bmode.inference.spectra.weighted import WeightedSpectrum
from hpcsim.studies import existing_run


def responses(robust, coverage, priors, batches):
    """In each band, and its error. `batches` has the CMB's pure B, and the observed skies that hold it."""
    added, expected, spectrum, low = [], [], WeightedSpectrum(coverage), coverage.low.weights

    def changed(sky, change):
        pure = Modes(sky.pure.b + change[:, None], sky.pure.e)
        return sky._replace(pure=pure, plain=pure if sky.plain is sky.pure else sky.plain)

    for cmb, sky in batches:
        plus, none, minus = (list(robust(changed(sky, -times * cmb), priors)) for times in range(3))
        alone, start = [], 0
        for maps in robust.cleaner(changed(sky, -cmb)):
            b, start = cmb[start : start + len(maps.b)], start + len(maps.b)
            own = {"b": b, "low": b[:, : low.shape[1]] @ low.T, "high": 0 * maps.high}
            alone += spectrum(maps._replace(**own, response=np.ones(len(b))))
        for one, empty, other, own in zip(plus, none, minus, alone, strict=True):
            added.append(
                (one.spectrum.bandpowers + other.spectrum.bandpowers) / 2 - empty.spectrum.bandpowers
            )
            both = (own, replace(own, low=0 * own.low, high=0 * own.high))
            expected.append(np.subtract(*(replace(empty, sky=data).spectrum.bandpowers for data in both)))
    shares = 1 + (np.array(added) - expected) / np.mean(expected, axis=0)
    return shares.mean(axis=0), shares.std(axis=0) / len(shares) ** 0.5


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run", type=Path)
    parser.add_argument("--skies", type=int, default=100)
    options = parser.parse_args()
    run = existing_run(options.run)
    observatory, skies = run.study.observatory, run.study.skies("evaluation", run.sims, with_e=True)
    robust = Robust(observatory, run.model("robust"), run.job.errors.calibration)
    batches = ((cmb, views[0]) for cmb, views in skies.seen(range(options.skies)))
    found = responses(robust, observatory.coverage, skies.priors(), batches)
    print(f"On {skies.set.foregrounds[0]}, at r = {skies.set.grid[0]}:")
    for start, mean, error in zip(observatory.scales.edges, *found, strict=False):
        print(f"  from ell = {start:3}: {mean:.3f} +- {error:.3f}")
