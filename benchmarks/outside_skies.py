"""Apply a run to skies made with healpy and pysm3 alone, at nside 256 and with E modes: clean, and with mistakes.

python benchmarks/outside_skies.py RUN --pixwin HEALPY_DATA [--skies 50] [PART...]

The parts: [clean] [e_modes] [d6] [mistakes] [spoilt] [channels] [memory]
"""

import argparse
import subprocess
import sys
import tempfile
from collections import Counter
from itertools import combinations
from pathlib import Path

import healpy as hp
import numpy as np
from outside_sky import OutsideSky, write

from hpcsim.api import UserError, open_run
from hpcsim.bmode.instrument import mission

R, PRESETS, ECHO = 0.005, ["d4", "s3", "a2"], mission("echo")
CHANNELS = np.column_stack([ECHO.frequency_ghz, ECHO.fwhm_arcmin, ECHO.depth_uk_arcmin])


def outside(presets, r, nside=256, lmax=500):
    return OutsideSky(CHANNELS, presets, r, nside=nside, pixwin=options.pixwin, lmax=lmax)


def write_all(maps):
    return [
        write(scratch / f"{ghz:g}.fits", stokes, ghz)
        for ghz, stokes in zip(ECHO.frequency_ghz, maps, strict=True)
    ]


def outcome(maps, band_limit=None):
    try:
        found = run.apply(dict(zip(ECHO.labels, maps, strict=True)), unit="uK_CMB", band_limit=band_limit)
    except UserError as refusal:
        causes = (
            "unobserved sky",
            "sign of U",
            "undeclared beam",
            "polarization angle",
            "coordinates",
            "look swapped",
            "trained on",
        )
        return "refused: " + next((cause for cause in causes if cause in str(refusal)), str(refusal))
    return ("DETECTED" if found.detected else "not detected") + ", with a caution" * bool(found.cautions)


def clean():
    sky, covered, holds_r, cautions = outside(PRESETS, R), [], 0, 0
    for _ in range(options.skies):
        maps, truth = sky.draw(rng)
        try:
            found = run.apply_files(write_all(maps))
        except UserError as refusal:
            print(refusal)
            continue
        covered.append(float(((found.cl_lo68 <= truth[2:48]) & (truth[2:48] <= found.cl_hi68)).mean()))
        holds_r += bool(found.r_lo95 <= R <= found.r_hi95)
        cautions += bool(found.cautions)
    print(f"{options.skies - len(covered)} of {options.skies} refused, and {cautions} have a caution")
    print(f"C_ell covered {np.mean(covered):.3f}; r held in {holds_r}")


def e_modes():
    """Band-limited, to afford 200. The angles are right, so the fitted one should scatter by its error."""
    found, refused = [], Counter()
    for presets, r in (("d1 s1 a2", 0), ("d4 s3 a2", 0.01), ("d2 s2 a2", 0.05), ("d3 s1 a2", 0)):
        sky = outside(presets.split(), r, nside=32, lmax=47)
        for _ in range(options.skies):
            try:
                found.append(
                    run.apply(
                        dict(zip(ECHO.labels, sky.draw(rng)[0], strict=True)), unit="uK_CMB", band_limit=47
                    )
                )
            except UserError as refusal:
                refused[str(refusal)] += 1
    errors = {
        "EE": [(one.ee - one.ee_theory) / one.ee_sigma for one in found],
        "EB": [one.eb / one.eb_sigma for one in found],
        "angle": [one.angle_deg / one.angle_sigma_deg for one in found],
    }
    print(f"{refused.total()} of {4 * options.skies} refused", *refused, sep="\n")
    print(f"lowest p-value {min(float(one.e_p_value) for one in found):.1g}")
    for name, own in errors.items():
        print(f"{name}, in stated errors: {np.mean(own):+.2f} ± {np.std(own):.2f}")


def d6():
    """pysm3 draws the decorrelation for each new sky."""
    np.random.seed(0)  # noqa: NPY002
    sky = outside(["d6", "s1", "a2"], 0, nside=64, lmax=64)
    print(Counter(outcome(sky.with_new_foregrounds().draw(rng)[0], 64) for _ in range(options.skies)))


def in_frame(maps, frames, turn=2):
    """Each pixel takes the Q and U of the nearest, turned by twice the angle between the two norths."""
    rotator = hp.Rotator(coord=list(frames))
    origin = rotator.I(*hp.pix2ang(256, np.arange(12 * 256**2)))
    turned = (maps[:, 0] + 1j * maps[:, 1])[:, hp.ang2pix(256, *origin)] * np.exp(
        1j * turn * rotator.angle_ref(*origin)
    )
    return np.stack([turned.real, turned.imag], axis=1)


