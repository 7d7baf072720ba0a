"""One self-contained HTML page, with its figures and numbers beside it as files."""

import base64
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hpcsim.engine.files import encode_json

if TYPE_CHECKING:
    import matplotlib.figure
    import pandas as pd

    from hpcsim.engine.training.model import ModelTests


@dataclass(frozen=True)
class Figure:
    """Saved as `<name>.png` and `<name>.pdf`. Make it with `matplotlib.figure.Figure`, not with pyplot."""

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
    headline: str  # the answer in three sentences; the command prints it too
    sections: Sequence[Section]
    assumptions: Sequence[str] = ()  # what the numbers take for granted
    cautions: Sequence[str] = ()  # what in these data gives reason for doubt
    metrics: pd.DataFrame | None = None  # written as metrics.csv
    result: Mapping[str, Any] | None = None  # written as result.json
    attachments: Mapping[str, bytes] = field(default_factory=dict)  # other files, by name
    tests: Mapping[str, ModelTests] = field(default_factory=dict)  # of a report, for each model's file

    @property
    def figures(self) -> dict[str, Figure]:
        return {
            part.name: part for section in self.sections for part in section.parts if isinstance(part, Figure)
        }

    @property
    def lines(self) -> list[str]:
        """What a terminal shows."""
        assumed = [f"Assumption: {text}" for text in self.assumptions]
        return [self.headline, *(f"Caution: {text}" for text in self.cautions), *assumed]


def _cell(value: object) -> str:
    if isinstance(value, float):
        return "–" if value != value else f"{value:.3g}" if abs(value) < 1000 else f"{value:.0f}"
    return str(value)


def _png(figure: Figure) -> bytes:
    content = io.BytesIO()
    figure.figure.savefig(content, format="png", dpi=100, pil_kwargs={"compress_level": 3})
    return content.getvalue()


def _pdf(figure: Figure) -> bytes:
    """With no date, so that a repeat gives the same bytes."""
    content = io.BytesIO()
    figure.figure.savefig(content, format="pdf", dpi=200, metadata={"CreationDate": None})
    return content.getvalue()


def _part(part: str | pd.DataFrame | Figure, pictures: Mapping[str, bytes]) -> dict[str, Any]:
    if isinstance(part, str):
        return {"text": part}
    if isinstance(part, Figure):
        png = base64.b64encode(pictures[f"{part.name}.png"]).decode()
        return {"name": part.name, "caption": part.caption, "png": png}
    rows = [[_cell(value) for value in row] for row in part.itertuples(index=False)]
    return {"columns": list(part.columns), "rows": rows}


def render(page: Page, *, appendix: Mapping[str, str]) -> dict[str, bytes]:
    """index.html and the files beside it, but for the PDFs. `appendix` holds folded blocks of text, by title."""
    import jinja2

    files = {f"{name}.png": _png(figure) for name, figure in page.figures.items()}
    sections = [(s.title, [_part(part, files) for part in s.parts]) for s in page.sections]
    if page.metrics is not None:
        files["metrics.csv"] = page.metrics.to_csv(index=False).encode()
    if page.result is not None:
        notes = {"assumptions": list(page.assumptions), "cautions": list(page.cautions)}
        files["result.json"] = encode_json({**page.result, **notes}).encode()
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("hpcsim.engine.report", "."), autoescape=True
    )
    html = environment.get_template("page.html").render(page=page, sections=sections, appendix=appendix)
    return files | dict(page.attachments) | {"index.html": html.encode()}


def write_page(page: Page, folder: Path, *, appendix: Mapping[str, str]) -> Path:
    files = render(page, appendix=appendix)
    files |= {f"{name}.pdf": _pdf(figure) for name, figure in page.figures.items()}
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return folder / "index.html"
