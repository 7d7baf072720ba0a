"""`hpcsim apply`: a study's page for a user's data, in a folder of its own."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from hpcsim.engine.errors import UserError
from hpcsim.engine.files import read_json, write_json
from hpcsim.engine.run import Run
from hpcsim.engine.stages import publish

WRITTEN = ".hpcsim-result"  # lists the files of a result, so that --redo deletes no others


def _earlier_result(out: Path, *, redo: bool) -> list[Path]:
    present = {path.name for path in out.iterdir()} - {WRITTEN} if out.exists() else set()
    if others := sorted(present - set(read_json(out / WRITTEN) or ())):
        raise UserError(
            f"{out} holds {others[0]}, which is no hpcsim result. Give --out a new or empty folder."
        )
    if present and not redo:
        raise UserError(
            f"{out} holds an earlier result. Add --redo to discard it, or give --out another folder."
        )
    return [out / name for name in present]


def apply_run(
    run: Run, files: Sequence[Path], options: Mapping[str, str], out: Path, *, redo: bool
) -> tuple[str, Path]:
    """The headline and the page. Data that the study refuses leave `out` as it was."""
    earlier = _earlier_result(out, redo=redo)
    page = run.study.apply(run, files, options)
    for path in earlier:
        path.unlink()
    index = publish(run, page, out)
    write_json(out / WRITTEN, sorted(path.name for path in out.iterdir()))
    return page.headline, index
