"""From each released format to today's. docs/format.md says what each version changed.

A run is read as it lies, so an archive may be read-only. Only a command that holds the lock migrates it. Each
step can be repeated, and the version is written last: a killed migration starts again.
"""

import base64
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hpcsim.engine.files import PARTIALS, write_json
from hpcsim.engine.runs import provenance
from hpcsim.engine.runs.outputs import listing_of


def upgraded_record(record: Mapping[str, Any]) -> dict[str, Any]:
    """What a piece of work was made with, in today's terms."""
    # Format 1 held its own version here, and whether a group had further arrays, which the seals tell.
    return {
        key: value for key, value in record.items() if key not in ("format_version", "features for robust")
    }


def _list_report(report: Path) -> None:
    """Format 1 kept no list of a report's files. Its figures are those that its page embeds."""
    if (report / "index.html").is_file() and not listing_of(report, "report").exists():
        page = (report / "index.html").read_bytes()
        figures = [p.name for p in report.glob("*.png") if base64.b64encode(p.read_bytes()) + b'"' in page]
        for partial in report.glob(PARTIALS):
            partial.unlink()
        write_json(listing_of(report, "report"), sorted(["index.html", "metrics.csv", *figures]))


def migrate(folder: Path) -> None:
    """Bring a locked run to today's format, or mark a new folder as a run."""
    if provenance.read(folder).get("format_version", 1) < 2:
        _list_report(folder / "report")
        provenance.stamp(folder)
