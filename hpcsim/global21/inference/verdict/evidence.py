"""Each model's evidence with a signal and without, and the verdict that follows. docs/verdict.md has the method."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp, softmax

from hpcsim.global21.inference.mixture import Mixture
from hpcsim.global21.inference.sampling import Flat, Proposal, sample_posterior, wander
from hpcsim.global21.inference.verdict.family import Family
from hpcsim.global21.inference.verdict.hypothesis import Conditions, Hypothesis

DETECTED, SURVIVES, NOT_DETECTED = 5.0, 2.0, 1.0  # in ln B: over all models, over a hurdle's, and over all
BEAM = "beam"  # the hurdle whose models only stand in for real beams, and so has the bar DETECTED
VERDICTS = ("not detected", "ambiguous", "detected")
_HOPELESS = 20.0  # in ln Z below the best hurdle: a form that cannot describe the data has no say
_ROUGH, _CAREFUL = (32, 3), (96, 3)  # particles for each parameter, and moves in each stage
_STAGES = 80


def _bar(hurdle: str) -> float:
    return DETECTED if hurdle == BEAM else SURVIVES


class Model(NamedTuple):
    form: str
    terms: int
    hypothesis: Hypothesis
    hurdle: (
        str  # a detection must hold over each set of flexible models that share one; empty for a plain model
    )


@dataclass(frozen=True)
class _Density:
    """As the sampler takes it: a batch of one."""

    family: Family
    hypothesis: Hypothesis
    offset: float  # so that single precision holds it

    def __getitem__(self, _: np.ndarray) -> _Density:
        return self

    def log_density(self, unit: np.ndarray) -> np.ndarray:
        return (self.hypothesis.log_likelihood(self.family.amplitudes(unit[0])) - self.offset)[None]


class Fit(NamedTuple):
    """Of one model."""

    model: Model
    ln_without: float
    ln_with: float
    unit: np.ndarray  # samples of the signal
    converged: bool


def fit_model(
    model: Model, family: Family, start: Proposal, effort: tuple[int, int], rng: np.random.Generator
) -> Fit:
    hypothesis, none = model.hypothesis, np.zeros((1, len(family.shapes_k)))
    hypothesis.resolve(none)
    without = float(hypothesis.log_likelihood(none)[0])
    options = {"particles": effort[0] * family.size, "moves": effort[1], "stages": _STAGES}
    for _ in range(2):  # a ripple that the signal hid needs finer periods, and then new samples
        found = sample_posterior(_Density(family, hypothesis, without), start, rng=rng, **options)
        if not hypothesis.resolve(family.amplitudes(found.samples[0, ::4])):
            break
    return Fit(
        model, without, without + float(found.ln_evidence[0]), found.samples[0], bool(found.converged[0])
    )


class Draws(NamedTuple):
    """From the posterior over all models, given that there is a signal."""

    unit: np.ndarray
    model: np.ndarray  # its index
    ln_likelihood: np.ndarray  # in that model
    conditions: Conditions


@dataclass(frozen=True)
class Evidence:
    """The models have equal priors."""

    family: Family
    fits: Sequence[Fit]

    @classmethod
    def of(
        cls, models: Sequence[Model], family: Family, rng: np.random.Generator, effort: int = 1
    ) -> Evidence:
        """`effort` multiplies the particles.

        From the prior, the sampler finds a sharp peak late or not at all, and is off by several in ln Z. So each
        model is sampled again, from all that any of them found.
        """
        first, second = ((effort * particles, moves) for particles, moves in (_ROUGH, _CAREFUL))
        rough = [fit_model(model, family, Flat(family.size), first, rng) for model in models]
        found = Mixture.around([fit.unit for fit in rough])
        starts = (found.joined(Mixture.around([fit.unit]), 0.3).with_prior(0.15) for fit in rough)
        pairs = zip(models, starts, strict=True)
        return cls(family, [fit_model(model, family, start, second, rng) for model, start in pairs])

    @property
    def _hurdles(self) -> dict[str, list[int]]:
        """The indices of the models of each one that can describe the data."""
        groups: dict[str, list[int]] = {}
        for index, fit in enumerate(self.fits):
            groups.setdefault(fit.model.hurdle, []).append(index)
        groups.pop("", None)
        heights = np.array([max(fit.ln_with, fit.ln_without) for fit in self.fits])
        least = max(heights[group].max() for group in groups.values()) - _HOPELESS
        return {name: group for name, group in groups.items() if heights[group].max() >= least}

    @staticmethod
    def _ln_bayes(fits: Sequence[Fit]) -> float:
        return float(logsumexp([fit.ln_with for fit in fits]) - logsumexp([fit.ln_without for fit in fits]))

    @property
    def ln_bayes(self) -> float:
        return self._ln_bayes(self.fits)

    @property
    def by_hurdle(self) -> dict[str, float]:
        return {
            name: self._ln_bayes([self.fits[index] for index in group])
            for name, group in self._hurdles.items()
        }

    @property
    def ln_bayes_flexible(self) -> float:
        return min(self.by_hurdle.values())

    @property
    def verdict(self) -> str:
        is_detected = self.ln_bayes > DETECTED and all(
            value > _bar(name) for name, value in self.by_hurdle.items()
        )
        return VERDICTS[(self.ln_bayes > NOT_DETECTED) + is_detected]

    @property
    def shares(self) -> np.ndarray:
        """Each model's probability, given a signal."""
        return softmax([fit.ln_with for fit in self.fits])

    def draws(self, count: int, rng: np.random.Generator) -> Draws:
        parts = []
        for index, (fit, own) in enumerate(zip(self.fits, rng.multinomial(count, self.shares), strict=True)):
            if own:
                hypothesis = fit.model.hypothesis
                unit = wander(_Density(self.family, hypothesis, fit.ln_with), fit.unit, own, rng)
                amplitudes = self.family.amplitudes(unit)
                found = hypothesis.log_likelihood(amplitudes), *hypothesis.conditions(amplitudes, rng)
                parts.append((unit, np.full(own, index), *found))
        order = rng.permutation(count)
        unit, model, logs, *conditions = (
            np.concatenate(arrays)[order] for arrays in zip(*parts, strict=True)
        )
        return Draws(unit, model, logs, Conditions(*conditions))
