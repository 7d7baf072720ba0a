"""The verdict of `apply` on mocks, on two antennas, beside nautilus and on EDGES; and what the networks buy.

python benchmarks/verdicts.py DATA RUN PART [CASE]... [--mk 20] [--mocks 200] [--seed 1]

RUN is one of global21-edges, or of drift_edges.py for scans. The mocks are those of edges_mocks.py.
Designs are chosen on seed 0, and the docs' figures are of seed 1.
"""

import argparse
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from edges_mocks import (
    DEPTH,
    FLAWS,
    FOREGROUND,
    TROUGH,
    UNSEEN_FLAWS,
    Scans,
    X,
    noise,
    released,
    sinusoid_fit,
    through_the_beam,
)

from hpcsim import api
from hpcsim.engine.training.model import read_model
from hpcsim.engine.training.threads import one_thread
from hpcsim.global21.inference.likelihood import compress
from hpcsim.global21.inference.networks import MixtureNetwork
from hpcsim.global21.inference.posterior import Effort, infer_posterior
from hpcsim.global21.inference.summary import agreement
from hpcsim.global21.io.spectrum import read_spectra
from hpcsim.global21.pipeline.apply import EFFORT, Analyst
from hpcsim.global21.report.scores import Summary
from hpcsim.studies import existing_run

ASKEW = (1, 0.3), (-1, 0.3), (0.5, -0.3), (0, 0)  # the turn and the tilt of each beam, in degrees
CORRELATED = {"lag-0.42": 0.42, "lag-0.8": 0.8}


class Mocks:
    """A case gives a spectrum or a scan (bin, channel) with no signal, and the trough that it would see."""

    def __init__(self, data, mk, *, is_scan=False, map_mhz=408):
        sinusoid, beam, self.mk = sinusoid_fit(data), through_the_beam(data), mk
        self.beams = [Scans(data, map_mhz=map_mhz, turn_deg=a, tilt_deg=b) for a, b in ASKEW if is_scan]
        self.flaws = FLAWS | dict.fromkeys(CORRELATED, FLAWS["none"])
        # A scan is through the beam already. It gets only what five terms leave of the fit with a sinusoid.
        if is_scan:
            five = X[:, None] ** -2.5 * np.log(X[:, None]) ** np.arange(5)
            self.flaws["sinusoid"] = lambda *_: sinusoid - five @ np.linalg.lstsq(five, sinusoid)[0]
        else:
            self.flaws["sinusoid"] = lambda *_: sinusoid - FOREGROUND
            self.flaws["beam"] = lambda rng, _: rng.choice(beam) - FOREGROUND

    def draw(self, name, rng):
        if self.beams:
            sky, passing = self.beams[rng.integers(len(self.beams))].draw(rng, 0)
            shape = np.sqrt(len(sky)) * sky / sky[:, 61].mean()
        else:  # the noise is even, or follows the sky
            sky, passing, shape = FOREGROUND[None], 1, X ** rng.choice([0, -2.5])
        errors = shape * np.array([noise(rng, self.mk, CORRELATED.get(name, 0)) for _ in sky])
        return sky + (self.flaws | UNSEEN_FLAWS)[name](rng, sky) + errors, TROUGH * passing


def measured(analyst, spectra):
    return analyst.setup.measurement(spectra, np.ones(spectra.shape), "A mock")


def _streams(options, name):
    return (np.random.default_rng([options.seed, number, *name.encode()]) for number in range(options.mocks))


def _source(analyst, options):
    return Mocks(options.data, options.mk, is_scan=analyst.setup.bins > 1, map_mhz=options.map)


def _depths(fits):
    """The rms and the mean error of the depth's posterior mean, and the share of 95% intervals that hold it."""
    depths = np.array([fit.family.depth_k(fit.unit) for fit in fits])
    errors, ranks = 1000 * (depths.mean(axis=1) - DEPTH), np.mean(depths < DEPTH, axis=1)
    return (
        f"{np.mean([fit.verdict == 'detected' for fit in fits]):.1%} detected, "
        f"{np.mean(abs(ranks - 0.5) < 0.475):.1%} held, {np.sqrt(np.mean(errors**2)):.1f} mK rms, "
        f"bias {errors.mean():+.1f} mK, {sum(not fit.converged for fit in fits)} unconverged"
    )


