"""Mock spectra and drift scans in the EDGES band. Nothing here imports hpcsim."""

import lzma

import healpy as hp
import numpy as np
from scipy.interpolate import CubicSpline
from scipy.ndimage import map_coordinates
from scipy.signal import lfilter
from scipy.spatial.transform import Rotation

MHZ = 50.012207 + 0.390625 * np.arange(3, 126)
X = MHZ / 75
FOREGROUND = X**-2.5 * (1570 - 90 * np.log(X) - 30 * np.log(X) ** 2) - 5 * X**-4.5 + 8 * X**-2
DEPTH = 0.5
_EXPONENT = 4 * ((MHZ - 78) / 19) ** 2 * np.log(-np.log((1 + np.exp(-7)) / 2) / 7)
TROUGH = -DEPTH * (1 - np.exp(-7 * np.exp(_EXPONENT))) / (1 - np.exp(-7))
TRUTH = {"A": DEPTH, "nu0": 78, "w": 19, "tau": 7}


def noise(rng, mk, correlation=0.0):
    return (
        mk / 1000 * lfilter([np.sqrt(1 - correlation**2)], [1, -correlation], rng.standard_normal(323))[200:]
    )


def _wave(rng, periods_mhz=(10, 25), along=MHZ):
    return np.sin(2 * np.pi * (along / rng.uniform(*periods_mhz) + rng.random()))


def _sign(rng):
    return rng.choice([-1, 1])


# Each gives what to add to a sky (..., channel), in K.
FLAWS = {
    "none": lambda rng, sky: 0,
    "ripple": lambda rng, sky: rng.uniform(0, 0.1) * _wave(rng, (5, 30)),
    "damped": lambda rng, sky: 0.06 * X**-4 * _wave(rng),
    "chirped": lambda rng, sky: 0.1 * _wave(rng, (10, 20), (MHZ - 75) * (1 + 0.008 * (MHZ - 75))),
    "gain": lambda rng, sky: 1e-4 * sky * _wave(rng),
    "two-ripples": lambda rng, sky: 0.08 * (_wave(rng) + _wave(rng)),
    "step": lambda rng, sky: 0.2 * _sign(rng) * (rng.uniform(60, 90) < MHZ),
}
# These played no part in the choice of the likelihood or of its priors.
UNSEEN_FLAWS = {
    # Of the ground plane: a Lorentzian in the gain, 2 to 6 MHz wide.
    "resonance": lambda rng, sky: (
        1e-4 * _sign(rng) * sky / (1 + ((MHZ - rng.uniform(55, 95)) / rng.uniform(1, 3)) ** 2)
    ),
    # A wave that bounces many times in a cable, so that its ripple has overtones.
    "overtones": lambda rng, sky: 0.06 / (1 + 0.7 * _wave(rng)),
    # Where two pieces of a calibration meet.
    "kink": lambda rng, sky: 0.02 * _sign(rng) * abs(MHZ - rng.uniform(60, 90)),
    # A polarized sky that leaks in, with a rotation measure of 0.3 to 1.5 rad/m².
    "faraday": lambda rng, sky: 5e-5 * sky * _wave(rng, (np.pi / 1.5, np.pi / 0.3), (299.79 / MHZ) ** 2),
    # Faint transmitters that flagging missed, most of them in the FM band.
    "interference": lambda rng, sky: (
        rng.exponential(0.1, len(MHZ)) * (rng.random(len(MHZ)) < np.where(MHZ > 87.5, 0.3, 0.02))
    ),
}


def released(data):
    _, weights, sky = np.loadtxt(
        data / "edges/figure1_plotdata.csv", delimiter=",", skiprows=1, usecols=(0, 1, 2)
    ).T
    return sky[weights > 0]


