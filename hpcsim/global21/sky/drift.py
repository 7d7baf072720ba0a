"""Drift scans: a sky through a beam as it turns, under an ionosphere. A scan is (bin of LST, channel) in K."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.polynomial.legendre import legvander

from hpcsim.engine.streams import stream
from hpcsim.global21.beam import Beam
from hpcsim.global21.gas import T_CMB_K

DRIFT_VERSION = 1  # of how scans are drawn; runs record it
NSIDE, PIVOT_MHZ = 16, 75.0
MARGIN = 0.04  # of the band, beyond which a beam's frequencies are not used
_INDEX = -2.55  # of a sky that is given at one frequency
_STEPS_PER_DAY = 96
_SKY_NODES = 8  # frequencies at which the sky is computed


class Sky(NamedTuple):
    """Galactic RING maps at NSIDE, without the CMB."""

    temperature_k: np.ndarray  # at PIVOT_MHZ
    spectral_index: np.ndarray


@dataclass(frozen=True, kw_only=True)
class Doubts:
    """The rms of what is not known."""

    sky: float  # of the map's logarithm, from place to place
    index: float
    curvature: float
    stretch: float  # of the beam's frequencies, as a share
    pattern: float  # of each of a few smooth distortions of the beam
    gain: float  # of the receiver, smooth over the band
    ionosphere: float  # its typical optical depth at PIVOT_MHZ, which varies from bin to bin


def _field(rng: np.random.Generator) -> np.ndarray:
    """With unit rms, and the same power in each octave."""
    import healpy as hp

    ell = hp.Alm.getlm(3 * NSIDE - 1)[0]
    values = hp.alm2map(rng.standard_normal(2 * len(ell)).view(complex) / np.maximum(ell, 1), NSIDE)
    return values / values.std()


def sky_of(maps_k: Mapping[float, np.ndarray]) -> Sky:
    """A power law in each pixel, through maps by MHz."""
    logs, places = (
        np.log(np.array(list(maps_k.values())) - T_CMB_K),
        np.log(np.array(list(maps_k)) / PIVOT_MHZ),
    )
    if len(places) == 1:
        return Sky(np.exp(logs[0] - _INDEX * places[0]), np.full(logs.shape[1], _INDEX))
    index, level = np.polyfit(places, logs, 1)
    return Sky(np.exp(level), index)


def synthetic_sky(number: int) -> Sky:
    """A halo and a plane that brightens towards the centre, with clumps. Numbers differ as two surveys' maps might."""
    import healpy as hp

    centre, _, height = hp.pix2vec(NSIDE, np.arange(12 * NSIDE**2))
    plane, shared, own = (
        np.exp(-abs(height) / 0.14),
        stream(0, "drift", "sky", 0),
        stream(0, "drift", "own sky", number),
    )
    level = (1200 + 500 * centre + 4500 * plane * np.exp(1.6 * centre)) * np.exp(
        0.2 * _field(shared) + 0.08 * _field(own)
    )
    return Sky(level, _INDEX + 0.1 * plane + 0.04 * _field(own))


