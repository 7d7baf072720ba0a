"""The trained network of `robust` as a `Cleaner`."""

from collections.abc import Iterator
from operator import itemgetter

import numpy as np
import torch

from hpcsim.bmode.harmonics import count_modes, per_mode
from hpcsim.bmode.inference import tuning
from hpcsim.bmode.inference.cleaning.cleaner import CleanedMaps
from hpcsim.bmode.inference.cleaning.network.loss import Loss
from hpcsim.bmode.inference.cleaning.separation import Separated, Separator
from hpcsim.bmode.sky.effects import Calibration
from hpcsim.bmode.sky.observatory import Observatory
from hpcsim.bmode.sky.survey.coverage import ObservedAlm
from hpcsim.engine import device
from hpcsim.engine.training.model import Model


def skies_at_once(lmax: int) -> int:
    """Up to about 600 MB of the network's arrays."""
    return int(np.clip(140_000 // count_modes(lmax), 1, 10))


class NetworkCleaner:
    """Its `details` are the ILC's `weights` (channel), the common `angle_deg` with its error, and `covariances`."""

    def __init__(self, observatory: Observatory, model: Model, calibration: Calibration) -> None:
        self._observatory, self._calibration = observatory, calibration
        self.separator = Separator(observatory, calibration)
        loss = Loss(observatory, len(model.state["network.weights.local_in.bias"]), lensing=1)
        self.network = model.load_into(loss).network.to(device.current() or "cpu")

    def __call__(self, skies: ObservedAlm, /) -> Iterator[CleanedMaps]:
        step = skies_at_once(self._observatory.lmax)
        for start in range(0, len(skies.pure.b), step):
            yield self._batch(skies.map(itemgetter(slice(start, start + step))))

    def _batch(self, skies: ObservedAlm) -> CleanedMaps:
        separator, calibration, coverage = self.separator, self._calibration, self._observatory.coverage
        (separated, details), like, ones = (
            separator(skies),
            self.network.grid.area,
            np.ones(len(skies.pure.b)),
        )
        with torch.inference_mode():
            b, low, errors = self.network(
                Separated(*(like.new_tensor(a) for a in separated if a is not None))
            )
        shape, unit = separator.unit**2 * separated.noise_shape, separator.unit
        weights = separated.weights[:, 0] / separator.depth * unit
        gains = calibration.common_gain_rms**2 + (tuning.HOLES * coverage.holes) ** 2

        def fetch(tensor: torch.Tensor) -> np.ndarray:
            return tensor.cpu().double().numpy()

        return CleanedMaps(
            b=fetch(b) * per_mode(np.sqrt(shape) * (self._observatory.ell >= coverage.scales.lmin)),
            low=fetch(low) * unit,
            low_errors=np.stack(list(map(fetch, errors.low)), axis=1) * unit**2,
            high=fetch(errors.high) * shape[:, None, coverage.scales.high],
            weights=fetch(errors.weights),
            variance=fetch(errors.variance),
            noise_shape=shape,
            noise_spread=tuning.HIGH_NOISE_SPREAD * np.sqrt(2 / separator.modes) * ones,
            # Each fitted weight takes one of the CMB's high modes away.
            response=(1 - (separator.components + 1) / separator.modes) * ones,
            gain_rms=np.sqrt(gains + np.sum((calibration.gain_rms * weights) ** 2, axis=1)),
            details=details | {"weights": weights},
        )
