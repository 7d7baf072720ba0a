"""Whether a sky is like those that `robust` was trained on."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations, pairwise
from typing import NamedTuple

import numpy as np

from hpcsim.bmode.instrument import Instrument

# Dust that decorrelates has another amplitude in each channel, which no ILC minds. So the Galaxy's spectrum may
# be rougher than in training by these factors, with a caution. A channel's gain shows in its noise, which may not.
_ROUGH_POWER, _ROUGH_RATIO, _ROUGH_DECORRELATION = 10.0, 100.0, 100.0


class Checks(NamedTuple):
    """Logarithms, each (..., channel), (..., pair of neighbours) or (..., 1). They are stored end to end."""

    noise: np.ndarray  # what neither the CMB nor another channel explains, over the table's noise
    median_noise: np.ndarray
    power: np.ndarray
    ratio: np.ndarray  # of neighbours' power
    decorrelation: np.ndarray  # of neighbours: 1 - correlation

    @classmethod
    def measure(cls, covariances: np.ndarray, noise: np.ndarray) -> Checks:
        """From the channels' covariances over all multipoles and over the highest, where the table has `noise`."""
        covariance, finest = covariances.swapaxes(0, 1)
        power, cmb = np.log(np.diagonal(covariance, axis1=1, axis2=2)), noise**-0.5
        neighbours = np.diagonal(covariance, 1, axis1=1, axis2=2) / np.exp((power[:, 1:] + power[:, :-1]) / 2)
        inverse = np.linalg.inv(finest * cmb * cmb[:, None])
        along = inverse @ cmb
        own = -np.log(np.diagonal(inverse, axis1=1, axis2=2) - along**2 / (along @ cmb)[:, None])
        return cls(own, np.median(own, axis=1, keepdims=True), power, np.diff(power), np.log1p(-neighbours))

    @classmethod
    def unpack(cls, packed: np.ndarray) -> Checks:
        channels = (packed.shape[-1] + 1) // 4
        return cls(*np.split(packed, np.cumsum([channels, 1, channels, channels - 1]), axis=-1))

    def pack(self) -> np.ndarray:
        return np.concatenate(self, axis=-1)


def _names(instrument: Instrument) -> list[tuple[str, list[int]]]:
    """What each packed check is the logarithm of, and the channels that it concerns."""
    channels, pairs = list(enumerate(instrument.labels)), list(enumerate(pairwise(instrument.labels)))
    return [
        *((f"the noise power of channel {label}", [c]) for c, label in channels),
        ("the noise power of the median channel", []),
        *((f"the power of channel {label}", [c]) for c, label in channels),
        *((f"the power of channel {high} over that of {low}", [c, c + 1]) for c, (low, high) in pairs),
        *((f"the decorrelation of channels {low} and {high}", [c, c + 1]) for c, (low, high) in pairs),
    ]


@dataclass(frozen=True)
class TrainedRange:
    """The ends of each packed check, for a sky to count as one of the training family."""

    lowest: np.ndarray
    highest: np.ndarray
    instrument: Instrument

    def excess(self, packed: np.ndarray) -> np.ndarray:
        """How far each check lies above (+) or below (-) its range, or else 0."""
        return packed - np.clip(packed, self.lowest, self.highest)

    @property
    def _allowance(self) -> np.ndarray:
        none = Checks.unpack(np.zeros_like(self.lowest))
        return none._replace(
            power=none.power + np.log(_ROUGH_POWER),
            ratio=none.ratio + np.log(_ROUGH_RATIO),
            decorrelation=none.decorrelation + np.log(_ROUGH_DECORRELATION),
        ).pack()

    def swapped_pair(self, packed: np.ndarray) -> tuple[int, int] | None:
        """Two channels of one sky whose exchange brings every power and ratio from outside its range into it."""
        pairs = list(combinations(range(len(self.instrument)), 2))
        own = Checks.unpack(packed)
        power = np.tile(own.power, (1 + len(pairs), 1))
        for row, pair in zip(power[1:], pairs, strict=True):
            row[list(pair)] = row[list(pair[::-1])]
        low, high = (
            np.concatenate([end.power, end.ratio]) for end in map(Checks.unpack, (self.lowest, self.highest))
        )
        values = np.hstack([power, np.diff(power)])
        inside = np.all((low <= values) & (values <= high), axis=1)
        if inside[0] or not inside.any():
            return None
        roughness = np.sum(np.diff(power, 2) ** 2, axis=1)
        return pairs[int(np.argmin(np.where(inside, roughness, np.inf))) - 1]

    def is_refused(self, packed: np.ndarray) -> np.ndarray:
        """For each sky (sky, check)."""
        excess = self.excess(packed)
        refused = np.any(abs(excess) > self._allowance, axis=1)
        # Roughness goes both ways. A Galaxy that is too bright or too faint does so in channel after channel.
        power = Checks.unpack(excess).power
        refused |= np.any(
            np.lib.stride_tricks.sliding_window_view(power, 3, axis=1).min(axis=2) > np.log(2), axis=1
        )
        refused |= np.mean(power < 0, axis=1) > 0.5
        for sky in np.flatnonzero(~refused & excess.any(axis=1)):
            refused[sky] = self.swapped_pair(packed[sky]) is not None
        return refused

    def fault(self, packed: np.ndarray, sources: Sequence[str]) -> str:
        """Why one sky is refused, or nothing."""
        return bool(self.is_refused(packed[None])[0]) * (
            f"These maps lie outside what the model was trained on: {self._findings(packed, sources)}. "
            "Check each file's unit, beam, channel and POLCCONV, or train a run for this instrument"
        )

    def cautions(self, packed: np.ndarray, sources: Sequence[str]) -> list[str]:
        outside = self._findings(packed, sources)
        return [f"The Galaxy's spectrum is rougher than any in training: {outside}."] * bool(outside)

    def _findings(self, packed: np.ndarray, sources: Sequence[str]) -> str:
        """The two checks of one sky that lie farthest outside, in words."""
        excess, names, findings = self.excess(packed), _names(self.instrument), []
        worst = np.lexsort([-abs(excess) / (self.highest - self.lowest), abs(excess) <= self._allowance])[:2]
        for index in worst[excess[worst] != 0]:
            name, channels = names[index]
            files = f" ({', '.join(sources[channel] for channel in channels)})" if channels else ""
            side = "above" if excess[index] > 0 else "below"
            findings.append(
                f"{name}{files} is {np.exp(abs(excess[index])):.3g} times {side} the trained range"
            )
        if pair := self.swapped_pair(packed):
            findings.append(f"{sources[pair[0]]} and {sources[pair[1]]} look swapped")
        return "; ".join(findings)
