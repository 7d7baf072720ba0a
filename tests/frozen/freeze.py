"""Make the smallest runs that exercise a release's format, with the values that they give.

PYTHONPATH=CHECKOUT_OF_THE_RELEASE python tests/frozen/freeze.py tests/frozen/format-N

An archive is made once, by its release, and never again.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import healpy as hp
import numpy as np
import psutil
import xarray as xr

BMODE = """study = "bmode"
seed = 3
sky = {nside = 8, lmax = 16, beam_fwhm_deg = 15.0}
instrument = {file = "channels.csv"}
evaluation = {realizations = 2, r = [0.01]}
training = {max_epochs = %d, robust = {width = 8, batch_size = 8, epochs = %d}, paper = {batch_size = 8}}
"""
SEEDS = BMODE % (3, 3) + 'simulation = {realizations = 40, realizations_per_galaxy = 2, storage = "seeds"}\n'
GLOBAL21 = """study = "global21"
seed = 3
channels = {first_mhz = 50.0, last_mhz = 145.0, count = 48}
evaluation = {realizations = 4}
training = {max_epochs = 2, width = 8, components = 2}
"""
JOBS = {
    "bmode-maps": BMODE % (3, 3) + "simulation = {realizations = 20}\n",
    "bmode-seeds": SEEDS + 'ilc = {methods = ["harmonic", "constrained", "needlet"]}\n',
    "bmode-mask": SEEDS + 'mask = {file = "mask.fits"}\n',
    "bmode-stopped-simulating": SEEDS,
    "bmode-stopped-training": BMODE % (20, 20) + 'simulation = {realizations = 20, storage = "seeds"}\n',
    "global21-robust": GLOBAL21 + 'simulation = {realizations = 100, storage = "seeds"}\n',
    "global21-paper": GLOBAL21 + 'recipe = "paper"\nsimulation = {realizations = 20, storage = "maps"}\n',
}
STOP_AT = {
    "bmode-stopped-simulating": "records/sims/train/model-3.chunk",
    "bmode-stopped-training": "records/models/robust/progress.json",
}
CHANNELS = "frequency_ghz,fwhm_arcmin,depth_p_uk_arcmin\n" + "".join(
    f"{ghz},{3000 / ghz:.1f},{depth}\n"
    for ghz, depth in {30: 12, 45: 9, 70: 5, 100: 3, 140: 2, 190: 3, 260: 6, 350: 15, 500: 80}.items()
)


def start(*arguments):
    return subprocess.Popen([sys.executable, "-P", "-m", "hpcsim", *map(str, arguments)])


def hpcsim(*arguments):
    assert start(*arguments).wait() == 0


def applied(name, files):
    hpcsim("apply", name, *files, "--out", f"{name}-result")
    return json.loads(Path(f"{name}-result/result.json").read_text())


def values(name):
    """What a finished run gives."""
    found = {"metrics": Path(name, "report/metrics.csv").read_text(), "arrays": {}}
    for store in ("sims", "reduced"):
        for group in ("train", "evaluation"):
            for key, array in xr.open_zarr(f"{name}/{store}.zarr", group=group).items():
                flat = array.values.ravel()
                found["arrays"][f"{store}/{group}/{key}"] = flat[:: -(-len(flat) // 40)].tolist()
    if name.startswith("bmode"):
        hpcsim("export", name, "--realization", 1, "--out", f"{name}-maps")
        files = sorted(Path(f"{name}-maps").glob("*.fits"))
        found["export"] = {file.name: hp.read_map(file, (1, 2))[:, ::700].tolist() for file in files}
        found["apply"] = applied(name, files)
    elif name == "global21-robust":
        spectrum = xr.open_zarr(f"{name}/reduced.zarr", group="evaluation").spectrum[0, 0]
        np.savetxt("spectrum.txt", np.column_stack([spectrum.channel, spectrum]), header="freq[MHz] T[K]")
        found["apply"] = applied(name, ["spectrum.txt"])
    return found


def kill_half_way(name):
    shutil.rmtree(name)
    process = start("run", f"{name}.toml", "--out", name, "--ranks", 1)
    while not Path(name, STOP_AT[name]).exists():
        assert process.poll() is None
        family = psutil.Process(process.pid).children(recursive=True) if Path(name).exists() else []
    for victim in (*family[::-1], process):
        os.kill(victim.pid, signal.SIGKILL)
    process.wait()


def anonymise(folder):
    """Logs and host names tell of one machine, and only one report is needed with its pictures."""
    shutil.rmtree(folder / "logs")
    (folder / "records/hpcsim.lock").write_text("process 1 on host")
    for path in folder.glob("records/*.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"host": "host"}))
    if folder.name != "global21-robust":
        shutil.rmtree(folder / "report", ignore_errors=True)


def main(out):
    out.mkdir()
    Path("channels.csv").write_text(CHANNELS)
    hp.write_map("mask.fits", abs(hp.pix2vec(8, np.arange(768))[2]) > 0.2, dtype=np.uint8)
    for name, text in JOBS.items():
        Path(f"{name}.toml").write_text(text)
        hpcsim("run", f"{name}.toml", "--out", name, "--ranks", 1)
        (out / f"{name}.json").write_text(json.dumps(values(name)) + "\n")
        if name in STOP_AT:
            kill_half_way(name)
        anonymise(Path(name))
        with tarfile.open(out / f"{name}.tar.xz", "w:xz") as archive:
            archive.add(name)


if __name__ == "__main__":
    target = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        main(target)
