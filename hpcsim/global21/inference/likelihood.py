"""A spectrum's likelihood for the signal, with the foreground and the antenna integrated out.

The nuisances are fitted, the spectrum is linearised in them there, and the signal is written in its modes.
What is left is linear least squares, whose triangular factor holds all that the spectrum says.
"""

from dataclasses import dataclass, replace

import numpy as np

from hpcsim.global21.inference.modes import SignalModes
from hpcsim.global21.parameters import named
from hpcsim.global21.sky.experiment import Experiment

FEATURE_MODES = 32
FEATURES = FEATURE_MODES + 1

_SEARCH_CHANNELS = 64
_SEARCH_STEPS = 8
_SEARCH_STARTS = (0.5, 0.25, 0.75, 0.1, 0.9, 0.375, 0.625, 0.0, 1.0)
_FOUND = 3e-4  # relative rms: above any signal, and below the false minima of a ripple
_BENT_CHI2 = 1.0
_BLOCK_VALUES = 8192


@dataclass(frozen=True)
class Likelihood:
    """Of a batch of spectra. chi² = |factor @ (step, amplitudes, -1)|², at the lowest noise level.

    The nuisances are centre + step @ directions.
    """

    experiment: Experiment
    modes: SignalModes
    centre: np.ndarray  # (spectrum, nuisance)
    directions: np.ndarray  # (nuisance, nuisance)
    factor: np.ndarray  # (spectrum, nuisance + mode + 1, the same), upper triangular

    def __len__(self) -> int:
        return len(self.centre)

    def __getitem__(self, spectra: slice | np.ndarray) -> Likelihood:
        return replace(self, centre=self.centre[spectra], factor=self.factor[spectra])

    @property
    def degrees_of_freedom(self) -> int:
        return len(self.experiment.frequency_mhz) - len(self.directions)

    @property
    def signal_factor(self) -> np.ndarray:
        return self.factor[:, len(self.directions) : -1, len(self.directions) :]

    @property
    def floor(self) -> np.ndarray:
        """The chi² that no signal removes: (spectrum,)."""
        return self.factor[:, -1, -1] ** 2

    def residuals(self, targets: np.ndarray) -> np.ndarray:
        """(spectrum, sample, mode) for targets (spectrum, sample, target). Their squares add to `floor`."""
        modes, factor = self.modes, self.signal_factor
        response = modes.from_nodes @ factor[:, :, :-1].mT
        offset = modes.mean_at_nodes_k @ response + factor[:, :, -1]
        signal = self.experiment.signal_k(targets, dtype=targets.dtype.type, at_mhz=modes.nodes_mhz)
        return signal @ response.astype(signal.dtype) - offset[:, None].astype(signal.dtype)

    def chi2(self, targets: np.ndarray) -> np.ndarray:
        """At the lowest noise level: (spectrum, sample)."""
        return np.sum(self.residuals(targets) ** 2, axis=-1) + self.floor[:, None]

    def log_density(self, unit: np.ndarray) -> np.ndarray:
        """ln L, up to a constant for each spectrum, at targets given as places in their ranges."""
        targets = self.experiment.from_unit(unit)
        residuals = self.residuals(targets)
        chi2 = np.einsum("...i,...i", residuals, residuals)
        if not self.experiment.noise.ranges:
            return -chi2 / 2
        scale = self.experiment.noise_scale(targets)
        return -(chi2 + self.floor[:, None]) / (2 * scale**2) - self.degrees_of_freedom * np.log(scale)

    def nuisances(self, amplitudes: np.ndarray, scatter: np.ndarray | float = 0.0) -> np.ndarray:
        """The best for amplitudes (spectrum, sample, mode); with normal `scatter`, draws about those."""
        count = len(self.directions)
        top = self.factor[:, :count]
        wanted = top[:, None, :, -1] - amplitudes @ top[:, :, count:-1].mT + scatter
        return self.centre[:, None] + np.linalg.solve(top[:, :, :count], wanted.mT).mT @ self.directions

    def filtered(self) -> np.ndarray:
        """The Wiener estimate of the amplitudes: (spectrum, mode)."""
        gram = self.signal_factor.mT @ self.signal_factor
        return np.linalg.solve(gram[:, :-1, :-1] + np.eye(gram.shape[1] - 1), gram[:, :-1, -1:])[..., 0]

    def rough_scale(self) -> np.ndarray:
        """The noise that the Wiener estimate leaves, over the lowest level: (spectrum,)."""
        factor = self.signal_factor
        left = np.einsum("sij,sj->si", factor[:, :, :-1], self.filtered()) - factor[:, :, -1]
        return np.sqrt((self.floor + np.sum(left**2, axis=1)) / self.degrees_of_freedom)

    def features(self) -> np.ndarray:
        """What the network sees: the first Wiener amplitudes and, if it is free, the log of the noise."""
        amplitudes = self.filtered()[:, :FEATURE_MODES]
        features = np.zeros((len(self), FEATURES), np.float32)
        features[:, : amplitudes.shape[1]] = amplitudes
        if self.experiment.noise.ranges:
            features[:, -1] = np.log(self.rough_scale())
        return features