def _fit(analyst, measurements, rng):
    """Without its likelihood, of which 200 would fill the memory."""
    return replace(analyst.fit(measurements, rng), likelihood=None, density=None)


def mocks(analyst, options):
    source = _source(analyst, options)
    for name in options.cases or source.flaws:
        empty, full, start = [], [], time.process_time()
        for rng in _streams(options, name):
            spectra, trough = source.draw(name, rng)
            empty.append(_fit(analyst, [measured(analyst, spectra)], rng))
            if options.trough:
                full.append(_fit(analyst, [measured(analyst, spectra + trough)], rng))
        verdicts = Counter(fit.verdict for fit in empty)
        print(
            f"{name}: no signal {verdicts['detected'] / len(empty):.1%} detected, "
            f"{verdicts['ambiguous'] / len(empty):.1%} ambiguous, ln B up to "
            f"{max(fit.ln_bayes for fit in empty):.1f}; trough {_depths(full) if full else 'not tried'}; "
            f"{(time.process_time() - start) / len(empty + full):.2f} s a fit",
            flush=True,
        )


def antennas(analyst, options):
    """One with a damped ripple and one with a ripple in its gain, each alone and then together."""
    source, found, agree = _source(analyst, options), [], []
    for rng in _streams(options, "antennas"):
        both = [measured(analyst, np.add(*source.draw(name, rng))) for name in ("damped", "gain")]
        *alone, joint = fits = [analyst.fit(chosen, rng) for chosen in (both[:1], both[1:], both)]
        agree.append(agreement(joint, alone)["agree"])
        found.append([replace(fit, likelihood=None, density=None) for fit in fits])
    for name, fits in zip(("damped", "gain", "both"), zip(*found, strict=True), strict=True):
        print(f"{name}: {_depths(fits)}")
    print(f"{np.mean(agree):.1%} agree")


def nautilus(analyst, options):
    """ln Z with a signal, of the same likelihood. A case that ends in + has the trough."""
    from nautilus import Sampler

    source = _source(analyst, options)
    for name in options.cases or ("none+", "damped"):
        rng = next(_streams(options, name))
        if name == "EDGES":
            spectra = released(options.data)[None]
        else:
            spectra, trough = source.draw(name.rstrip("+"), rng)
            spectra += trough * name.endswith("+")
        ours = {}
        for effort in (EFFORT, 1):
            start = time.process_time()
            fit = analyst.fit([measured(analyst, spectra)], rng, effort=effort)
            ours[effort] = fit.ln_with, time.process_time() - start
        start = time.process_time()
        sampler = Sampler(
            lambda unit: unit,
            lambda unit, fit=fit: fit.likelihood.log_likelihood(fit.family.amplitudes(unit)),
            n_dim=fit.family.size,
            vectorized=True,
            seed=0,
            n_live=options.live,
        )
        sampler.run(discard_exploration=True, n_eff=options.live)
        theirs = time.process_time() - start
        for effort, (ln_z, seconds) in ours.items():
            miss = ln_z - sampler.log_z
            print(
                f"{name}, effort {effort}: ln Z is {miss:+.2f} off, in {seconds:.2f} s for {theirs:.0f}",
                flush=True,
            )


def widths(analyst, options):
    """What training buys a drift run: the same scans, with the widths that the modes had before it."""
    run, source = existing_run(options.run), _source(analyst, options)
    model, untrained = run.model("drift"), run.study.lesson("drift", run.reduced).network.log_widths
    before = replace(model, state=model.state | {"log_widths": untrained.detach().numpy()})
    for name, own in (("trained", analyst), ("untrained", Analyst(before, {}))):
        streams = _streams(options, "none")
        fits = [_fit(own, [measured(own, np.add(*source.draw("none", rng)))], rng) for rng in streams]
        print(f"{name}: {_depths(fits)}", flush=True)


