"""The BB of a multi-frequency SACC file, as BBPower reads it."""

import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hpcsim.bmode.harmonics import LMIN
from hpcsim.bmode.io.spectra.checks import chosen_channels
from hpcsim.bmode.sky.cross import CrossSpectra, padded, pairs
from hpcsim.engine.errors import UserError

_PER_GHZ = {"ghz": 1, "mhz": 1e3, "hz": 1e9}
_MICROKELVIN = "", "none", "uk", "µk", "muk", "uk_cmb", "µk_cmb", "muk_cmb"
_HIGHEST_MULTIPOLE = 20_000


class _File:
    def __init__(self, path: Path) -> None:
        import sacc

        try:
            with warnings.catch_warnings(action="ignore"):
                self.path, self.data = path, sacc.Sacc.load(str(path))
        except MemoryError:
            raise
        except Exception as error:  # sacc and astropy raise a dozen kinds
            raise UserError(
                f"{path} is damaged, or neither a SACC file nor a CosmoMC .dataset ({error!r})."
            ) from None
        self._rows: dict[tuple[str, ...], list[int]] = defaultdict(list)
        for row, point in enumerate(self.data.data):
            if point.data_type == "cl_bb":
                self._rows[tuple(point.tracers)].append(row)
        self.names = [name for name in self.data.tracers if any(name in pair for pair in self._rows)]

    def rows(self, labels: Sequence[str]) -> np.ndarray:
        """Each data point's place, (bin, pair)."""
        found = []
        for i, j in zip(*pairs(len(labels)), strict=True):
            rows = self._rows[labels[i], labels[j]] or self._rows[labels[j], labels[i]]
            found.append(sorted(rows, key=lambda row: self.data.data[row].tags.get("ell", 0)))
            if not rows:
                raise UserError(
                    f"{self.path} has no BB of {labels[i]} x {labels[j]}. Leave one out of channels."
                )
            if len(rows) != len(found[0]):
                raise UserError(
                    f"{self.path} has {len(rows)} bins of {labels[i]} x {labels[j]}, and {len(found[0])} of "
                    f"{labels[0]} x {labels[0]}. All spectra need the same bins."
                )
        return np.transpose(found)

    def tag(self, name: str, rows: np.ndarray) -> np.ndarray | None:
        values = [self.data.data[row].tags.get(name) for row in rows.flat]
        return None if None in values else np.array(values, float).reshape(rows.shape)

    def band(self, name: str) -> np.ndarray:
        tracer = self.data.tracers[name]
        if not len(getattr(tracer, "nu", ())):
            raise UserError(
                f"{self.path}: the tracer {name} has no band. Make it a NuMap with nu and bandpass, or leave it "
                "out of channels."
            )
        units = str(tracer.nu_unit).lower(), str(tracer.map_unit).lower()
        if units[0] not in _PER_GHZ or units[1] not in _MICROKELVIN:
            raise UserError(
                f"{self.path}: the tracer {name} is in {tracer.nu_unit} and {tracer.map_unit}. Use GHz and uK_CMB."
            )
        order = np.argsort(tracer.nu)
        return padded(
            np.asarray(tracer.nu, float)[order] / _PER_GHZ[units[0]], np.asarray(tracer.bandpass)[order]
        )

    def _window(self, point: Any) -> tuple[np.ndarray, np.ndarray]:
        window, column = point.tags.get("window"), point.tags.get("window_ind")
        where = f"{' x '.join(point.tracers)} at ell = {point.tags.get('ell')}"
        if column is None or np.ndim(getattr(window, "weight", 0)) != 2 or column >= window.weight.shape[1]:
            raise UserError(f"{self.path}: {where} has no window. Give add_ell_cl a BandpowerWindow.")
        ell = np.asarray(window.values)
        if (ell % 1).any() or not LMIN <= ell.max() <= _HIGHEST_MULTIPOLE:
            raise UserError(f"{self.path}: the window of {where} should be given at whole multipoles.")
        return ell[ell >= LMIN].astype(int) - LMIN, window.weight[ell >= LMIN, int(column)]

    def windows(self, rows: np.ndarray) -> np.ndarray:
        found = [self._window(self.data.data[row]) for row in rows.flat]
        windows = np.zeros((rows.size, max(places.max() for places, _ in found) + 1))
        for window, (places, weights) in zip(windows, found, strict=True):
            window[places] = weights
        return windows.reshape(*rows.shape, -1)


def read_sacc(
    path: Path, channels: Sequence[str] = (), beside: Mapping[str, Path] | None = None
) -> CrossSpectra:
    """`beside` has the other SACC files, if any, that hold the `noise`, the `fiducial` spectra or the `covariance`."""
    file, others = _File(path), {name: _File(other) for name, other in (beside or {}).items()}
    labels = chosen_channels(path, file.names, channels)
    bands, rows = tuple(map(file.band, labels)), file.rows(labels)
    ell, places = file.tag("ell", rows), {name: other.rows(labels) for name, other in others.items()}
    if ell is None:
        raise UserError(f"{path} has BB with no ell. Add its spectra with add_ell_cl.")
    for name, other in others.items():
        if (
            (own := other.tag("ell", places[name])) is None
            or own.shape != ell.shape
            or abs(own - ell).max() > 1
        ):
            raise UserError(f"{name}: {other.path} has other bins than {path}.")
    noise, fiducial = (
        others[name].data.mean[places[name]] if name in others else file.tag(name, rows)
        for name in ("noise", "fiducial")
    )
    if {"noise", "fiducial"} & set(others) and (noise is None or fiducial is None):
        raise UserError("Hamimeche-Lewis needs both noise and fiducial. Set both, or neither for a Gaussian.")
    holder, held = others.get("covariance", file), places.get("covariance", rows).ravel()
    if not holder.data.has_covariance():
        raise UserError(
            f"{holder.path} has no covariance. Add one, or name a file that has it as covariance."
        )
    return CrossSpectra(
        labels=tuple(labels),
        bands=bands,
        bandpowers=np.asarray(file.data.mean, float)[rows],
        windows=file.windows(rows),
        covariance=np.asarray(holder.data.covariance.dense, float)[np.ix_(held, held)],
        noise=noise,
        fiducial=fiducial,
        centres=ell[:, 0],
    )
