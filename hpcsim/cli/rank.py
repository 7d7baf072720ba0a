"""The program that a launcher starts for each rank. Users do not call it."""

import gc
import os
import sys
from pathlib import Path


def main() -> None:
    gc.set_threshold(200_000)  # as in the command itself, before the imports
    from hpcsim.engine.rank import serve
    from hpcsim.studies import existing_run

    stage, size, parent = sys.argv[1:]
    serve(stage, int(size), parent, lambda: existing_run(Path(os.environ["HPCSIM_RUN"])))
    gc.freeze()  # so that the exit does not walk through every module


if __name__ == "__main__":
    main()
