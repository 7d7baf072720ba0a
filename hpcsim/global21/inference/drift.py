"""The foreground of a drift scan as one Gaussian that is learnt from simulations, and a scan's verdict under it."""

import numpy as np
import torch
import xarray as xr
from torch import Tensor, nn

from hpcsim.engine.training.lesson import Statistics
from hpcsim.engine.training.model import Model
from hpcsim.global21.inference.measurement import refuse_rough
from hpcsim.global21.inference.verdict.evidence import Evidence
from hpcsim.global21.inference.verdict.family import Family
from hpcsim.global21.inference.verdict.forms import rough_noise
from hpcsim.global21.inference.verdict.hypothesis import Band
from hpcsim.global21.inference.verdict.linear import Noise
from hpcsim.global21.inference.verdict.scans import scan_models
from hpcsim.global21.inference.verdict.summary import EFFORT, SAMPLES, described, noise_k, summarised

_LEAST_VARIANCE = 0.01  # of a mode, over the noise's
_MOST_EXCESS = 1.5  # of the residual over the roughness, in amplitude, before a caution


class ScanNetwork(nn.Module):
    """Of scans in units of their noise. The modes come from one part of the simulations, and their widths are trained
    on another, since a sample's own principal components make its faint modes look too narrow."""

    mean: Tensor
    modes: Tensor

    def __init__(self, mean: np.ndarray, modes: np.ndarray, widths: np.ndarray) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean))
        self.register_buffer("modes", torch.tensor(modes))
        self.log_widths = nn.Parameter(torch.tensor(widths).log().float())

    @classmethod
    def of(cls, scans: Statistics) -> ScanNetwork:
        variance, modes = np.linalg.eigh(scans.variance)
        kept = variance > _LEAST_VARIANCE
        return cls(scans.mean, modes[:, kept].T.copy(), np.sqrt(variance[kept]))

    def loss(self, scans: Tensor) -> Tensor:
        """Minus ln of the Gaussian's density, for each mode. What the modes leave out counts as white."""
        offsets = scans - self.mean
        amplitudes = offsets @ self.modes.T
        left = (offsets - amplitudes @ self.modes).square().sum(1)
        inside = (amplitudes.float() / self.log_widths.exp()).square().sum(1) / 2 + self.log_widths.sum()
        return (inside + left.float() / 2) / len(self.modes)


class ScanEstimator:
    """`unit_k` (bin, channel) is the noise that the network's scans were divided by, and `gain` the signal's."""

    def __init__(self, family: Family, model: Model, unit_k: np.ndarray, gain: np.ndarray) -> None:
        self.family, self.unit_k, self.gain, state = family, unit_k, gain, model.state
        self.mean_k = state["mean"].reshape(unit_k.shape) * unit_k
        self.modes_k = (np.exp(state["log_widths"])[:, None] * state["modes"]).reshape(
            -1, *unit_k.shape
        ) * unit_k

    def evidence(
        self,
        scan_k: np.ndarray,
        weights: np.ndarray,
        rng: np.random.Generator,
        *,
        source: str = "",
        effort: int = 1,
    ) -> Evidence:
        """Both are (bin, channel). A weight of 0 is no data."""
        frequency, bins, used = self.family.experiment.frequency_mhz, weights.any(axis=1), weights.any(axis=0)
        chosen, steps = np.ix_(bins, used), np.diff(frequency[used]) / np.median(np.diff(frequency))
        scan_k, has_data = np.where(weights > 0, scan_k, self.mean_k)[chosen], weights[chosen] > 0
        spread = np.divide(1, np.sqrt(weights[chosen]), out=np.full_like(scan_k, np.inf), where=has_data)
        sigma = rough_noise(scan_k, [self.unit_k[chosen] * spread, spread], frequency[used])
        refuse_rough(source, sigma, scan_k)
        band = Band(frequency[used], self.gain[used], (self.family.shapes_k * self.gain)[:, used])
        models = scan_models(
            scan_k - self.mean_k[chosen], self.modes_k[:, *chosen], band, Noise(sigma, steps)
        )
        return Evidence.of(list(models), self.family, rng, effort)

    def result(
        self, scan_k: np.ndarray, weights: np.ndarray, rng: np.random.Generator, *, source: str
    ) -> xr.Dataset:
        family, evidence = self.family, self.evidence(scan_k, weights, rng, source=source, effort=EFFORT)
        draws, plain, used = evidence.draws(SAMPLES, rng), evidence.fits[0], weights.any(axis=0)
        hypothesis, experiment, count = (
            plain.model.hypothesis,
            family.experiment,
            family.experiment.signal_count,
        )
        best = plain.unit[hypothesis.log_likelihood(family.amplitudes(plain.unit)).argmax()][None]
        white, sigma = hypothesis.marginals[0], hypothesis.marginals[0].noise.sigma_k
        precision = sigma**-2

        def mean_of_bins(whitened: np.ndarray) -> np.ndarray:
            return np.sum(whitened[: sigma.size].reshape(sigma.shape) / sigma, axis=0) / precision.sum(axis=0)

        left = white.data - (family.amplitudes(best) @ white.of(hypothesis.band.signals_k))[0]
        curves, curve = (
            (experiment.signal_k(family.parameters(unit)) * family.scale(unit))[:, used]
            for unit in (draws.unit, best)
        )
        residual, level = (
            mean_of_bins(left),
            np.median(noise_k(evidence, draws)) * np.mean(precision[precision > 0]) ** 0.5,
        )
        by_channel = {
            "spectrum": np.sum(np.nan_to_num(scan_k[np.ix_(weights.any(axis=1), used)]) * precision, axis=0)
            / precision.sum(axis=0),
            "residual": residual,
            "residual_without_signal": mean_of_bins(white.data),
            "noise": level * precision.sum(axis=0) ** -0.5,
        }
        samples = family.parameters(draws.unit).astype(float)
        variables = {
            "parameters": summarised(samples, family.parameters(best)[0], "parameter"),
            "samples": (("sample", "parameter"), samples),
            **dict.fromkeys(["is_sampled", "is_signal"], ("parameter", np.ones(count, bool))),
            "ranges": (("parameter", "end"), experiment.bounds.T[:count]),
            "signal": summarised(curves, curve[0], "frequency").assign_attrs(units="K"),
            **{name: ("frequency", values, {"units": "K"}) for name, values in by_channel.items()},
            "residual_rms_mK": 1000 * np.sqrt(np.mean(residual**2)),
            "residual_lag1_correlation": np.corrcoef(residual[1:], residual[:-1])[0, 1],
        }
        axes = {
            "parameter": experiment.names[:count],
            "frequency": ("frequency", experiment.frequency_mhz[used], {"units": "MHz"}),
        }
        found = described(evidence, draws)
        if (excess := np.sqrt(left @ left / white.count)) > _MOST_EXCESS:
            found.cautions.append(
                f"The scan is unlike the simulated ones: they leave {excess:.1f} times its noise. Check the site, the "
                "beam's azimuth and the bins, or widen the job's errors."
            )
        return found.merge(xr.Dataset(variables, axes)).assign_attrs(cautions=found.cautions)
