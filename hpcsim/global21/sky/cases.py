"""An estimator with an instrument."""

from dataclasses import dataclass

from hpcsim.global21.sky.experiment import Experiment

PAPER_ESTIMATORS = ("paper", "paper-line", "paper-line-no-signal")


@dataclass(frozen=True)
class Case:
    """One column of the stores. `other_hours` marks a test of the same network at another noise."""

    estimator: str
    instrument: str
    experiment: Experiment
    other_hours: float | None = None

    @property
    def model(self) -> str:
        return f"{self.estimator}-{self.instrument}"

    @property
    def label(self) -> str:
        return f"{self.model}-{self.other_hours:g}h" if self.other_hours else self.model

    @property
    def along_line(self) -> bool:
        return self.estimator.startswith("paper-line")

    @property
    def with_signal(self) -> bool:
        return not self.estimator.endswith("no-signal")
