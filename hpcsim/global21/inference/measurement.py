"""A measurement: the spectra of one antenna, with the Gaussian model of their foreground and their noise.

A single spectrum and a drift scan differ only in where the foreground's model comes from.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from hpcsim.engine.errors import UserError
from hpcsim.global21.gas import T_CMB_K
from hpcsim.global21.inference.likelihood import Likelihood, compress, nuisance_prior
from hpcsim.global21.inference.modes import SignalModes
from hpcsim.global21.inference.noise import Noise, legendre, measured_noise
from hpcsim.global21.sky.experiment import Experiment

_ROUGHEST = 0.01  # of the sky, from one channel to the next
_FREE_K = 1000.0  # the prior's rms for a term of the job's own form, which is as good as flat
# Further terms, as another form of foreground or a chromatic beam needs: the first one's rms, and the next's share.
_FURTHER, _FURTHER_TERMS = ((0.0, 0.0), (0.3, 0.3), (1.0, 0.7)), 18
_WIDER = 3.0  # than its simulations, in amplitude: the last model of a scan's foreground
# The rms of each term of a smooth error that a receiver may add to every bin.
_COMMON_K = np.concatenate([np.ones(5), 0.3 ** np.arange(1, 7)])


@dataclass(frozen=True, kw_only=True)
class Measurement:
    """Arrays end in (bin, channel). The foreground is `mean_k` plus `terms` with Gaussian amplitudes."""

    frequency_mhz: np.ndarray
    spectra_k: np.ndarray
    gain: np.ndarray  # (channel): the signal's
    noise: Noise
    mean_k: np.ndarray
    terms: np.ndarray  # (term, bin, channel)
    widths_k: np.ndarray  # (model, term): the amplitudes' rms, in models that are equally likely
    sky: np.ndarray  # the pattern that a flaw of the gain follows
    plain: Likelihood | None = None  # of a single spectrum: the job's own model, with no flaw


def _noise(
    source: str,
    frequency: np.ndarray,
    spectra_k: np.ndarray,
    shapes: Sequence[np.ndarray],
    job_mhz: np.ndarray,
) -> Noise:
    noise = measured_noise(frequency, spectra_k, shapes, float(np.median(np.diff(job_mhz))))
    if (roughness := np.median((noise.sigma_k / spectra_k)[np.isfinite(noise.sigma_k)])) > _ROUGHEST:
        raise UserError(
            f"{source} is refused: it jumps by {roughness:.0%} from channel to channel, and a calibrated sky is "
            f"smooth to far less than {_ROUGHEST:.0%}. Check its column, and flag any interference."
        )
    return noise


def _orthogonal(shapes: np.ndarray, sigma: np.ndarray, count: int) -> np.ndarray:
    """The first that are independent, each less those before it, with unit rms when weighted by the noise."""
    # Rounded, so that spectra whose noise differs only in level get the very same terms.
    found, sigma = np.empty((0, len(sigma))), np.float32(sigma * np.mean(sigma**-2) ** 0.5).astype(float)
    for shape in shapes / sigma:
        left = shape / np.linalg.norm(shape)
        for _ in range(2):
            left = left - found @ left @ found
        if len(found) < count and np.linalg.norm(left) > 1e-7:
            found = np.vstack([found, left / np.linalg.norm(left)])
    return found * sigma * np.sqrt(len(sigma))


def of_spectrum(
    job: Experiment, modes: SignalModes, spectrum_k: np.ndarray, weights: np.ndarray, source: str
) -> Measurement:
    """Both are on the job's channels. The foreground is linear about its best fit, which may lie anywhere."""
    channels = np.flatnonzero(weights)
    spectrum_k, weights = spectrum_k[channels], weights[channels] / weights[channels].mean()
    experiment = replace(job.on_channels(channels, weights), is_free=True)
    frequency, count = experiment.frequency_mhz, len(job.foreground_ranges)
    shapes = [experiment.lowest_noise_k(spectrum_k), weights**-0.5, frequency**-2.5 * weights**-0.5]
    noise = _noise(source, frequency, spectrum_k[None], [shape[None] for shape in shapes], job.frequency_mhz)
    plain = compress(experiment, modes.on_channels(channels), spectrum_k[None])
    sky = experiment.foreground_k(plain.centre[0])
    gain = experiment.gain(plain.centre[0]) * np.ones(len(channels))
    own, antenna = np.split(experiment.nuisance_derivatives(plain.centre[0], sky, gain), [count])
    envelope = getattr(job.foreground, "envelope", lambda _: sky)(frequency) * gain
    further = legendre(frequency, 2 * count + _FURTHER_TERMS) * envelope
    smooth = _orthogonal(np.vstack([own, further]), noise.sigma_k[0], count + _FURTHER_TERMS)
    always = [*1 / nuisance_prior(experiment)[1][count:], T_CMB_K, *[_FREE_K] * count]
    return Measurement(
        frequency_mhz=frequency,
        spectra_k=spectrum_k[None],
        gain=gain,
        noise=noise,
        mean_k=(sky * gain)[None],
        terms=np.vstack([antenna, gain, smooth])[:, None],
        widths_k=np.array(
            [[*always, *first * fall ** np.arange(len(smooth) - count)] for first, fall in _FURTHER]
        ),
        sky=envelope[None],
        plain=plain,
    )


@dataclass(frozen=True)
class LearntScans:
    """Simulated scans (bin, channel) as one Gaussian, whose modes have unit amplitudes."""

    frequency_mhz: np.ndarray
    mean_k: np.ndarray
    modes_k: np.ndarray
    noise_k: np.ndarray
    gain: np.ndarray


def of_scan(learnt: LearntScans, scan_k: np.ndarray, weights: np.ndarray, source: str) -> Measurement:
    """Both are (bin, channel), and a weight of 0 is no data."""
    used = weights.any(axis=0)
    chosen, frequency = np.ix_(weights.any(axis=1), used), learnt.frequency_mhz[used]
    scan_k, weights = np.where(weights > 0, scan_k, learnt.mean_k)[chosen], weights[chosen]
    spread = np.divide(1, np.sqrt(weights), out=np.full_like(scan_k, np.inf), where=weights > 0)
    law = (frequency / frequency.mean()) ** -2.5
    common, ones = legendre(frequency, len(_COMMON_K)) * law, np.ones(len(learnt.modes_k))
    return Measurement(
        frequency_mhz=frequency,
        spectra_k=scan_k,
        gain=learnt.gain[used],
        noise=_noise(
            source, frequency, scan_k, [learnt.noise_k[chosen] * spread, spread], learnt.frequency_mhz
        ),
        mean_k=learnt.mean_k[chosen],
        terms=np.concatenate([learnt.modes_k[:, *chosen], common[:, None].repeat(len(scan_k), 1)]),
        widths_k=np.block([[ones, 0 * _COMMON_K], [ones, _COMMON_K], [_WIDER * ones, _COMMON_K]]),
        sky=learnt.mean_k[chosen],
    )
