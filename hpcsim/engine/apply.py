"""`hpcsim apply`: a study's page for a user's data, in a folder of its own."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from hpcsim.engine.outputs import delivering
from hpcsim.engine.run import Run
from hpcsim.engine.stages import publish


def apply_run(
    run: Run, files: Sequence[Path], options: Mapping[str, str], out: Path, *, redo: bool
) -> list[str]:
    """Lines for the user. Data that the study refuses leave `out` as it was."""
    request = repr((run.folder.name, sorted(file.name for file in files), sorted(options.items())))
    with delivering(out, "result", request=request, redo=redo) as staged:
        page = run.study.apply(run, files, options)
        publish(run, page, staged)
    return [*page.lines, str(out / "index.html")]