def _is_bent(likelihood: Likelihood, nuisances: np.ndarray) -> bool:
    """Whether a foreground leaves its tangent by more than the noise hides, on the way to these nuisances."""
    experiment, centre = likelihood.experiment, likelihood.centre
    here, there, mirrored = map(experiment.foreground_k, (centre, nuisances, 2 * centre - nuisances))
    bend = ((there + mirrored) / 2 - here) / experiment.lowest_noise_k(here)
    return bool(np.any(np.sum(bend**2, axis=-1) > _BENT_CHI2))


def compress(
    experiment: Experiment, modes: SignalModes, spectra_k: np.ndarray, *, for_features: bool = False
) -> Likelihood:
    """The likelihood of spectra (spectrum, channel). Stored features do not look for a bend, and need not."""
    centre = _first_guess(experiment, modes.mean_k, spectra_k)
    likelihood = _linearise(
        experiment, modes, spectra_k, centre, np.zeros((len(centre), len(modes.shapes_k)))
    )
    if for_features and not experiment.antenna.ranges:
        return likelihood
    # The first guess took some of the signal for a nuisance. For an antenna, or at very low noise, that is
    # more than a linear step can undo.
    amplitudes = likelihood.filtered()
    centre = _clip(experiment, likelihood.nuisances(amplitudes[:, None])[:, 0])
    if experiment.antenna.ranges or _is_bent(likelihood, centre):
        return _linearise(experiment, modes, spectra_k, centre, amplitudes)
    return likelihood


def nuisance_prior(experiment: Experiment) -> tuple[np.ndarray, np.ndarray]:
    """Mean and 1 / sigma of the Gaussians that stand for the nuisances' ranges; 0 where there is no bound."""
    low, high = experiment.nuisance_bounds
    sharpness = 12**0.5 / (high - low)
    sharpness[: len(experiment.foreground_ranges)] *= experiment.is_foreground_bounded
    return (low + high) / 2, sharpness


def _clip(experiment: Experiment, nuisances: np.ndarray) -> np.ndarray:
    """Keep a fit to a foreign spectrum within a range's width of each range, where the models are finite."""
    low, high = experiment.nuisance_bounds
    room = np.where(nuisance_prior(experiment)[1] > 0, high - low, np.inf)
    return nuisances.clip(low - room, high + room)


def _directions(experiment: Experiment) -> np.ndarray:
    """Combinations of nuisances that are orthonormal at mid-range, since normal equations need them so."""
    middle, sharpness = nuisance_prior(experiment)
    foreground = experiment.foreground_k(middle)
    derivatives = experiment.nuisance_derivatives(middle, foreground, experiment.gain(middle))
    design = np.vstack([(derivatives / experiment.lowest_noise_k(foreground)).T, np.diag(sharpness)])
    return np.linalg.inv(np.linalg.qr(design, mode="r")).T


