"""A user's beam, as FEKO's text or in any format that pyuvdata reads."""

import gzip
import lzma
import re
from pathlib import Path

import numpy as np

from hpcsim.engine.errors import UserError
from hpcsim.global21.beam import Beam, tabulated

_OPENERS = {".xz": lzma.open, ".gz": gzip.open}
_HEADING = re.compile(r"^\s*#\s*FREQUENCY\s+([\d.]+)\s*MHz.*$", re.MULTILINE | re.IGNORECASE)
_LAYOUT = (
    "Each frequency needs a line '#FREQUENCY 40 MHz', and then rows of 'az', an azimuth, and the gain in dB"
)


def _feko(path: Path) -> Beam:
    """The gains of a row are at even steps of elevation, from 0 to 90 degrees."""
    try:
        with _OPENERS.get(path.suffix.lower(), open)(path, "rt", encoding="utf-8-sig") as file:  # type: ignore[operator]
            _, *parts = _HEADING.split(file.read())
        frequency = np.array(parts[::2], float)
        rows = np.array(
            [np.loadtxt(re.findall(r"(?im)^\s*az(.*)$", block) or ["x"], ndmin=2) for block in parts[1::2]]
        )
        azimuth, decibels = rows[0, :, 0], rows[..., 1:]
    except ValueError, IndexError, EOFError, lzma.LZMAError, gzip.BadGzipFile:
        raise UserError(
            f"{path} is cut short, or is no FEKO beam. {_LAYOUT} from the horizon to the zenith."
        ) from None
    if (rows[..., 0] != azimuth).any() or (np.diff(azimuth) <= 0).any() or np.ptp(azimuth) < 300:
        raise UserError(f"{path} does not go once around in azimuth, in the same steps at each frequency.")
    order, elevation = np.argsort(frequency), np.linspace(0, np.pi / 2, decibels.shape[2])
    return tabulated(frequency[order], np.radians(azimuth), elevation, 10 ** (decibels[order] / 10))


def _uvbeam(path: Path) -> Beam:
    """Its first polarization. pyuvdata's azimuth runs from east through north."""
    try:
        from pyuvdata import UVBeam
    except ImportError:
        raise UserError(f"Reading {path} needs pyuvdata. Install hpcsim with its extra [beams].") from None
    try:
        beam = UVBeam.from_file(path)
    except (ValueError, OSError, KeyError) as error:
        raise UserError(
            f"pyuvdata cannot read {path} ({error}). FEKO's text must end in .txt or .out."
        ) from None
    if beam.beam_type == "efield":
        beam.efield_to_power(calc_cross_pols=False)
    azimuth, elevation = np.radians(np.arange(0, 360.0, 2)), np.radians(np.arange(0, 91.0))
    around, up = (angle.ravel() for angle in np.meshgrid(azimuth, elevation, indexing="ij"))
    try:
        values = beam.interp(
            az_array=(np.pi / 2 - around) % (2 * np.pi), za_array=np.pi / 2 - up, return_basis_vector=False
        )[0]
    except ValueError as error:
        raise UserError(f"{path} does not cover the sky above the horizon ({error}).") from None
    order = np.argsort(frequency := beam.freq_array.ravel() / 1e6)
    return tabulated(
        frequency[order],
        azimuth,
        elevation,
        values[0, 0, order].real.reshape(-1, len(azimuth), len(elevation)),
    )


def read_beam(path: Path, frequency_mhz: np.ndarray) -> Beam:
    """It must span these channels."""
    beam = _feko(path) if {".txt", ".out"} & {suffix.lower() for suffix in path.suffixes} else _uvbeam(path)
    own = beam.frequency_mhz
    if own[0] > frequency_mhz[0] or own[-1] < frequency_mhz[-1] or len(set(own)) < max(len(own), 6):
        raise UserError(
            f"{path} has {len(own)} frequencies from {own[0]:g} to {own[-1]:g} MHz. The job needs six or more, each "
            f"once, that span {frequency_mhz[0]:g} to {frequency_mhz[-1]:g} MHz."
        )
    return beam
