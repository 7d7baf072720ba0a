"""Flaws of an instrument, with which a report tests the verdict. None is drawn from the likelihood's own prior."""

import numpy as np

GROUP = "verdicts"  # of scored.zarr, whose realizations take each flaw in turn
FLAWS = ("none", "damped ripple", "chirped ripple", "gain ripple", "two ripples", "step")
_LOUDNESS = (1.5, 20.0)  # the range of a flaw's rms, over the noise in a channel of the bins' mean
_PERIODS_MHZ = (7.0, 30.0)


def flaw_k(
    name: str, frequency_mhz: np.ndarray, spectra_k: np.ndarray, noise_k: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """What to add to spectra (bin, channel) that have this noise."""
    place = (frequency_mhz - frequency_mhz[0]) / np.ptp(frequency_mhz) - 0.5

    def wave(chirp: float = 0.0) -> np.ndarray:
        cycles = np.ptp(frequency_mhz) / rng.uniform(*_PERIODS_MHZ)
        return np.sin(2 * np.pi * (cycles * place * (1 + chirp * place) + rng.random()))

    shape = {
        "none": lambda: 0 * place,
        "damped ripple": lambda: wave() * np.exp(-rng.uniform(1, 3.5) * place),
        "chirped ripple": lambda: wave(rng.uniform(-0.5, 0.5)),
        "gain ripple": lambda: wave() * spectra_k,
        "two ripples": lambda: wave() + rng.uniform(0.5, 1) * wave(),
        "step": lambda: rng.choice([-1, 1]) * np.sign(place - rng.uniform(-0.35, 0.35)),
    }[name]() * np.ones_like(spectra_k)
    rms = np.sqrt(np.mean((shape / noise_k) ** 2) * len(spectra_k))
    return shape * np.exp(rng.uniform(*np.log(_LOUDNESS))) / (rms or 1)
