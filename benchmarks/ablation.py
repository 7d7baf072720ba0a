"""What each term of robust buys: it is trained with one switched off, and scored on the second family.

    python benchmarks/ablation.py RUN [--skies 6000] [TERM]...

RUN needs its reduce stage alone. Each of 25 Galaxies is seen 20 times, at r = 0.
"""

import argparse
from itertools import count, islice
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import second_family
import torch

from hpcsim.bmode.inference import tuning
from hpcsim.bmode.inference.robust import Robust
from hpcsim.bmode.pipeline.lessons import robust_lesson
from hpcsim.engine.training.model import Model
from hpcsim.engine.training.threads import one_thread
from hpcsim.studies import existing_run

PAIRS, REALIZATIONS = 5, 20
TERMS = {
    "none": {},
    "bias in the loss": {"BIAS_WEIGHT": 0},
    "templates": {"FIRST_TEMPLATES": 0},
    "red term": {"RED_PIVOT": 1e-3},
    "last two multipoles": {"RINGING": 0},
    "weights beyond Wiener's": {"FREE_GATE": 0},
}


def trained(run, skies):
    lesson = robust_lesson(run.job, run.study.observatory, run.reduced)
    network, steps, rate = lesson.network, skies // (2 * PAIRS), lesson.schedule.learning_rate
    optimizer = torch.optim.AdamW(
        network.parameters(), rate, betas=(0.9, lesson.schedule.square_decay), fused=True
    )
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, rate, steps, pct_start=0.15, cycle_momentum=False
    )
    batches = (
        [torch.from_numpy(array[start : start + PAIRS]) for array in piece]
        for _ in count()
        for piece in lesson.train()
        for start in range(0, len(piece[0]), PAIRS)
    )
    for batch in islice(batches, steps):
        optimizer.zero_grad()
        network(*batch).mean().backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), lesson.schedule.max_gradient_norm)
        optimizer.step()
        schedule.step()
    return Model({name: tensor.numpy() for name, tensor in network.state_dict().items()}, [], [])


def estimates(run, model):
    """Each Galaxy's kind, and its skies' estimates."""
    observatory, skies = run.study.observatory, run.study.skies("train", run.sims, with_e=True)
    robust, priors = Robust(observatory, model, run.job.errors.calibration), skies.priors()
    for kind, sky in second_family.skies(observatory, skies.model.theory, 5, REALIZATIONS):
        yield kind, list(robust(sky, priors))


def scores(own):
    """Of one Galaxy. A bias is in sigmas, and its square has the part that is chance taken out."""
    theory, first = own[0].priors.theory, own[0].spectrum
    truth, tensors = theory.spectrum(0), theory.spectrum(tuning.FIDUCIAL_R, lensing=0) / tuning.FIDUCIAL_R
    weights = np.vstack([first.least_squares(np.array([tensors, truth]))[:1], np.eye(len(first.bandpowers))])
    sigma = np.sqrt((weights @ first.band_covariance(truth) @ weights.T).diagonal())
    pulls = (
        np.array([one.spectrum.bandpowers - one.spectrum.band_windows @ truth for one in own])
        @ weights.T
        / sigma
    )
    squares = pulls.mean(axis=0) ** 2 - pulls.var(axis=0, ddof=1) / len(own)
    limits = [one.fit.r.quantiles[-1] for one in own[:5]]
    return {"r": squares[0], "bands": squares[1:].mean(), "ln limit": np.log(limits).mean()}


def summary(found):
    mean = pd.DataFrame(scores(own) for _, own in found).mean()
    return {
        "rms bias of r": mean.r**0.5,
        "of bands": mean.bands**0.5,
        "limit, 1e-3": 1e3 * np.exp(mean["ln limit"]),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("terms", nargs="*", choices=list(TERMS))
    parser.add_argument("--skies", type=int, default=6000)
    options = parser.parse_intermixed_args()
    run = existing_run(options.run)
    for term in options.terms or TERMS:
        with patch.dict(vars(tuning), TERMS[term]), one_thread():
            row = summary(estimates(run, trained(run, options.skies)))
        print(f"{term:25}", ", ".join(f"{name} {value:.2f}" for name, value in row.items()), flush=True)
