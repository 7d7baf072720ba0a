"""The linear first step of `robust`: channel differences, which hold no CMB, and an ILC's map, which does.

It works in float64, since the Galaxy is up to a million times what it leaves. docs/robust.md has the method.
"""

from itertools import product
from typing import Any, NamedTuple

import numpy as np

from hpcsim.bmode.emission import ame_spectrum, dust_spectrum, synchrotron_spectrum
from hpcsim.bmode.harmonics import Modes, count_modes, multipoles, per_mode
from hpcsim.bmode.inference import tuning
from hpcsim.bmode.inference.cleaning.angles import combine_turned, complex_spectra, fit_turns
from hpcsim.bmode.inference.cleaning.noise import NoiseFit
from hpcsim.bmode.instrument import Instrument
from hpcsim.bmode.sky.effects import Calibration
from hpcsim.bmode.sky.observatory import Observatory
from hpcsim.bmode.sky.survey.coverage import ObservedAlm
from hpcsim.bmode.sky.survey.low_modes import count_dense

SLOPES = 2 + len(tuning.FAMILY_POWERS)
_LEAST_ANGLE_DEG = 0.05


def count_components(channels: int) -> int:
    return min(tuning.MAX_COMPONENTS, channels - 1)


def map_unit(observatory: Observatory) -> float:
    """Of whatever holds the CMB, in µK_CMB: the noise of a typical channel, which is about what cleaning leaves."""
    white = (
        np.radians(observatory.instrument.depth_uk_arcmin / 60) ** 2
        * observatory.coverage.noise_factors[:, -1]
    )
    return float(np.mean(1 / white) ** -0.5)


def stacked(sky: Modes) -> np.ndarray:
    assert sky.e is not None
    return np.stack([sky.e, sky.b], axis=-2)


def noise_fit(observatory: Observatory) -> NoiseFit:
    return NoiseFit(observatory.instrument, observatory.coverage, _typical_spectra(observatory.instrument))


