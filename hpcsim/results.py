"""`result.hpcsim`: the figures, page and files of the xarray Dataset that `apply` or `fit` gives."""

import html
import json
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import xarray as xr

from hpcsim.engine.errors import UserError
from hpcsim.engine.job import did_you_mean
from hpcsim.engine.report.page import Page, render, write_page
from hpcsim.engine.runs.outputs import delivering
from hpcsim.studies import FIT, study_type

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_LISTS = "assumptions", "cautions"


@xr.register_dataset_accessor("hpcsim")
class Drawing:
    """A notebook shows it as the result's page. It needs nothing but the Dataset."""

    def __init__(self, result: xr.Dataset) -> None:
        # netCDF gives back a list of one sentence as a string, and an empty one as an array.
        lists = {name: np.atleast_1d(result.attrs[name]).tolist() for name in _LISTS if name in result.attrs}
        self._result = result.assign_attrs(lists)

    @property
    def page(self) -> Page:
        if "study" not in self._result.attrs:
            raise UserError("This Dataset is no result of apply or fit, or has lost its attributes.")
        if self._result.attrs["study"] == FIT:
            from hpcsim.bmode.report.fit_page import fit_page

            return fit_page(self._result)
        page = study_type(self._result.attrs["study"], "The result").page(self._result)
        if "calibration" not in self._result.attrs:  # no trained model made it
            return page
        tests = json.loads(self._result.attrs["calibration"])
        page = replace(page, result={**(page.result or {}), "calibration": tests})
        if tests["passed"]:
            return page
        return replace(page, headline=f"This model has not passed its own tests. {page.headline}")

    @property
    def _appendix(self) -> dict[str, str]:
        return {"The model's settings, software and outside data": self._result.attrs["origin"]}

    def figures(self) -> dict[str, Figure]:
        return {name: figure.figure for name, figure in self.page.figures.items()}

    def plot(self, name: str) -> Figure:
        if name not in (figures := self.figures()):
            raise UserError(f"The result has no figure {name!r}. {did_you_mean(name, list(figures))}")
        return figures[name]

    def write(self, folder: Path) -> Page:
        """Into a folder that `delivering` gave."""
        write_page(page := self.page, folder, appendix=self._appendix)
        return page

    def save(self, out: str | Path, *, redo: bool = False) -> Path:
        """Write what `hpcsim apply` or `hpcsim fit` does. Returns the page's path."""
        with delivering(out := Path(out).expanduser(), "result", request="save", redo=redo) as staged:
            self.write(staged)
        return out / "index.html"

    def _repr_html_(self) -> str:
        """In a frame, so that the page's style does not reach the notebook."""
        page = html.escape(render(self.page, appendix=self._appendix)["index.html"].decode())
        return f'<iframe sandbox srcdoc="{page}" style="width: 100%; height: 50rem; border: 0"></iframe>'
