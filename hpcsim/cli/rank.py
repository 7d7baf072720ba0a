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
    from hpcsim.studies import existing_run

    serve(stage, int(size), parent, lambda: existing_run(Path(os.environ["HPCSIM_RUN"])))
    gc.freeze()  # so that the exit does not walk through every module


if __name__ == "__main__":
    main()