def sinusoid_fit(data):
    """Six terms of x^(n - 2.5) and a sinusoid of 12.5 MHz fitted to the release, as in Hills et al. (2018)."""
    phase = 2 * np.pi * MHZ / 12.5
    design = np.column_stack([X[:, None] ** (np.arange(6) - 2.5), np.sin(phase), np.cos(phase)])
    return design @ np.linalg.lstsq(design, released(data))[0]


def through_the_beam(data):
    """(sidereal time, channel): EDGES's own simulation of its beam on a sky with no signal."""
    with np.load(next(data.glob("edges/Lowband_*.npz"))) as file:
        mhz, spectra = file["freqs"], file["sky_temp"]
    return CubicSpline(mhz, spectra * mhz**2.5, axis=1)(MHZ) / MHZ**2.5


def sky_maps(data, nside, frequencies=(45, 408)):
    """The 2016 Global Sky Model in K, by MHz."""
    maps, spectra = (np.loadtxt(data / "gsm2016" / name) for name in ("lowres_maps.txt", "spectra.txt"))
    per_kelvin = 2 * 1.380649e-23 * (spectra[0] * 1e9 / 299792458) ** 2 * 1e20
    nearest = {mhz: abs(1000 * spectra[0] - mhz).argmin() for mhz in frequencies}
    kelvin = {mhz: spectra[1, j] * spectra[2:, j] @ maps / per_kelvin[j] for mhz, j in nearest.items()}
    return {
        mhz: hp.ud_grade(values, nside, order_in="NEST", order_out="RING") for mhz, values in kelvin.items()
    }


class Scans:
    """In 12 bins at the EDGES site, of one map with one index, through a beam that is turned and tilted."""

    def __init__(self, data, *, map_mhz, turn_deg, tilt_deg, nside=32):
        with lzma.open(data / "edges/beam_low_default.txt.xz", "rt") as file:
            cube = 10 ** (np.loadtxt(file, usecols=range(2, 93)).reshape(31, 360, 91)[4:] / 10)
        smooth = np.linalg.pinv(self._powers(np.arange(48.0, 101, 2))) @ cube.reshape(27, -1)
        sky = (sky_maps(data, nside, [map_mhz])[map_mhz] - 2.7255) * (75 / map_mhz) ** -2.55
        stars = hp.Rotator(coord="GC").mat @ np.array(hp.pix2vec(nside, np.arange(len(sky))))
        askew, sums = Rotation.from_euler("xz", [turn_deg, tilt_deg], degrees=True), []
        for degrees in (np.arange(144) + 0.5) * 2.5:
            local = Rotation.from_euler("zy", [-degrees, -26.7], degrees=True).as_matrix() @ stars
            up, east, north = askew.as_matrix() @ local[:, (seen := local[0] > 0)]
            places = np.degrees([np.arctan2(east, north) % (2 * np.pi), np.arcsin(up.clip(0, 1))])
            beam = [
                map_coordinates(np.vstack([one, one[:1]]), places, order=1)
                for one in smooth.reshape(-1, 360, 91)
            ]
            sums.append(beam @ np.column_stack([sky[seen], np.ones(seen.sum())]))
        self.sums = np.array(sums)

    @staticmethod
    def _powers(mhz):
        return np.polynomial.chebyshev.chebvander((mhz - 74) / 26, 11)

    def draw(self, rng, mk):
        """(bin, channel), with the noise `mk` on the bins' mean at 75 MHz; and the ionosphere's transmission."""
        weighted, total = np.moveaxis(self._powers(MHZ * rng.normal(1, 0.01)) @ self.sums, 2, 0)
        sky = (weighted / total).reshape(12, 12, -1).mean(axis=1) * X**-2.55 + 2.7255
        passing = np.exp(-0.01 * rng.lognormal(0, 0.3, (12, 1)) * X**-2)
        scan = sky * passing + 800 * (1 - passing)
        return scan * (
            1 + mk / 1000 * np.sqrt(12) / scan[:, 61].mean() * rng.standard_normal(scan.shape)
        ), passing
