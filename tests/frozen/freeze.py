"""Make the smallest runs that exercise a release's format, with the values that they give.

PYTHONPATH=CHECKOUT_OF_THE_RELEASE python tests/frozen/freeze.py tests/frozen/format-N

An archive is made once, by its release, and never again. The jobs here are those of the latest format.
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
instrument = {file = "channels.csv"}
evaluation = {realizations = 2, r = [0.01], calibration = 2}
training = {max_epochs = %d, robust = {width = 8, batch_size = 8, epochs = %d}, paper = {batch_size = 8}}
"""
SMALL = "sky = {nside = 8, lmax = 16, beam_fwhm_deg = 15.0}\n"
SEEDS = 'simulation = {realizations = 40, realizations_per_galaxy = 4, storage = "seeds"}\n'
GLOBAL21 = """study = "global21"
seed = 3
channels = {first_mhz = 50.0, last_mhz = 145.0, count = 48}
evaluation = {realizations = 4}
training = {max_epochs = 2, width = 8, components = 2}
"""
DRIFT = """study = "global21-drift"
seed = 3
channels = {first_mhz = 50.0, last_mhz = 100.0, count = 26}
signal = {model = "flattened-gaussian"}
site = {bins = 3}
simulation = {realizations = 1000}
evaluation = {realizations = 2, signal = {A = 0.5, nu0 = 78.0, w = 19.0, tau = 7.0}}
"""
JOBS = {
    "bmode-maps": BMODE % (3, 3) + SMALL + "simulation = {realizations = 20}\n",
    "bmode-seeds": BMODE % (3, 3) + SMALL + SEEDS + 'ilc = {methods = ["harmonic", "needlet"]}\n',
    "bmode-cut": BMODE % (3, 3)
    + SMALL
    + SEEDS
    + 'mask = {file = "mask.fits"}\nnoise = {hits = "hits.fits", splits = 2}\n',
    "bmode-stopped-training": BMODE % (20, 20)
    + SMALL
    + 'simulation = {realizations = 20, storage = "seeds"}\n',
    "global21-robust": GLOBAL21 + 'simulation = {realizations = 100, storage = "seeds"}\n',
    "global21-paper": GLOBAL21 + 'recipe = "paper"\nsimulation = {realizations = 20, storage = "maps"}\n',
    "global21-drift": DRIFT,
}
STOP_AT = {"bmode-stopped-training": "records/models/robust/progress.json"}
CHANNELS = "frequency_ghz,fwhm_arcmin,depth_p_uk_arcmin\n" + "".join(
    f"{ghz},{3000 / ghz:.1f},{depth}\n"
    for ghz, depth in {30: 12, 45: 9, 70: 5, 100: 3, 140: 2, 190: 3, 260: 6, 350: 15, 500: 80}.items()
)


def start(*arguments):
    return subprocess.Popen([sys.executable, "-P", "-m", "hpcsim", *map(str, arguments)])


def hpcsim(*arguments):
    assert start(*arguments).wait() == 0


def applied(name, files):
    """The result's files stay in the run's folder, without their pictures."""
    hpcsim("apply", name, *files, "--out", out := Path(name, "result"))
    for picture in (*out.glob("*.png"), *out.glob("*.pdf"), out / "index.html"):
        picture.unlink()
    return json.loads((out / "result.json").read_text())


def likelihoods(name):
    """ln L of the stored likelihood file, for a few white spectra in µK²."""
    from hpcsim.bmode.inference.likelihood import Likelihood
    from hpcsim.bmode.inference.spectra import CleanedSky
    from hpcsim.engine.arrays import load_arrays

    sky = CleanedSky(**load_arrays(Path(name, "result/likelihood.safetensors"))[0])
    return [[cl, Likelihood(sky)(np.full(sky.scales.lmax - 1, cl))] for cl in (1e-6, 1e-5, 1e-4)]


def values(name):
    """What a finished run gives."""
    found = {"metrics": Path(name, "report/metrics.csv").read_text(), "arrays": {}}
    for store in Path(name).glob("*.zarr"):
        for group in sorted(path.name for path in store.iterdir() if path.is_dir()):
            for key, array in xr.open_zarr(store, group=group).items():
                flat = array.values.ravel()
                found["arrays"][f"{store.stem}/{group}/{key}"] = flat[:: -(-len(flat) // 40)].tolist()
    if name.startswith("bmode"):
        hpcsim("export", name, "--realization", 1, "--out", f"{name}-maps")
        files = sorted(Path(f"{name}-maps").glob("*.fits"))
        maps = {file.name: hp.read_map(file, (1, 2)) for file in files}
        found["export"] = {key: both[:, :: both.shape[1] // 5].tolist() for key, both in maps.items()}
        found["apply"], found["likelihood"] = applied(name, files), likelihoods(name)
    elif name == "global21-robust":
        spectrum = xr.open_zarr(f"{name}/reduced.zarr", group="evaluation").spectrum[0, 0]
        table = np.column_stack([spectrum.channel, spectrum])
        np.savetxt(f"{name}/spectrum.txt", table, header="freq[MHz] T[K]")
        found["apply"] = applied(name, [f"{name}/spectrum.txt"])
    elif name == "global21-drift":
        scan = xr.open_zarr(f"{name}/reduced.zarr", group="evaluation").scan[0, 1].to_series().reset_index()
        np.savetxt(f"{name}/spectrum.txt", scan, header="lst[h] freq[MHz] T[K]")
        found["apply"] = applied(name, [f"{name}/spectrum.txt"])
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
    hp.write_map("hits.fits", 2 + hp.pix2vec(8, np.arange(768))[0], column_names=["HITS"], dtype=np.float32)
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
