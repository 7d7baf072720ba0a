"""Apply a run to FITS files made with healpy and pysm3 alone: d4s3a2, r = 0.005, nside 256, E modes included.

python benchmarks/outside_skies.py RUN --pixwin HEALPY_DATA [--skies 50]
"""

import argparse
import subprocess
import sys
import tempfile
from itertools import combinations
from pathlib import Path

import healpy as hp
import numpy as np
from outside_sky import OutsideSky, write

from hpcsim.api import UserError, open_run
from hpcsim.bmode.apply import Analyst
from hpcsim.bmode.instrument import mission
from hpcsim.bmode.observations import read_channels
from hpcsim.studies import finished_run

R, PRESETS, ECHO = 0.005, ["d4", "s3", "a2"], mission("echo")
CHANNELS = np.column_stack([ECHO.frequency_ghz, ECHO.fwhm_arcmin, ECHO.depth_uk_arcmin])


def write_all(folder, maps):
    return [
        write(folder / f"{ghz:g}.fits", stokes, ghz)
        for ghz, stokes in zip(ECHO.frequency_ghz, maps, strict=True)
    ]


def is_refused(function, *arguments):
    try:
        function(*arguments)
    except UserError:
        return True
    return False


def calibration(run, sky, count, folder):
    covered, holds_r, rng = [], 0, np.random.default_rng(0)
    for _ in range(count):
        maps, truth = sky.draw(rng)
        try:
            found = run.apply_files(write_all(folder, maps))
        except UserError as refusal:
            print(refusal)
            continue
        covered.append(float(((found.cl_lo68 <= truth[2:48]) & (truth[2:48] <= found.cl_hi68)).mean()))
        holds_r += bool(found.r_lo95 <= R <= found.r_hi95)
    print(
        f"{count - len(covered)} of {count} refused; C_ell covered {np.mean(covered):.3f}; r held in {holds_r}"
    )
    return maps


def faults(folder, sky, maps, scratch):
    run = finished_run(folder)
    analyst, channels, rng = (
        Analyst(run.study.observatory, run),
        np.arange(len(ECHO)),
        np.random.default_rng(1),
    )
    alm = read_channels(write_all(scratch, maps), ECHO, 47)[0]
    scaled = [
        is_refused(analyst.measure, alm * np.where(channels == c, 1000, 1)[:, None], ECHO.labels)
        for c in channels
    ]
    print(f"one channel 1,000 times too large: {sum(scaled)} of {len(scaled)} refused")
    beams = np.array([hp.gauss_beam(np.radians(fwhm / 60), 47, pol=True)[2:, 2] for fwhm in ECHO.fwhm_arcmin])
    beams, missed = np.repeat(beams, 2 * np.arange(2, 48) + 1, axis=1), []
    for pair in combinations(channels.tolist(), 2):
        swapped = alm * beams
        swapped[list(pair)] = swapped[list(pair[::-1])]
        if not is_refused(analyst.measure, swapped / beams, ECHO.labels):
            missed.append([ECHO.labels[c] for c in pair])
    print(f"two channels swapped: {190 - len(missed)} of 190 refused; missed: {missed}")
    noisy = maps + np.array([sky.noise(rng, np.sqrt(8) * depth) for depth in ECHO.depth_uk_arcmin])
    print("three times the noise: refused is", is_refused(analyst.from_files, write_all(scratch, noisy)))


def memory(folder, scratch):
    sky, rng = OutsideSky(CHANNELS, PRESETS, R, nside=1024, pixwin=None, lmax=150), np.random.default_rng(2)
    files = [
        write(scratch / f"{ghz:g}.fits", stokes, ghz)
        for ghz, stokes in zip(ECHO.frequency_ghz, sky.draw(rng)[0], strict=True)
    ]
    # Through a fresh interpreter, since a child starts with its parent's peak.
    watch = "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
    watch += "print(f'nside 1024: peak {resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e9:.2f} GB')"
    apply = [sys.executable, "-m", "hpcsim", "apply", folder, *files, "--out", scratch / "result"]
    subprocess.run([sys.executable, "-c", watch, *apply], check=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument(
        "--pixwin", required=True, help="a folder with pixel_window_functions/, from healpy-data"
    )
    parser.add_argument("--skies", type=int, default=50)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        outside = OutsideSky(CHANNELS, PRESETS, R, nside=256, pixwin=options.pixwin)
        last = calibration(open_run(options.run), outside, options.skies, Path(name))
        faults(options.run, outside, last, Path(name))
        memory(options.run, Path(name))
