"""The evidence for a signal in one or more measurements, and its posterior. docs/verdict.md has the method."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import logsumexp, softmax

from hpcsim.global21.inference.family import Family
from hpcsim.global21.inference.flaws import DEFAULT
from hpcsim.global21.inference.marginal import Joint, Marginal
from hpcsim.global21.inference.measurement import Measurement
from hpcsim.global21.inference.sampling import (
    PRIOR_WIDTH,
    Mixture,
    descend,
    logistic,
    logit,
    resampled,
    sample_posterior,
    wander,
)

DETECTED, NOT_DETECTED = 5.0, 1.0  # in ln B
VERDICTS = ("not detected", "ambiguous", "detected")
_CANDIDATES, _STARTS, _PARTICLES = 100, 6, 64  # for each of the signal's parameters
_STEPS, _MOVES, _STAGES = 5, 4, 80
_BLOCKS, _PILOTS = 96, 24  # of a thinned likelihood, and the samples that choose them
_ROUNDS, _CLOSE = 4, 0.3  # of sampling, until ln L over the samples is within this rms of the exact one


@dataclass(frozen=True)
class Fit:
    """Samples are places in the unit cube, and are of the posterior given that there is a signal."""

    family: Family
    likelihood: Joint
    ln_without: float
    ln_with: float
    unit: np.ndarray
    converged: bool
    density: _Density  # that the samples follow

    @property
    def ln_bayes(self) -> float:
        return self.ln_with - self.ln_without

    @property
    def verdict(self) -> str:
        return VERDICTS[(self.ln_bayes > NOT_DETECTED) + (self.ln_bayes > DETECTED)]

    def more(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """This many samples."""
        return wander(self.density, self.unit, count, rng).astype(float)


@dataclass(frozen=True)
class _Density:
    """As the sampler takes it: a batch of one."""

    family: Family
    likelihood: Joint
    offset: float  # so that single precision holds it

    def __getitem__(self, _: np.ndarray) -> _Density:
        return self

    def log_density(self, unit: np.ndarray) -> np.ndarray:
        return (self.likelihood.log_likelihood(self.family.amplitudes(unit[0])) - self.offset)[None]


def _descended(
    family: Family, forms: np.ndarray, starts: np.ndarray, steps: int, rng: np.random.Generator
) -> Mixture:
    """A Gaussian where least squares ends, from each start under its own chi². Each also has its own draw from
    the prior, so that they spread along the directions that the data leave open."""
    size = forms.shape[1]
    roots = np.linalg.cholesky(forms + np.eye(size) * (1e-6 + 1e-9 * forms.diagonal(0, 1, 2))[:, None])
    anchors = logit(rng.random((len(starts), 1, family.size)))

    def residuals(logits: np.ndarray) -> np.ndarray:
        data = family.amplitudes(logistic(logits[0])) @ roots[:, :-1] - roots[:, -1:]
        return np.concatenate([data, (logits[0] - anchors) / PRIOR_WIDTH], axis=-1)[None]

    return Mixture.of_ends(*descend(residuals, logit(starts)[None], steps=steps)[::2])


def _peaks(family: Family, likelihood: Joint, effort: int, rng: np.random.Generator) -> Mixture:
    """A sharp peak, where the signal needs no flaw, is easily missed beside the plateau where flaws explain all.
    So fits start under each model of the foreground with no flaw, and then under flaws that suit where they ended."""
    count, steps = _STARTS * family.size * effort, _STEPS * family.size // 4 + 1
    candidates = rng.random((_CANDIDATES * family.size * effort, family.size))
    whole = np.column_stack([family.amplitudes(candidates), np.full(len(candidates), -1)])
    marginals = likelihood.marginals
    forms = np.sum([one.gram[rng.choice(np.unique(one.bases), count)] for one in marginals], axis=0)
    groups = np.arange(len(whole) // count * count).reshape(-1, count).T  # each start has its own candidates
    best = np.sum(whole[groups] @ forms * whole[groups], axis=-1).argmin(axis=1)
    first = _descended(family, forms, candidates[groups[np.arange(count), best]], steps, rng)
    ends = logistic(first.means[0])
    forms = np.sum([one.forms(*one.draw_states(family.amplitudes(ends), rng)) for one in marginals], axis=0)
    return _descended(family, forms, ends, steps, rng)


def fit(
    family: Family,
    measurements: Sequence[Measurement],
    rng: np.random.Generator,
    *,
    prior: str = DEFAULT,
    effort: int = 1,
) -> Fit:
    """`effort` multiplies the starts and the particles."""
    exact = Joint([Marginal.of(one, family.shapes_k(one.frequency_mhz), prior) for one in measurements])
    particles = _PARTICLES * family.size * effort
    peaks = _peaks(family, exact, effort, rng)
    ends = logistic(peaks.means[0])
    heights = exact.log_likelihood(family.amplitudes(ends))
    proposal = peaks.weighted(heights).with_prior(0.25)
    pilots = np.vstack(
        [ends[resampled(softmax(heights / 2), _PILOTS // 4, rng)], proposal.draw(_PILOTS, rng)[0]]
    )
    for turn in range(1, _ROUNDS + 1):
        thin = Joint([one.thinned(family.amplitudes(pilots), _BLOCKS * turn, rng) for one in exact.marginals])
        density = _Density(family, thin, heights.max())
        found = sample_posterior(
            density, proposal, particles=particles, moves=_MOVES, rng=rng, stages=_STAGES
        )
        unit = rng.permutation(found.samples[0].astype(float))
        some = family.amplitudes(unit[: _PILOTS * effort])
        ratios = exact.log_likelihood(some) - thin.log_likelihood(some)
        if (is_close := ratios.std() < _CLOSE) and turn >= min(effort, 2):
            break
        pilots = np.vstack([unit[: len(some)], unit[-_PILOTS:], pilots[::4]])
        proposal = proposal.joined(Mixture.around([unit]), 0.3)
    return Fit(
        family,
        exact,
        float(exact.log_likelihood(np.zeros((1, len(family.nodes_mhz))))[0]),
        float(density.offset + found.ln_evidence[0] + logsumexp(ratios) - np.log(len(some))),
        unit,
        bool(found.converged[0] and is_close),
        density,
    )
