"""The linear first step of `robust`: channel differences, which hold no CMB, and an ILC's map, which does.

It works in float64, since the Galaxy is up to a million times what it leaves. docs/robust.md has the method.
"""

from itertools import product
from typing import Any, NamedTuple

import numpy as np

from hpcsim.bmode.emission import ame_spectrum, dust_spectrum, synchrotron_spectrum
from hpcsim.bmode.harmonics import LMIN, Modes, count_modes, per_mode
from hpcsim.bmode.ilc import bin_averages
from hpcsim.bmode.inference.cleaning.angles import combine_turned, complex_spectra, fit_turns
from hpcsim.bmode.inference.cleaning.checks import Checks
from hpcsim.bmode.inference.cleaning.noise import NoiseFit
from hpcsim.bmode.inference.spectra import last_low_multipole
from hpcsim.bmode.instrument import Instrument
from hpcsim.bmode.sky.effects import Calibration

MAX_COMPONENTS = 10
# µK_RJ² of dust at 353 GHz, at the highest multipoles and at the lowest. Each gives typical slopes.
_FAMILY_POWERS = (0.02, 1.0)
SLOPES = 2 + len(_FAMILY_POWERS)
_UNIT_POWER = 20  # times the least noise of any combination of channels: about what cleaning leaves
_SLOPE_VARIANCE = 0.003  # of the slope that is fitted on pure noise
_LEAST_ANGLE_DEG = 0.05


def count_components(channels: int) -> int:
    return min(MAX_COMPONENTS, channels - 3)


def map_unit(instrument: Instrument) -> float:
    """Of whatever holds the CMB, in µK_CMB."""
    return float(np.sqrt(_UNIT_POWER / np.sum(np.radians(instrument.depth_uk_arcmin / 60) ** -2)))


class Separated(NamedTuple):
    """Of a batch of skies. Harmonics are divided by the root of `redness`, so that their noise is nearly white.

    The differences are in units of their noise. Whatever holds the CMB is in `map_unit`.
    """

    differences: Any  # (component, E and B, mode), brightest first
    rest: Any  # (mode): the ILC's B
    templates: Any  # (component + 1, low mode): each adds to `rest` with a unit Gaussian amplitude
    weights: Any  # (1 + component, channel): of `rest` and the differences, on channels over their depth
    noise: Any  # (channel, ell), in units of the depth squared
    redness: Any  # (ell)
    power: Any  # (component): of B at the high multipoles
    slopes: Any  # (SLOPES, component): of the ILC on each difference: fitted, best, and typical


class Findings(NamedTuple):
    """What the network is not told, for each sky."""

    angle_deg: np.ndarray  # the common error of the polarization angles
    checks: np.ndarray  # packed


def _typical_spectra(instrument: Instrument) -> np.ndarray:
    """The covariance (channel, channel) of a wide range of emission laws, for unit power of dust."""
    dust = list(product(np.linspace(1.2, 1.9, 6), np.linspace(14, 26, 5)))
    synchrotron = list(product(np.linspace(-3.4, -2.7, 6), (-0.1, 0, 0.05)))
    ame = list(product(np.log([18, 24, 32]), (0.35, 0.6)))

    def emission(ghz: float) -> np.ndarray:
        return np.array(
            [dust_spectrum(ghz, *law) / len(dust) ** 0.5 for law in dust]
            + [3 * synchrotron_spectrum(ghz, *law) / len(synchrotron) ** 0.5 for law in synchrotron]
            + [0.5 * ame_spectrum(ghz, *law) / len(ame) ** 0.5 for law in ame]
        )

    laws = np.array([instrument.observe(emission, channel) for channel in range(len(instrument))])
    return laws @ laws.T


