"""How the verdict of `apply` fares on test spectra or scans with flaws."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from hpcsim.engine.report.calibration import Check, alarm_check, coverage_check
from hpcsim.engine.report.intervals import by_limit, is_covered
from hpcsim.engine.report.page import Section
from hpcsim.engine.study import Results
from hpcsim.global21.sky.flaws import FLAWS

_FALSE_ALARMS = 0.01  # the share that is claimed


class Verdicts(NamedTuple):
    """Each is by realization."""

    false_detection: np.ndarray
    detection: np.ndarray
    depth_coverage68: np.ndarray
    depth_coverage95: np.ndarray

    @classmethod
    def of(cls, results: Results, group: str) -> Verdicts:
        detected, depths, truth = (
            results.scored.read(group, name) for name in ("detected", "depth", "true_depth")
        )
        limits = by_limit(depths[:, 1])
        low, high = (is_covered((limits[f"lo{level}"], limits[f"hi{level}"]), truth) for level in (68, 95))
        return cls(detected[:, 0] > 0, detected[:, 1] > 0, low, high)

    @property
    def scores(self) -> dict[str, float]:
        return {f"flawed_{name}": float(own.mean()) for name, own in self._asdict().items()}


def verdict_checks(by_instrument: Mapping[str, Verdicts]) -> list[Check]:
    if not by_instrument:
        return []
    false, _, *held = ({name: own[field] for name, own in by_instrument.items()} for field in range(4))
    intervals = [
        coverage_check("the depth with flaws", level, own)
        for level, own in zip((0.68, 0.95), held, strict=True)
    ]
    return [alarm_check("false detections with flaws", _FALSE_ALARMS, false), *intervals]


def verdict_sections(by_instrument: Mapping[str, Verdicts]) -> list[Section]:
    tables = [
        pd.DataFrame(own._asdict())
        .assign(instrument=name, flaw=np.resize(FLAWS, len(own.detection)))
        .groupby(["instrument", "flaw"], sort=False)
        .agg(tests=("detection", "size"), **{field: (field, "mean") for field in own._fields})
        .reset_index()
        for name, own in by_instrument.items()
    ]
    about = (
        "The fit that apply makes, on tests that each get a flaw of 1.5 to 20 times the noise. Each is fitted without "
        "its signal, for false detections, and with it. The model's file carries the outcome."
    )
    return [Section("The verdict of apply", [about, pd.concat(tables)])] if tables else []