def proposal(analyst, options):
    """What the network buys a report's test spectra, beside the prior in its place."""
    run = existing_run(options.run)
    case, modes = run.study.cases["evaluation"][0], run.study.modes
    experiment, rows = case.experiment, range(options.mocks)
    likelihood = compress(experiment, modes, run.reduced.read("evaluation", "spectrum", rows)[:, 0])
    truth = run.reduced.read("evaluation", "parameters", rows)[:, 0, : len(experiment.names)]
    network = MixtureNetwork.of(run.model(case.model), experiment.target_count).predict(likelihood.features())
    effort = Effort(**run.job.evaluation.model_dump(include={"starts", "particles", "moves"}))
    for name, mixture in (("network", network), ("prior", network.with_prior(1 - 1e-9))):
        start, rng = time.process_time(), np.random.default_rng(options.seed)
        batches = (slice(first, first + 16) for first in rows[::16])
        found = [infer_posterior(likelihood[own], mixture[own], effort=effort, rng=rng) for own in batches]
        seconds = (time.process_time() - start) / len(rows)
        scores = Summary.of(experiment, np.concatenate([one.samples for one in found]), truth)
        failed = sum((~one.converged).sum() for one in found)
        held = np.mean(abs(scores.ranks[:, : experiment.signal_count] - 0.5) < 0.475)
        print(
            f"{name}: {seconds:.3f} s a spectrum, {held:.1%} held, signal error {np.median(scores.signal_rms_mk):.2f} "
            f"mK and at worst {scores.signal_rms_mk.max():.1f}, {failed} unconverged"
        )


def edges(analyst, options):
    run, folder, setup = api.open_run(options.run), options.data / "edges", analyst.setup
    for file, band in [("figure1_plotdata.csv", band) for band in (None, (60, 99), (51, 90))] + [
        ("spesum2_H2Case.txt", None)
    ]:
        page = run.apply_files([folder / file], band=band).hpcsim.page
        print(file, band, page.headline, *page.cautions, sep="\n  ")
        for table in ("models", "measurements", "stability"):
            print(pd.DataFrame(page.result[table]).to_string(float_format="{:.2f}".format), flush=True)
    days = setup.days(read_spectra(folder / "spesum2_H2Case.txt", defaults=setup.job.columns), None)
    whole = {
        "published": measured(analyst, released(options.data)[None]),
        "stacked": setup.measurement(*setup.stacked(days)[:2], "The days"),
    }
    for name, measurement in whole.items():
        for effort in (EFFORT, 1):
            seeds = map(np.random.default_rng, range(20))
            found = [analyst.fit([measurement], rng, effort=effort).ln_bayes for rng in seeds]
            print(f"{name}, effort {effort}: over 20 seeds, ln B is {min(found):.2f} to {max(found):.2f}")
    rng = np.random.default_rng(0)
    each = (days.only(np.array([row])) for row in range(len(days.bins)))
    verdicts = (
        analyst.fit([setup.measurement(*setup.stacked(day)[:2], "A day")], rng).verdict for day in each
    )
    print(f"Each day alone: {dict(Counter(verdicts))}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("run", type=Path)
    parser.add_argument("part", choices=["mocks", "antennas", "nautilus", "widths", "proposal", "edges"])
    parser.add_argument("cases", nargs="*", help="by default, all but the unseen flaws")
    parser.add_argument("--mk", type=float, default=20, help="the noise at 75 MHz, in the mean of any bins")
    parser.add_argument("--mocks", type=int, default=200)
    parser.add_argument("--no-trough", dest="trough", action="store_false", help="only mocks with no signal")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--map", type=int, default=408, choices=[85, 150, 408], help="a scan's sky, in MHz")
    parser.add_argument("--live", type=int, default=2000, help="nautilus's live points; its default")
    arguments = parser.parse_intermixed_args()
    with one_thread():
        globals()[arguments.part](Analyst(read_model(next(arguments.run.glob("models/*"))), {}), arguments)