class Separator:
    def __init__(self, instrument: Instrument, lmax: int, calibration: Calibration) -> None:
        self.components, self._low = count_components(len(instrument)), count_modes(last_low_multipole(lmax))
        self._fit = NoiseFit(instrument, lmax, self.components, _typical_spectra(instrument))
        self.depth = np.sqrt(self._fit.white[:, 0])
        self.unit = map_unit(instrument)
        shares = self._fit.modes * np.array([np.array(self._fit.edges[1:]) > edge for edge in (0, lmax // 2)])
        self._check_shares = shares / shares.sum(axis=1, keepdims=True)
        self._check_noise = (
            self._check_shares[1] @ bin_averages(self._fit.edges) @ instrument.noise_spectra(lmax).T
        )
        self._phase = 2 * np.radians(max(calibration.angle_rms_deg, _LEAST_ANGLE_DEG))
        self._common_phase = np.hypot(2 * np.radians(calibration.common_angle_rms_deg), 3 * self._phase)
        solved = [
            np.linalg.inv(p * _typical_spectra(instrument) + np.diag(self.depth**2)).sum(1)
            for p in _FAMILY_POWERS
        ]
        self._typical_weights = np.array([weights / weights.sum() for weights in solved])

    @staticmethod
    def axes(channels: int, lmax: int) -> dict[str, dict[str, int]]:
        """Of each array of `Separated`, after the sky."""
        component = {"component": count_components(channels)}
        channel, ell = {"channel": channels}, {"ell": lmax - 1}
        mode, combination = {"mode": count_modes(lmax)}, {"combination": count_components(channels) + 1}
        return Separated(
            differences=component | {"field": 2} | mode,
            rest=mode,
            templates=combination | {"low_mode": count_modes(last_low_multipole(lmax))},
            weights=combination | channel,
            noise=channel | ell,
            redness=ell,
            power=component,
            slopes={"slope": SLOPES} | component,
        )._asdict()

    def __call__(self, sky: Modes) -> tuple[Separated, Findings]:
        """From harmonics (sky, channel, mode) in µK_CMB with no beam."""
        assert sky.e is not None
        fields = np.stack([sky.e, sky.b], axis=2)
        spectra = complex_spectra(fields, self._fit.edges)
        whole, finest = np.einsum("ab,sbcd->ascd", self._check_shares, spectra)
        turns = fit_turns(whole, self.depth, self._phase)
        products = turns[:, :, None] * turns[:, None].conj()
        checks = Checks.measure((whole * products).real, (finest * products).real, self._check_noise)
        spectra = (spectra * products[:, None]).real.copy()
        binned, noise = self._fit(spectra)
        keeping, removing, _ = self._fit.components(spectra, binned)
        removing, typical = self._chosen(keeping, removing)
        redness = np.einsum("sc,scl->sl", keeping**2, noise)
        redness /= keeping**2 @ self._fit.white
        redness /= redness[:, -1:]
        shares = np.sqrt(self._whitened_share(removing, noise, redness))[:, None]
        removing = removing * shares.mT
        mixing = np.concatenate([keeping[:, None] / self.unit, removing], axis=1)
        mixed = combine_turned(mixing * turns[:, None], fields) / per_mode(np.sqrt(redness))[:, None, None]
        rest, fitted, templates, angle = self._regress(mixed[:, 0], mixed[:, 1:])

        power = np.mean(mixed[:, 1:, 1, self._low :] ** 2, axis=2)
        slopes = self._slopes(fitted, power, typical / shares)
        sign = np.where(slopes[:, 1:2] < 0, -1, 1)  # an eigenvector has no sign of its own
        weights = np.concatenate([mixing[:, :1] - fitted[:, None] @ removing, removing * sign.mT], axis=1)
        return Separated(
            differences=mixed[:, 1:] * sign.mT[..., None],
            rest=rest,
            templates=templates,
            weights=weights * self.depth,
            noise=noise / redness[:, None] / self.depth[:, None] ** 2,
            redness=redness,
            power=power,
            slopes=slopes * sign,
        ), Findings(angle, checks.pack())

    def _chosen(self, keeping: np.ndarray, removing: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The differences to keep, and the slope (sky, power, component) that typical spectra have on each.

        After the brightest, the eigenvectors are those of the noise. So the last ones are taken where a
        foreground too faint to see would show, if it reached the ILC's map.
        """
        laws = np.linalg.inv(np.concatenate([keeping[:, None], removing], axis=1) * self.depth)[..., 1:]
        slopes = -(self._typical_weights * self.depth) @ laws / self.unit
        bright = self.components - len(_FAMILY_POWERS)
        faint = np.linalg.qr(slopes[..., bright:].mT)[0].mT
        return (
            np.concatenate([removing[:, :bright], faint @ removing[:, bright:]], axis=1),
            np.concatenate([slopes[..., :bright], slopes[..., bright:] @ faint.mT], axis=2),
        )

    def _slopes(self, fitted: np.ndarray, power: np.ndarray, typical: np.ndarray) -> np.ndarray:
        """Noise dilutes the fitted slope of a faint difference. Its true slope then leans on the typical one."""
        guess, signal = typical.mean(axis=1), np.maximum(1 - 1 / power, 0)
        trust = (0.1 + 0.3 * abs(guess)) ** 2 * power / _SLOPE_VARIANCE
        best = (guess + trust * signal * fitted) / (1 + trust * signal**2)
        return np.concatenate([fitted[:, None], best[:, None], typical], axis=1)

    @staticmethod
    def _whitened_share(removing: np.ndarray, noise: np.ndarray, redness: np.ndarray) -> np.ndarray:
        """The factor on each difference's power that leaves it unit noise, once divided by `redness`."""
        modes = 2 * np.arange(LMIN, LMIN + redness.shape[1]) + 1
        return modes.sum() / ((removing**2 @ noise / redness[:, None]) @ modes)

    def _regress(self, keeping: np.ndarray, differences: np.ndarray) -> tuple[np.ndarray, ...]:
        """Fit B at the high multipoles with the differences, and with the cleaned E that a common angle leaks.

        Some 2,000 modes decide eleven numbers, so little of the CMB goes. Their error gives the templates.
        """
        low, (e, b) = self._low, keeping.swapaxes(0, 1)
        high = differences[:, :, 1, low:]
        first = np.linalg.solve(high @ high.mT, high @ b[:, low:, None]).mT
        cleaned_e = e[:, None] - first @ differences[:, :, 0]
        variance = np.mean((b[:, low:] - (first @ high)[:, 0]) ** 2, axis=1)
        design = np.concatenate([differences[:, :, 1], cleaned_e], axis=1)
        gram = design[..., low:] @ design[..., low:].mT
        gram[:, -1, -1] += variance / self._common_phase**2
        fitted = np.linalg.solve(gram, design[..., low:] @ b[:, low:, None]).mT
        rest = b - (fitted @ design)[:, 0]
        templates = (
            np.linalg.solve(np.linalg.cholesky(gram), design[..., :low])
            * rest[:, None, low:].std(axis=2)[..., None]
        )
        return rest, fitted[:, 0, :-1], templates, np.degrees(np.arctan(fitted[:, 0, -1])) / 2