def _linearise(
    experiment: Experiment,
    modes: SignalModes,
    spectra_k: np.ndarray,
    centre: np.ndarray,
    amplitudes: np.ndarray,
) -> Likelihood:
    directions = _directions(experiment)
    count, size = len(directions), len(directions) + len(modes.shapes_k) + 1
    gram = np.empty((len(centre), size, size))
    block = max(1, _BLOCK_VALUES // spectra_k.shape[1])
    for rows in (slice(start, start + block) for start in range(0, len(centre), block)):
        foreground, gain = experiment.foreground_k(centre[rows]), experiment.gain(centre[rows])
        sky = foreground + modes.mean_k
        design = np.empty((len(sky), size, sky.shape[1]))
        derivatives = experiment.nuisance_derivatives(
            centre[rows], sky + amplitudes[rows] @ modes.shapes_k, gain
        )
        weight = 1 / experiment.lowest_noise_k(foreground)
        np.multiply(directions @ derivatives, weight[:, None], out=design[:, :count])
        np.multiply(modes.shapes_k, (gain * weight)[:, None], out=design[:, count:-1])
        design[:, -1] = (spectra_k[rows] - sky * gain) * weight
        gram[rows] = design @ design.mT
    middle, sharpness = nuisance_prior(experiment)
    prior = np.zeros((len(centre), size, count))
    prior[:, :count], prior[:, -1] = directions * sharpness, (middle - centre) * sharpness
    gram += prior @ prior.mT
    # Modes that the foreground can mimic, or a spectrum without noise, leave the matrix singular.
    diagonal = np.einsum("sii->si", gram)
    diagonal += 1e-8 + 1e-12 * diagonal
    return Likelihood(experiment, modes, centre, directions, np.linalg.cholesky(gram).mT)


def _foreground_under(
    experiment: Experiment, signal_k: np.ndarray, spectra_k: np.ndarray, antenna: np.ndarray
) -> np.ndarray:
    """All nuisances, with the foreground that fits best under this antenna."""
    sky = (
        spectra_k
        / experiment.antenna.gain(experiment.frequency_mhz, named(experiment.antenna.ranges, antenna))
        - signal_k
    )
    foreground = experiment.fit_foreground(sky)
    return np.hstack([foreground, np.broadcast_to(antenna, (len(sky), antenna.shape[-1]))])


def _first_guess(experiment: Experiment, signal_k: np.ndarray, spectra_k: np.ndarray) -> np.ndarray:
    low, high = experiment.nuisance_bounds[:, len(experiment.foreground_ranges) :]
    if not len(low):
        return _foreground_under(experiment, signal_k, spectra_k, low)
    channels = np.unique(np.linspace(0, len(signal_k) - 1, _SEARCH_CHANNELS).astype(int))
    coarse, signal_k, spectra_k = experiment.on_channels(channels), signal_k[channels], spectra_k[:, channels]
    best = np.tile(experiment.nuisance_bounds.mean(axis=0), (len(spectra_k), 1))
    misfit = np.full(len(best), np.inf)
    # The ripple's frequency, the last parameter, has false minima: try other starts where a fit is poor.
    for start in _SEARCH_STARTS:
        if not len(poor := np.flatnonzero(misfit > _FOUND)):
            break
        antenna = np.append((low + high)[:-1] / 2, low[-1] + start * (high - low)[-1])
        guess = _foreground_under(coarse, signal_k, spectra_k[poor], antenna)
        nuisances, rms = _gauss_newton(coarse, signal_k, spectra_k[poor], guess)
        better = rms < misfit[poor]
        best[poor[better]], misfit[poor[better]] = nuisances[better], rms[better]
    return best


def _gauss_newton(
    experiment: Experiment, signal_k: np.ndarray, spectra_k: np.ndarray, nuisances: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Nuisances fitted as if the unknown signal were noise, and the relative rms that they leave."""
    middle, sharpness = nuisance_prior(experiment)
    weight = 1 / np.maximum(np.abs(spectra_k), 1e-3)
    for error in np.geomspace(1e-2, _FOUND / 10, _SEARCH_STEPS):  # the first steps lean on the prior
        nuisances = _clip(experiment, nuisances)
        sky, gain = experiment.foreground_k(nuisances) + signal_k, experiment.gain(nuisances)
        design = experiment.nuisance_derivatives(nuisances, sky, gain) * weight[:, None]
        residual = (spectra_k - sky * gain) * weight
        precision = (error * sharpness) ** 2
        pull = design @ residual[..., None] + (precision * (middle - nuisances))[..., None]
        nuisances = nuisances + np.linalg.solve(design @ design.mT + np.diag(precision), pull)[..., 0]
    return _clip(experiment, nuisances), np.sqrt(np.mean(residual**2, axis=1))
