"""The program that a launcher starts for each rank. Users do not call it."""

import gc
import os
import sys
from pathlib import Path
from urllib.parse import unquote_to_bytes


def main() -> None:
    gc.set_threshold(200_000)  # as in the command itself, before the imports
    stage, size, parent, *variables = sys.argv[1:]
    for variable in variables:  # before the imports, which size their thread pools by these
        name, _, value = variable.partition("=")
        os.environ[name] = os.fsdecode(unquote_to_bytes(value))

    from hpcsim.engine.rank import serve
    from hpcsim.engine.runs.run import Run
    from hpcsim.studies import new_run

    def load() -> Run:
        """The command that launched this rank was given the job, so the job may name code."""
        folder = Path(os.environ["HPCSIM_RUN"])
        run = new_run(folder / "job.toml", folder)
        run.refuse_stale("A part has changed since the command began.")
        return run

    serve(stage, int(size), parent, load)
    gc.freeze()  # so that the exit does not walk through every module


if __name__ == "__main__":
    main()
