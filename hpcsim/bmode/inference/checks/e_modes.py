"""The CMB's E modes as a test of the maps.

They are bright and known, so whatever mixes, blurs or rescales Q and U shows in them. docs/own-data.md has the method.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import chdtrc

from hpcsim.bmode.harmonics import Modes, multipoles, per_mode, spectrum
from hpcsim.bmode.ilc import combine, covariance, ilc_weights
from hpcsim.bmode.sky.effects import Calibration
from hpcsim.bmode.sky.survey.coverage import WholeSky

REFUSED = 1e-4  # a p-value
_MOST_E_OVER_B = 3.0  # in what cleaning leaves. Noise has 1, tensor modes up to 2, and Galaxies 1.2 to 3
_RESIDUAL_SCATTER = 0.2  # of its power in a band, beyond a Gaussian's: a Galaxy has few bright places
_THEORY_ERROR = 0.02  # of EE, in each band and again in all: the cosmology, and a footprint's edges
_TAU_ERROR, _TAU_ELL = 0.4, 15  # what Planck's error of tau makes of EE, and where that ends
_OWN_ERRORS = (
    3.0  # about the norm of the weights, through which the channels' own errors pass for common ones
)
_ANGLE_SIGMAS, _LEAST_ANGLE_DEG = (
    5.0,
    3.0,
)  # of the error that a job allows. A smaller angle is fitted and removed
_CLEAR_SIGMAS = 5.0  # of EE above BB. Without that, maps that mix E and B would pass too
_MIXED = 0.5  # of the theory. What mixes E and B leaves less, and what blurs or rescales them mostly more


@dataclass(frozen=True)
class EModes:
    """Band powers in µK² of a map that is cleaned with one weight a channel, above the low multipoles."""

    edges: np.ndarray
    theory: np.ndarray  # of EE
    ee: np.ndarray  # less BB, which stands for the noise
    ee_sigma: np.ndarray
    eb: np.ndarray
    eb_sigma: np.ndarray
    angle_deg: float  # that leaves no EB
    angle_sigma_deg: float
    angle_limit_deg: float
    level: np.ndarray  # of `ee` over the theory, once that angle is undone
    p_value: float  # of EE and EB together, likewise
    is_clear: bool  # whether the test could tell

    @property
    def fault(self) -> str:
        """What is wrong with the maps and its likely causes, or nothing."""
        if self.p_value < REFUSED:
            found = (
                f"The cleaned EE less BB is {self.level[0]:.2f} times the CMB's at ell = {self.edges[0]} to "
                f"{self.edges[1] - 1}, and {self.level[-1]:.2f} times at {self.edges[-2]} to {self.edges[-1] - 1}"
            )
            causes = "an undeclared beam, smoothing, filter or mask"
            if np.median(self.level) < _MIXED:
                causes = "the sign of U (POLCCONV), Q and U swapped or not turned with the frame, or maps with no CMB"
            return f"{found}. Likely causes: the pixel order (ORDERING), a unit or a gain, {causes}"
        if self.is_clear and abs(self.angle_deg) > max(self.angle_limit_deg, 4 * self.angle_sigma_deg):
            return (
                f"E and B are as if every polarization angle were off by {abs(self.angle_deg):.2g} degrees. "
                "Likely causes: the angles' calibration; at 45 degrees, Q and U swapped and one with the wrong sign, "
                "or maps with no E modes"
            )
        return ""


class EModeTest:
    """`theory` is EE (ell), and `calibration` what is not known of the gains and the angles."""

    def __init__(self, theory: np.ndarray, coverage: WholeSky, calibration: Calibration) -> None:
        scales, ell = coverage.scales, multipoles(coverage.scales.lmax)
        first = scales.step_bands[scales.low_steps]
        self._edges = np.array(scales.edges[first:])
        self._averages = (scales.band_averages @ scales.step_averages)[first:]
        self._modes = np.diff(self._edges**2) * (self._averages @ coverage.edge_loss**2) * coverage.share
        self._focus = per_mode((ell >= self._edges[0]) / np.sqrt(theory))
        by_tau = theory * _TAU_ERROR / (1 + (ell / _TAU_ELL) ** 8)
        self._expected, by_tau = np.array([theory, by_tau]) @ (self._averages @ coverage.coupling).T
        gain = np.hypot(calibration.common_gain_rms, _OWN_ERRORS * calibration.gain_rms)
        shifts = np.array([self._expected * np.hypot(2 * gain, _THEORY_ERROR), by_tau])
        self._theory_covariance = shifts.T @ shifts + np.diag(_THEORY_ERROR * self._expected) ** 2
        angle = np.hypot(calibration.common_angle_rms_deg, _OWN_ERRORS * calibration.angle_rms_deg)
        self._angle_limit_deg = max(_ANGLE_SIGMAS * float(angle), _LEAST_ANGLE_DEG)

    def _spectra(self, field: np.ndarray, channels: int) -> np.ndarray:
        """EE, BB and EB of E + iB. The weights fit a little of B's noise, and miss E's by as much."""
        e, b, fitted = field.real, field.imag, (channels - 1) / self._modes.sum()
        bb = spectrum(b) * (1 + fitted) / (1 - min(fitted, 0.5))
        return np.array([spectrum(e), bb, (spectrum(e + b) - spectrum(e - b)) / 4]) @ self._averages.T

    def __call__(self, sky: Modes) -> EModes:
        """From pure harmonics (channel, mode)."""
        assert sky.e is not None
        modes, expected = self._modes, self._expected
        weights = ilc_weights(covariance(sky.b * self._focus))  # from B alone, so that they take no E away
        field, shares = combine(weights, sky.e) + 1j * combine(weights, sky.b), modes / expected
        raw_ee, raw_bb, raw_eb = self._spectra(field, len(weights))
        angle = np.arctan2(2 * shares @ raw_eb, shares @ (raw_ee - raw_bb)) / 4
        ee, bb, eb = self._spectra(field * np.exp(-2j * angle), len(weights))

        total = expected + bb
        variance = 2 * (total**2 + bb**2) / modes + (_RESIDUAL_SCATTER * bb) ** 2
        eb_sigma = np.sqrt(total * bb / modes)
        nearest = np.clip(ee, total, expected + _MOST_E_OVER_B * bb)
        miss = 3 * (np.cbrt(ee / nearest) - 1) * total  # a chi-square variable's cube root is nearly Gaussian
        chi_square = miss @ np.linalg.solve(np.diag(variance) + self._theory_covariance, miss)
        return EModes(
            edges=self._edges,
            theory=expected,
            ee=raw_ee - raw_bb,
            ee_sigma=np.sqrt(variance),
            eb=raw_eb,
            eb_sigma=eb_sigma,
            angle_deg=float(np.degrees(angle)),
            angle_sigma_deg=float(np.degrees(np.linalg.norm(shares * eb_sigma) / modes.sum() / 2)),
            angle_limit_deg=self._angle_limit_deg,
            level=(ee - bb) / expected,
            p_value=float(chdtrc(2 * len(modes) - 1, chi_square + np.sum((eb / eb_sigma) ** 2))),
            is_clear=bool(modes @ np.log(ee / bb) > _CLEAR_SIGMAS * 2 * np.sqrt(modes.sum())),
        )