def mistakes():
    sky, outcomes = outside(["d1", "s1", "a2"], 0), Counter()
    for _ in range(3):
        maps = sky.draw(rng)[0]
        outcomes["no mistake", outcome(maps)] += 1
        for share in (0.005, 0.02, 0.1, 0.3):
            height = np.array(hp.pix2vec(256, np.arange(12 * 256**2))).T @ hp.rotator.dir2vec(
                *rng.uniform(0, 3, 2)
            )
            plane = abs(hp.pix2vec(256, np.arange(12 * 256**2))[2])
            for patch in (height > 1 - 2 * share, plane < share):
                outcomes["zeros", outcome(np.where(patch, 0, maps))] += 1
                outcomes["a constant", outcome(np.where(patch, maps.mean(axis=2, keepdims=True), maps))] += 1
        outcomes["U flipped", outcome(maps * [[1], [-1]])] += 1
        outcomes["Q and U swapped", outcome(maps[:, ::-1])] += 1
        for frames in ("GC", "GE"):
            outcomes["another frame", outcome(in_frame(maps, frames))] += 1
    print(*outcomes.items(), sep="\n")


def spoilers():
    """Of maps (channel, 2, pixel) at nside 256."""
    theta, phi = hp.pix2ang(256, np.arange(12 * 256**2))

    def each(change):
        return lambda maps: np.array([change(stokes) for stokes in maps])

    def smoothed(stokes):
        return hp.smoothing([0 * stokes[0], *stokes], np.radians(2), lmax=300, iter=0)[1:]

    def clipped(stokes):
        size = np.hypot(*stokes)
        return stokes * np.minimum(np.quantile(size, 0.99) / size, 1)

    return {
        "NESTED as RING": each(lambda stokes: hp.reorder(stokes, r2n=True)),
        "smoothed by 2 degrees": each(smoothed),
        "mirrored in longitude": lambda maps: maps[..., hp.ang2pix(256, theta, -phi)],
        "Q and U not turned with the frame": lambda maps: in_frame(in_frame(maps, "GC"), "CG", 0),
        "degraded to nside 32 and back": each(lambda stokes: hp.ud_grade(hp.ud_grade(stokes, 32), 256)),
        "the brightest 1% clipped": each(clipped),
        "an undeclared smooth mask": lambda maps: maps * (1 - 0.8 * np.exp(-((np.cos(theta) / 0.2) ** 2))),
    }


def spoilt():
    sky, outcomes = outside(["d1", "s1", "a2"], 0), Counter()
    for _ in range(3):
        maps = sky.draw(rng)[0]
        outcomes.update((name, outcome(spoil(maps))) for name, spoil in spoilers().items())
    print(*sorted(outcomes.items()), sep="\n")


def channels():
    sky = outside(["d1", "s1", "a2"], 0, nside=32, lmax=47)
    maps, order = sky.draw(rng)[0], np.arange(len(ECHO))
    for name, factor in {"1,000 times too large": 1000, "U flipped": np.array([[1], [-1]])}.items():
        faulty = (np.where((order == c)[:, None, None], maps * factor, maps) for c in order)
        print(f"one channel {name}:", Counter(outcome(one, 47) for one in faulty))
    swaps = (np.select([order == a, order == b], [b, a], order) for a, b in combinations(order, 2))
    print("two channels swapped:", Counter(outcome(maps[swap], 47) for swap in swaps))
    noise = np.array([sky.noise(rng, np.sqrt(8) * depth) for depth in ECHO.depth_uk_arcmin])
    print("three times the noise:", outcome(maps + noise, 47))


def memory():
    files = write_all(OutsideSky(CHANNELS, PRESETS, R, nside=1024, pixwin=None, lmax=150).draw(rng)[0])
    # Through a fresh interpreter, since a child starts with its parent's peak.
    watch = "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
    watch += "print(f'nside 1024: peak {resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e9:.2f} GB')"
    apply = [sys.executable, "-m", "hpcsim", "apply", options.run, *files, "--out", scratch / "result"]
    subprocess.run([sys.executable, "-c", watch, *apply], check=True)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (clean, e_modes, d6, mistakes, spoilt, channels, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument(
        "--pixwin", required=True, help="a folder with pixel_window_functions/, from healpy-data"
    )
    parser.add_argument("--skies", type=int, default=50)
    options = parser.parse_intermixed_args()
    run = open_run(options.run)
    with tempfile.TemporaryDirectory() as name:
        for part in options.parts:
            scratch, rng = Path(name), np.random.default_rng(0)
            print(part, flush=True)
            parts[part]()