def _horizontal(latitude_deg: float, lst_hours: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Azimuth and elevation (time, pixel)."""
    import healpy as hp

    polar, right_ascension = hp.Rotator(coord="GC")(*hp.pix2ang(NSIDE, np.arange(12 * NSIDE**2)))
    hour, latitude = np.radians(15 * lst_hours)[:, None] - right_ascension, np.radians(latitude_deg)
    to_pole, to_meridian = np.cos(polar), np.sin(polar) * np.cos(hour)
    north = to_pole * np.cos(latitude) - to_meridian * np.sin(latitude)
    up = to_pole * np.sin(latitude) + to_meridian * np.cos(latitude)
    return np.arctan2(-np.sin(polar) * np.sin(hour), north), np.arcsin(up.clip(-1, 1))


def bin_centres(bins: int) -> np.ndarray:
    """In hours. The first bin starts at 0."""
    return (np.arange(bins) + 0.5) * 24 / bins


class Telescope(NamedTuple):
    """A beam at a site, averaged over each bin. It is a polynomial in frequency: its own steps would be a ripple."""

    weights: np.ndarray  # (the beam and then its distortions, bin, power of frequency, pixel)
    ends_mhz: np.ndarray  # of the polynomial's range

    @classmethod
    def of(
        cls, beam: Beam, frequency_mhz: np.ndarray, *, latitude_deg: float, azimuth_deg: float, bins: int
    ) -> Telescope:
        own = beam.frequency_mhz
        used = slice(
            max(np.searchsorted(own, frequency_mhz[0] * (1 - MARGIN), "right") - 1, 0),
            np.searchsorted(own, frequency_mhz[-1] * (1 + MARGIN)) + 1,
        )
        ends, count = own[used][[0, -1]], len(own[used])
        fit = np.linalg.pinv(
            legvander(np.interp(own[used], ends, [-1, 1]), min(count - 1, 4 + count // 4, 16))
        )
        steps, weights = -(-_STEPS_PER_DAY // bins), []
        for times in bin_centres(bins * steps).reshape(bins, steps):
            azimuth, elevation = _horizontal(latitude_deg, times)
            power = (
                beam.power(azimuth - np.radians(azimuth_deg), elevation.clip(0))[..., used]
                * (elevation > 0)[..., None]
            )
            power /= power.sum(axis=1, keepdims=True)
            east, north = np.cos(elevation) * [np.sin(azimuth), np.cos(azimuth)]
            low = east**2 + north**2
            shapes = [
                np.ones_like(low),
                2 * east,
                2 * north,
                2 * low,
                2 * (east**2 - north**2),
                4 * east * north,
                4 * low**4,
            ]
            weights.append(np.einsum("jtp,tpk->jkp", shapes, power @ fit.T, optimize=True) / steps)
        return cls(np.stack(weights, axis=1), ends)

    def scan(
        self, sky: Sky, frequency_mhz: np.ndarray, doubts: Doubts, rng: np.random.Generator
    ) -> np.ndarray:
        """Of a sky, a beam and an ionosphere that are drawn about these."""
        nodes, between = _sky_nodes(frequency_mhz.tobytes())
        # Surveys disagree most in the plane, where gas absorbs and emits: so errors also follow the brightness.
        logs = np.log(sky.temperature_k)
        bright = (logs - logs.mean()) / (logs.std() or 1)
        level = sky.temperature_k * np.exp(
            doubts.sky * (_field(rng) + 0.3 * rng.standard_normal(len(logs)) + rng.normal(0, 0.5))
            + doubts.sky * rng.normal() * bright
        )
        index = sky.spectral_index + doubts.index * (_field(rng) + rng.normal() + rng.normal() * bright)
        curvature = doubts.curvature * (0.4 * (_field(rng) + rng.normal() * bright) + rng.normal())
        spectra = level[:, None] * np.exp(
            index[:, None] * nodes
            + curvature[:, None] * nodes**2
            + 0.2 * doubts.curvature * rng.normal() * nodes**3
        )
        stretched = frequency_mhz * (1 + doubts.stretch * rng.normal())
        powers = legvander(
            2 * (stretched - self.ends_mhz[0]) / np.ptp(self.ends_mhz) - 1, self.weights.shape[2] - 1
        )
        smooth = legvander(np.linspace(-1, 1, len(frequency_mhz)), 3) * 0.4 ** np.arange(4)
        amounts = np.vstack(
            [
                np.ones(len(smooth)),
                doubts.pattern * rng.standard_normal((len(self.weights) - 1, 4)) @ smooth.T,
            ]
        )
        seen = self.weights.reshape(-1, len(level)) @ np.column_stack([spectra, np.ones(len(level))])
        seen = np.einsum("jf,jbfn->bfn", amounts, powers @ seen.reshape(*self.weights.shape[:3], -1))
        antenna = np.sum(seen[..., :-1] * between, axis=2) / seen[..., -1] + T_CMB_K
        each = np.exp(0.3 * rng.normal() + 0.3 * rng.standard_normal((len(antenna), 1)))
        passing = transmission(frequency_mhz, doubts.ionosphere * each)
        electrons_k = rng.normal(800, 150, (len(antenna), 1))
        return (antenna * passing + electrons_k * (1 - passing)) * (
            1 + doubts.gain * smooth @ rng.standard_normal(4)
        )


def transmission(frequency_mhz: np.ndarray, depth: float | np.ndarray) -> np.ndarray:
    """Of the ionosphere, for an optical depth at PIVOT_MHZ."""
    return np.exp(-depth * (frequency_mhz / PIVOT_MHZ) ** -2)


@cache
def _sky_nodes(frequency_bytes: bytes) -> tuple[np.ndarray, np.ndarray]:
    """ln(nu / pivot) at Chebyshev's points, and the matrix (channel, node) that interpolates a sky between them."""
    logs = np.log(np.frombuffer(frequency_bytes) / PIVOT_MHZ)
    count = _SKY_NODES + 4 * int(np.ptp(logs))
    points = np.polynomial.chebyshev.chebpts1(count)
    nodes, places = np.interp(points, [-1, 1], logs[[0, -1]]), np.interp(logs, logs[[0, -1]], [-1, 1])
    between = legvander(places, count - 1) @ np.linalg.inv(legvander(points, count - 1))
    return nodes, between * np.exp(_INDEX * (logs[:, None] - nodes))
