"""The 21 cross-spectra of SO's two splits, beside NaMaster's under the same window, and the time of each from maps.

python benchmarks/namaster_cross.py DATA [--python PYTHON_WITH_PYMASTER] [--skies 5] [--nside 512]

The skies are healpy's: a CMB, Gaussian dust and synchrotron, and noise. Neither code's set-up is timed.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import healpy as hp
import numpy as np
from ground_sky import HITS
from outside_sky import camb_spectra

from hpcsim.bmode.emission import cmb_spectrum, dust_spectrum, synchrotron_spectrum
from hpcsim.bmode.inference.spectra.pairs import PairSpectra
from hpcsim.bmode.instrument.windows import pixel_window
from hpcsim.bmode.io import windowing
from hpcsim.bmode.io.observations import read_arrays
from hpcsim.bmode.sky.effects import Calibration
from hpcsim.bmode.sky.survey import purity
from hpcsim.bmode.transforms import rings
from hpcsim.studies import new_run


def draw(rng, instrument, beams, hits, cmb):
    """(channel, split, Q and U, pixel). The foregrounds have the levels of Wolz et al. (2024)."""
    lmax, nside = beams.shape[1] - 1, hp.npix2nside(len(hits))
    ell, m = hp.Alm.getlm(lmax)
    per_dl = 2 * np.pi / (ell * (ell + 1.0)).clip(6) * np.array([[2], [1]])
    powers = [
        cmb[:, ell],
        28 * (ell.clip(2) / 80) ** -0.16 * per_dl,
        1.6 * (ell.clip(2) / 80) ** -0.93 * per_dl,
    ]
    real, imaginary = rng.standard_normal((2, 3, 2, len(ell)))
    fields = np.where(m, (real + 1j * imaginary) / np.sqrt(2), real) * np.sqrt(powers)
    maps = []
    for ghz, beam, depth in zip(instrument.frequency_ghz, beams, instrument.depth_uk_arcmin, strict=True):
        laws = [cmb_spectrum(ghz), dust_spectrum(ghz) * cmb_spectrum(353), synchrotron_spectrum(ghz)]
        alm = np.tensordot(laws, fields, 1) / laws[0] * beam[ell]
        sigma = depth / hp.nside2resol(nside, arcmin=True) * np.sqrt(2 / hits.clip(0.01))
        maps.append(
            np.array(hp.alm2map_spin(list(alm), nside, 2, lmax))
            + sigma * rng.standard_normal((2, 2, len(hits)))
        )
    return np.array(maps)


def main(options, scratch):
    observatory = new_run("bmode-so", scratch, [f"noise.hits={options.data / HITS}"]).study.observatory
    instrument, coverage, nside = observatory.instrument, observatory.coverage, options.nside
    ours = PairSpectra(observatory, Calibration(gain_rms=0))
    beams = np.pad(observatory.beams, [(0, 0), (2, 0)], "edge") * pixel_window(nside, observatory.reach).clip(
        1e-3
    )
    window = purity.derivative(hp.Rotator(coord="GC").rotate_alm(coverage.footprint.window), 0, rings(nside))
    window *= windowing.used_pixels(coverage, nside, "C")
    hits = hp.ud_grade(hp.read_map(options.data / HITS, dtype=float), nside)
    np.savez(scratch / "setup.npz", window=window, beams=beams, edges=ours.edges)
    command = [options.python, Path(__file__).with_name("namaster_peer.py")]
    rng, cmb, differences, seconds = np.random.default_rng(0), camb_spectra(0, observatory.reach)[1:3], [], []
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as peer:
        print(scratch / "setup.npz", file=peer.stdin, flush=True)
        for _ in range(options.skies):
            maps = draw(rng, instrument, beams, hits * 0.1 / hits.mean(), cmb)
            np.savez(scratch / "sky.npz", maps=maps)
            print(scratch / "sky.npz", file=peer.stdin, flush=True)
            theirs, their_seconds = json.loads(peer.stdout.readline())
            start, by_label = time.process_time(), dict(zip(instrument.labels, maps, strict=True))
            stated = {"unit": "uK_CMB", "coordsys": "C", "band_limit": observatory.reach}
            read = replace(read_arrays(by_label, instrument, coverage, **stated), needs_plain=False)
            sky = read.seen.map(lambda field: field[0])
            measured = ours.measure(sky.pure, sky.nulls)
            seconds.append([time.process_time() - start, their_seconds])
            differences.append((measured.bandpowers - theirs) / ours.cross_spectra(measured).sigma)
    differences, (own, other) = np.array(differences), np.min(seconds, axis=0)
    print("Difference in errors, by band from", ours.edges[:-1])
    print("rms over skies and pairs", np.sqrt(np.mean(differences**2, axis=(0, 2))).round(3))
    print("largest mean over skies ", abs(differences.mean(axis=0)).max(axis=1).round(3))
    print(f"A sky takes {own:.2f} s, and {other:.2f} s in NaMaster: {other / own:.1f} times as long")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--python", default=sys.executable)
    parser.add_argument("--skies", type=int, default=5)
    parser.add_argument("--nside", type=int, default=512)
    with tempfile.TemporaryDirectory() as folder:
        main(parser.parse_args(), Path(folder))
