"""The program that a launcher starts for each rank. Users do not call it."""

import os
import sys
from pathlib import Path

from hpcsim.engine.rank import serve
from hpcsim.studies import existing_run

if __name__ == "__main__":
    stage, size, parent = sys.argv[1:]
    serve(stage, int(size), parent, lambda: existing_run(Path(os.environ["HPCSIM_RUN"])))
