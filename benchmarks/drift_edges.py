"""A run of drift scans through the EDGES beam, on the Global Sky Model at 45 and 408 MHz. verdicts.py tests it.

python benchmarks/drift_edges.py DATA RUN [--ranks N]
"""

import argparse
import tempfile
from pathlib import Path

import healpy as hp
from edges_mocks import sky_maps

from hpcsim import api


def job(data, folder, **changes):
    files = {
        str(mhz): hp.write_map(path := folder / f"{mhz}.fits", values, coord="G", dtype=float) or path
        for mhz, values in sky_maps(data, 64).items()
    }
    own = {
        "beam.file": data / "edges/beam_low_default.txt.xz",
        "sky.maps": files,
        "evaluation.realizations": 2,
    }
    return api.load_job("global21-drift", own | changes)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("run", type=Path)
    parser.add_argument("--ranks", type=int)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        api.run_job(job(options.data.resolve(), Path(name)), options.run, ranks=options.ranks)
