"""One self-contained HTML page, with its figures and numbers beside it as files."""

from __future__ import annotations

import base64
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hpcsim.engine.files import write_atomic, write_json

if TYPE_CHECKING:
    import matplotlib.figure
    import pandas as pd


@dataclass(frozen=True)
class Figure:
    """Saved as `<name>.png`. Make it with `matplotlib.figure.Figure`, not with pyplot."""

    name: str
    caption: str
    figure: matplotlib.figure.Figure


@dataclass(frozen=True)
class Section:
    """Paragraphs (plain text), tables (the index is not shown) and figures, in the order given."""

    title: str
    parts: Sequence[str | pd.DataFrame | Figure]


@dataclass(frozen=True, kw_only=True)
class Page:
    title: str
    headline: str  # the result in a sentence or two; the command prints it too
    sections: Sequence[Section]
    assumptions: Sequence[str] = ()  # what the numbers take for granted
    cautions: Sequence[str] = ()  # what in these data gives reason for doubt
    metrics: pd.DataFrame | None = None  # written as metrics.csv
    result: Mapping[str, Any] | None = None  # written as result.json
    attachments: Mapping[str, bytes] = field(default_factory=dict)  # other files, by name

    @property
    def lines(self) -> list[str]:
        """What a terminal shows."""
        assumed = [f"Assumption: {text}" for text in self.assumptions]
        return [self.headline, *(f"Caution: {text}" for text in self.cautions), *assumed]


def _cell(value: object) -> str:
    if isinstance(value, float):
        return "–" if value != value else f"{value:.3g}" if abs(value) < 1000 else f"{value:.0f}"
    return str(value)


def _render(part: str | pd.DataFrame | Figure, folder: Path) -> dict[str, Any]:
    if isinstance(part, str):
        return {"text": part}
    if isinstance(part, Figure):
        png = io.BytesIO()
        part.figure.savefig(png, format="png", dpi=100, pil_kwargs={"compress_level": 3})
        write_atomic(folder / f"{part.name}.png", png.getvalue())
        return {"caption": part.caption, "png": base64.b64encode(png.getvalue()).decode()}
    rows = [[_cell(value) for value in row] for row in part.itertuples(index=False)]
    return {"columns": list(part.columns), "rows": rows}


def write_page(page: Page, folder: Path, *, appendix: Mapping[str, str]) -> Path:
    """Write the page and its files. `appendix` holds folded blocks of text, by title."""
    import jinja2

    sections = [(s.title, [_render(part, folder) for part in s.parts]) for s in page.sections]
    if page.metrics is not None:
        write_atomic(folder / "metrics.csv", page.metrics.to_csv(index=False))
    if page.result is not None:
        notes = {"assumptions": list(page.assumptions), "cautions": list(page.cautions)}
        write_json(folder / "result.json", {**page.result, **notes})
    for name, content in page.attachments.items():
        write_atomic(folder / name, content)
    environment = jinja2.Environment(loader=jinja2.PackageLoader("hpcsim.engine", "."), autoescape=True)
    html = environment.get_template("page.html").render(page=page, sections=sections, appendix=appendix)
    write_atomic(folder / "index.html", html)
    return folder / "index.html"
