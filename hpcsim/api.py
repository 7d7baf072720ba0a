"""Finished runs from Python. docs/python.md has examples."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

from hpcsim.bmode.apply import Analyst, Measurement
from hpcsim.bmode.export import export_sky
from hpcsim.bmode.observations import read_arrays
from hpcsim.bmode.posterior import cell_centres, cell_edges
from hpcsim.bmode.study import BModeStudy
from hpcsim.engine.errors import UserError
from hpcsim.engine.job import did_you_mean
from hpcsim.studies import finished_run

__all__ = ["FinishedRun", "UserError", "open_run"]


class FinishedRun:
    """A run whose networks are trained. Refusals raise UserError."""

    def __init__(self, folder: str | Path) -> None:
        self._run = finished_run(Path(folder))
        self.folder, self.job = self._run.folder, self._run.job

    def _open(self, store: str, group: str) -> xr.Dataset:
        found = self._run.sims if store == "sims" else self._run.reduced
        if group not in found.groups:
            raise UserError(f"The run has no group {group!r}. {did_you_mean(group, list(found.groups))}")
        if missing := [chunk for chunk in found.pending() if chunk[0] == group]:  # Zarr would read NaN
            raise UserError(f"{found.describe(missing[0])} is missing. hpcsim verify makes it again.")
        return xr.open_zarr(found.path, group=group)

    def sims(self, group: str = "train") -> xr.Dataset:
        """A group of sims.zarr, read lazily."""
        return self._open("sims", group)

    def reduced(self, group: str = "train") -> xr.Dataset:
        """A group of reduced.zarr, read lazily."""
        return self._open("reduced", group)

    @property
    def metrics(self) -> pd.DataFrame:
        if not (path := self.folder / "report" / "metrics.csv").exists():
            raise UserError(f"There is no {path} yet. hpcsim report writes it.")
        return pd.read_csv(path)

    @property
    def _bmode(self) -> BModeStudy:
        if not isinstance(self._run.study, BModeStudy):
            raise UserError(f"{self.folder} is a {self.job.study} run, which has no maps.")
        return self._run.study

    @cached_property
    def _analyst(self) -> Analyst:
        return Analyst(self._bmode.observatory, self._run)

    def export(
        self,
        out: str | Path,
        realization: int = 0,
        *,
        group: str = "train",
        foreground: str | None = None,
        nside: int | None = None,
        redo: bool = False,
    ) -> list[Path]:
        """Write one simulated B-mode sky as a FITS file for each channel."""
        skies = self._bmode.skies(group, self._run.sims)
        return export_sky(skies, realization, Path(out), foreground=foreground, nside=nside, redo=redo)

    def apply_files(
        self, files: Sequence[str | Path] = (), *, manifest: str | Path | None = None
    ) -> xr.Dataset:
        """What `hpcsim apply` finds in FITS maps."""
        if isinstance(files, str | Path):
            raise UserError(f"Give a list of files, one for each channel, and not the one path {files}.")
        return self._dataset(
            self._analyst.from_files(list(map(Path, files)), Path(manifest) if manifest else None)
        )

    def apply(
        self,
        maps: Mapping[str | float, np.ndarray],
        *,
        unit: str,
        band_limit: int | None = None,
        polcconv: str | None = None,
        coordsys: str | None = None,
    ) -> xr.Dataset:
        """The same for arrays: by channel label, QU or IQU in RING order. COSMO and Galactic unless stated."""
        observatory = self._bmode.observatory
        stated = {"polcconv": polcconv, "coordsys": coordsys}
        sky = read_arrays(
            maps, observatory.instrument, observatory.lmax, unit=unit, band_limit=band_limit, **stated
        )
        return self._dataset(self._analyst.measure(sky))

    def _dataset(self, found: Measurement) -> xr.Dataset:
        observatory = self._bmode.observatory
        variables = {name: ("ell", cl, {"units": "uK_CMB^2"}) for name, cl in found.spectra.items()}
        variables |= {
            "posterior": ("r", found.density, {"prior": "flat on 0 to 0.1"}),
            "weights": ("channel", found.weights, {}),
            "cleaned_b": ("pixel", found.cleaned, {"units": "uK_CMB", "ordering": "RING"}),
        }
        scalars = {f"r_{name}": value for name, value in found.r.items()} | {"detected": found.detected}
        axes = {
            "ell": observatory.ell,
            "r": cell_centres(cell_edges()),
            "channel": list(observatory.instrument.labels),
        }
        return xr.Dataset(
            variables | scalars, axes, {"assumptions": found.assumptions, "cautions": found.cautions}
        )


def open_run(folder: str | Path) -> FinishedRun:
    return FinishedRun(folder)