class Separated(NamedTuple):
    """Of a batch of skies. Harmonics are divided by the root of `noise_shape`, so that their noise is nearly white.

    The differences are in units of their noise. Whatever holds the CMB is in `map_unit`.
    """

    differences: Any  # (component, E and B, mode), plain, brightest first
    ilc_alm: Any  # (mode): the ILC's pure B
    templates: Any  # (component + 1, dense mode): each adds to `ilc_alm` with a unit Gaussian amplitude
    weights: Any  # (1 + component, channel): of `ilc_alm` and the differences, on channels over their depth
    noise: Any  # (channel, ell), in units of the depth squared
    noise_shape: Any  # (ell)
    power: Any  # (component): of B at the high multipoles
    slopes: Any  # (SLOPES, component): of the ILC on each difference: fitted, best, and typical
    pure: Any = None  # (component, mode): the differences' pure B, on a cut sky

    @property
    def pure_b(self) -> Any:
        return self.differences[:, :, 1] if self.pure is None else self.pure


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
    def __init__(self, observatory: Observatory, calibration: Calibration) -> None:
        instrument, coverage, scales = observatory.instrument, observatory.coverage, observatory.scales
        self.components, self._fit = count_components(len(instrument)), noise_fit(observatory)
        self.depth, self.unit, self._is_cut = self._fit.depth, map_unit(observatory), coverage.is_cut
        self._low, self._dense = count_modes(scales.last_low), count_dense(scales, is_cut=coverage.is_cut)
        # Fits give less weight to the multipoles at which beams raise the noise.
        ell = multipoles(scales.lmax)
        focus = (ell > scales.last_low) / np.mean(instrument.beams(scales.lmax) ** -2, axis=0)
        self._shares = focus * (2 * ell + 1) / (focus @ (2 * ell + 1))
        self._focus = per_mode(np.sqrt(self._shares / (2 * ell + 1)))[self._low :]
        self.modes = coverage.share / np.sum(self._focus**4)  # that decide the ILC's weights
        self._used = per_mode(ell >= scales.lmin)
        upper = np.array(self._fit.edges[1:]) > scales.lmax // 2
        shares = self._fit.modes * np.array([np.ones(len(upper)), upper])
        self._check_shares = shares / shares.sum(axis=1, keepdims=True)
        self.finest_noise = self._check_shares[1] @ self._fit.averages @ observatory.noise.T
        self._phase = 2 * np.radians(max(calibration.angle_rms_deg, _LEAST_ANGLE_DEG))
        self._common_phase = np.hypot(2 * np.radians(calibration.common_angle_rms_deg), 3 * self._phase)
        solved = [
            np.linalg.inv(p * _typical_spectra(instrument) + np.diag(self.depth**2)).sum(1)
            for p in tuning.FAMILY_POWERS
        ]
        self._typical_weights = np.array([weights / weights.sum() for weights in solved])

    @staticmethod
    def axes(observatory: Observatory) -> dict[str, dict[str, int]]:
        """Of each array of `Separated`, after the sky."""
        channels, lmax, is_cut = len(observatory.instrument), observatory.lmax, observatory.coverage.is_cut
        component = {"component": count_components(channels)}
        channel, ell = {"channel": channels}, {"ell": lmax - 1}
        mode, combination = {"mode": count_modes(lmax)}, {"combination": count_components(channels) + 1}
        axes = Separated(
            differences=component | {"field": 2} | mode,
            ilc_alm=mode,
            templates=combination | {"dense_mode": count_dense(observatory.scales, is_cut=is_cut)},
            weights=combination | channel,
            noise=channel | ell,
            noise_shape=ell,
            power=component,
            slopes={"slope": SLOPES} | component,
            pure=component | mode if is_cut else None,
        )
        return {name: own for name, own in axes._asdict().items() if own}

    def _noise(
        self, spectra: np.ndarray, nulls: Modes | None, products: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        if nulls is None:
            return self._fit(spectra)
        count = nulls.b.shape[1]
        own = np.mean(
            [complex_spectra(null, self._fit.edges) for null in stacked(nulls).swapaxes(0, 1)], axis=0
        )
        binned, noise = self._fit.of_nulls(own := (own * products[:, None]).real, count)
        excess = self._fit.excess(spectra, own, count, binned)
        return binned * (excess @ self._fit.averages.T)[..., None], noise * excess[:, None]

    def __call__(self, sky: ObservedAlm) -> tuple[Separated, dict[str, np.ndarray]]:
        """And what the network is not told: the common `angle_deg` (sky, estimate and error), and the channels'
        `covariances` (sky, over all multipoles and over the highest, channel, channel)."""
        fields = stacked(sky.pure)
        spectra = complex_spectra(fields, self._fit.edges)
        whole, finest = np.einsum("ab,sbcd->ascd", self._check_shares, spectra)
        turns = fit_turns(whole, self.depth, self._phase)
        products = turns[:, :, None] * turns[:, None].conj()
        spectra = (spectra * products[:, None]).real.copy()
        binned, noise = self._noise(spectra, sky.nulls, products)
        keeping, removing, _ = self._fit.components(spectra, binned)
        removing, typical = self._chosen(keeping, removing)
        noise_shape = np.einsum("sc,scl->sl", keeping**2, noise)
        noise_shape /= keeping**2 @ self._fit.white
        noise_shape /= noise_shape[:, -1:]
        shares = ((removing**2 @ noise / noise_shape[:, None]) @ self._shares)[
            :, None
        ] ** -0.5  # for unit noise
        removing = removing * shares.mT
        mixing = np.concatenate([keeping[:, None] / self.unit, removing], axis=1)
        whitening = per_mode(noise_shape**-0.5)[:, None, None]
        mixed = combine_turned(mixing * turns[:, None], fields) * whitening
        rest, fitted, templates, angle = self._regress(mixed[:, 0], mixed[:, 1:])

        power = mixed[:, 1:, 1, self._low :] ** 2 @ self._focus**2
        slopes = self._slopes(fitted, power, typical / shares)
        sign = np.where(slopes[:, 1:2] < 0, -1, 1)  # an eigenvector has no sign of its own
        weights = np.concatenate([mixing[:, :1] - fitted[:, None] @ removing, removing * sign.mT], axis=1)
        plain = mixed[:, 1:]
        if self._is_cut:
            plain = combine_turned(removing * turns[:, None], stacked(sky.plain)) * whitening
        return Separated(
            differences=plain * (sign.mT[..., None] * self._used),
            ilc_alm=rest,
            templates=templates,
            weights=weights * self.depth,
            noise=noise / noise_shape[:, None] / self.depth[:, None] ** 2,
            noise_shape=noise_shape,
            power=power,
            slopes=slopes * sign,
            pure=mixed[:, 1:, 1] * sign.mT if self._is_cut else None,
        ), {"angle_deg": angle, "covariances": (np.stack([whole, finest], axis=1) * products[:, None]).real}

    def _chosen(self, keeping: np.ndarray, removing: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The differences to keep, and the slope (sky, power, component) that typical spectra have on each.

        After the brightest, the eigenvectors are those of the noise. So the last ones are taken where a
        foreground too faint to see would show, if it reached the ILC's map.
        """
        laws = np.linalg.inv(np.concatenate([keeping[:, None], removing], axis=1) * self.depth)[..., 1:]
        slopes = -(self._typical_weights * self.depth) @ laws / self.unit
        bright = max(self.components - len(tuning.FAMILY_POWERS) - (self.components == removing.shape[1]), 2)
        faint = np.linalg.qr(slopes[..., bright:].mT, "complete")[0].mT[:, : self.components - bright]
        return (
            np.concatenate([removing[:, :bright], faint @ removing[:, bright:]], axis=1),
            np.concatenate([slopes[..., :bright], slopes[..., bright:] @ faint.mT], axis=2),
        )

    def _slopes(self, fitted: np.ndarray, power: np.ndarray, typical: np.ndarray) -> np.ndarray:
        """Noise dilutes the fitted slope of a faint difference. Its true slope then leans on the typical one."""
        guess, signal = typical.mean(axis=1), np.maximum(1 - 1 / power, 0)
        floor, share = tuning.SLOPE_SCATTER
        trust = (floor + share * abs(guess)) ** 2 * power * self.modes / tuning.SLOPE_VARIANCE
        best = (guess + trust * signal * fitted) / (1 + trust * signal**2)
        return np.concatenate([fitted[:, None], best[:, None], typical], axis=1)

    def _regress(self, keeping: np.ndarray, differences: np.ndarray) -> tuple[np.ndarray, ...]:
        """Fit B at the high multipoles with the differences, and with the cleaned E that a common angle leaks.

        Some 2,000 modes decide eleven numbers, so little of the CMB goes. Their error gives the templates.
        """
        low, (e, b) = self._low, keeping.swapaxes(0, 1)
        high, target = differences[:, :, 1, low:] * self._focus, b[:, low:, None] * self._focus[:, None]
        first = np.linalg.solve(high @ high.mT, high @ target).mT
        cleaned_e = e[:, None] - first @ differences[:, :, 0]
        variance = np.sum((target.mT - first @ high) ** 2, axis=(1, 2)) / self.modes
        design = np.concatenate([differences[:, :, 1], cleaned_e], axis=1)
        high = np.concatenate([high, cleaned_e[..., low:] * self._focus], axis=1)
        gram = high @ high.mT
        gram[:, -1, -1] += variance / self._common_phase**2
        fitted = np.linalg.solve(gram, high @ target).mT
        rest = b - (fitted @ design)[:, 0]
        error = np.sqrt(rest[:, low:] ** 2 @ self._focus**2 / self.modes)[:, None, None]
        factor = np.linalg.cholesky(gram)
        templates = np.linalg.solve(factor, design[..., : self._dense]) * error
        leak = np.column_stack([np.arctan(fitted[:, 0, -1]), error[:, 0, 0] / factor[:, -1, -1]])
        return rest, fitted[:, 0, :-1], templates, np.degrees(leak) / 2
