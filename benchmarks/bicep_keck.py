"""`hpcsim fit` on BICEP/Keck's BK15 release, against Cobaya's likelihood and its MCMC.

    python benchmarks/bicep_keck.py [--steps 5000]

The data are in $HPCSIM_TEST_DATA/bk15. Cobaya gets the CMB from the same two templates, so it never waits for CAMB,
and starts at the peak with hpcsim's covariance as its proposal, so it needs no burn-in.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

import numpy as np
from cobaya.input import update_info
from cobaya.model import get_model
from cobaya.run import run
from cobaya.theory import Theory

from hpcsim import api

NAMES = {
    "r": "r",
    "A_dust": "BBdust",
    "alpha_dust": "BBalphadust",
    "beta_dust": "BBbetadust",
    "A_sync": "BBsync",
    "alpha_sync": "BBalphasync",
    "beta_sync": "BBbetasync",
    "epsilon": "BBdustsynccorr",
}


def settings(folder, **changes):
    templates = [str(folder / f"BK15r{r}.dat") for r in (0, 1)]
    return {"foregrounds": "power-law", "lensing": 1, "templates": templates} | changes


def template_theory(folder):
    lensing, both = (np.append(0, np.loadtxt(folder / f"BK15r{r}.dat")[:, 3]) for r in (0, 1))
    ell = np.arange(len(lensing)).clip(1)

    class Templates(Theory):
        params = {"r": None}

        def calculate(self, state, want_derived=True, **values):
            state["dl"] = lensing + values["r"] * (both - lensing)

        def get_Cl(self, ell_factor=False, units=None):
            return {"bb": self.current_state["dl"] * (1 if ell_factor else 2 * np.pi / (ell * (ell + 1)))}

    return {"templates": {"external": Templates}}


def peer(folder, packages, **params):
    """Cobaya's input, with the priors of BK15.ini. The data are linked into `packages`, where it looks for them."""
    (packages / "data").mkdir(exist_ok=True)
    if not (link := packages / "data/bicep_keck_2018").exists():
        link.symlink_to(folder)
    lines = (folder / "BK15_BB.dataset").read_text().splitlines()
    maps = [
        name for line in lines if line.startswith("map_names") for name in line.split() if name.endswith("_B")
    ]
    likelihood = {"path": str(folder), "dataset_file": str(folder / "BK15_BB.dataset")}
    beta = {"dist": "truncnorm", "a": -5, "b": 5, "loc": 1.59, "scale": 0.11}
    return {
        "likelihood": {"bicep_keck_2018": likelihood | {"dataset_params": {"maps_use": maps}}},
        "theory": template_theory(folder),
        "params": {"r": {"prior": {"min": 0, "max": 0.5}}, "BBbetadust": {"prior": beta}} | params,
        "packages_path": str(packages),
        "debug": 40,
    }


def chi_squares(folder, packages, count=20):
    """(ours and Cobaya's, point), at points near the peak, of which every other has dust that decorrelates."""
    own = {"file": str(folder / "BK15_BB.dataset")}
    own["settings"] = settings(folder, priors={"delta_dust": {"low": 0.5, "high": 1.5}})
    theirs = peer(folder, packages, delta_dust={"prior": {"min": 0.5, "max": 1.5}})
    ours = theirs | {"likelihood": {"hpcsim.bmode.pipeline.cobaya.CrossSpectra": own}}
    models = get_model(ours | {"params": {"r": theirs["params"]["r"]}}), get_model(theirs)
    low, high = [0, 3, -1, 1.4, 0, -1, -3.6, -1], [0.1, 7, 0, 1.8, 4, 0, -2.6, 1]
    rng, found = np.random.default_rng(0), []
    for index in range(count):
        point, delta = rng.uniform(low, high), rng.uniform(0.9, 1.02) if index % 2 else 1.0
        points = [dict(zip(names, point, strict=True), delta_dust=delta) for names in (NAMES, NAMES.values())]
        found.append(
            [-2 * model.loglike(one, return_derived=False) for model, one in zip(models, points, strict=True)]
        )
    return np.transpose(found)


def timed(function):
    start = time.process_time()
    return function(), time.process_time() - start


def main(packages):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=5000, help="accepted steps of Cobaya's chain")
    steps, folder = parser.parse_args().steps, Path(os.environ["HPCSIM_TEST_DATA"], "bk15").resolve()
    ours, theirs = chi_squares(folder, packages)
    print(
        f"chi-square, {ours.min():.0f} to {ours.max():.0f}: differs by at most {abs(ours - theirs).max():.2g}"
    )
    for model in ("moments", "power-law"):
        changes = {"foregrounds": model, "lensing": 1 if model == "power-law" else "free"}
        result, seconds = timed(
            lambda own=changes: api.fit(folder / "BK15_BB.dataset", settings(folder, **own))
        )
        limits = f"r < {result.r_upper95:.4f}, or {result.r_fixed_lensing_upper95:.4f} with lensing 1"
        print(
            f"{model}: {limits}; p = {result.p_value:.2f}; {result.effective_samples:.0f} samples in {seconds:.1f} s"
        )
        print(result.parameters.to_pandas().round(3), flush=True)
    info = update_info(peer(folder, packages))
    for name, their_name in NAMES.items():
        start = float(result.parameters.sel(parameter=name, statistic="median"))
        info["params"][their_name]["ref"] = start
    covariance = np.cov(result.samples.values.T, aweights=result.sample_weights.values)
    mcmc = {"covmat": covariance, "covmat_params": list(NAMES.values()), "learn_proposal": False}
    mcmc |= {
        "max_samples": steps,
        "Rminus1_stop": 0,
        "seed": 0,
        "measure_speeds": False,
        "oversample_power": 0,
    }
    (_, sampler), their_seconds = timed(lambda: run(info | {"sampler": {"mcmc": mcmc}}))
    chain = sampler.samples(to_getdist=True)
    effective = np.median([chain.getEffectiveSamples(chain.index[name]) for name in NAMES.values()])
    print(
        f"Cobaya: r < {chain.confidence('r', 0.05, upper=True):.4f}; {effective:.0f} samples in {their_seconds:.0f} s"
    )
    ratio = their_seconds / effective / (seconds / float(result.effective_samples))
    print(f"For each effective sample, Cobaya takes {ratio:.0f} times as long")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
