"""The estimator `robust`: the network's cleaning, and whether a sky is like those that it was trained on."""

import numpy as np

from hpcsim.bmode.inference.checks.trained import Checks, TrainedRange
from hpcsim.bmode.inference.cleaning.network.learnt import NetworkCleaner
from hpcsim.bmode.inference.estimate import Estimate, Estimator
from hpcsim.bmode.sky.effects import Calibration
from hpcsim.bmode.sky.observatory import Observatory
from hpcsim.engine.training.model import Model


class Robust(Estimator):
    def __init__(self, observatory: Observatory, model: Model, calibration: Calibration) -> None:
        super().__init__(observatory, cleaner := NetworkCleaner(observatory, model, calibration))
        self.range = TrainedRange(model.state["lowest"], model.state["highest"], observatory.instrument)
        self._noise = cleaner.separator.finest_noise

    def checks(self, estimate: Estimate) -> np.ndarray:
        """Packed."""
        return Checks.measure(estimate.details["covariances"][None], self._noise).pack()[0]

    def is_refused(self, estimate: Estimate) -> bool:
        return bool(self.range.is_refused(self.checks(estimate)[None])[0])
