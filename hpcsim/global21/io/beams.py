"""A user's beam, as FEKO's text or in any format that pyuvdata reads."""

import gzip
import lzma
import re
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from hpcsim.engine.errors import UserError
from hpcsim.global21.beam import Beam, tabulated

_OPENERS = {".xz": lzma.open, ".gz": gzip.open}
_HEADING = re.compile(r"^\s*#\s*FREQUENCY\s+([\d.]+)\s*MHz.*$", re.MULTILINE | re.IGNORECASE)
_DAMAGE = (ValueError, IndexError, EOFError, lzma.LZMAError, gzip.BadGzipFile)
_WIDEST_GAP = np.radians(61)  # between azimuths: six of them just resolve a dipole's two lobes
_LAYOUT = (
    "Each frequency needs a line '#FREQUENCY 40 MHz', and then rows of 'az', an azimuth, and the gain in dB"
)


# Frequencies in MHz, azimuths and elevations in radians, and the power on those three axes.
type _Samples = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]


def _text(path: Path) -> str:
    with _OPENERS.get(path.suffix.lower(), open)(path, "rt", encoding="utf-8-sig") as file:  # type: ignore[operator]
        return str(file.read())


def _feko(path: Path) -> _Samples:
    """The gains of a row are at even steps of elevation, from 0 to 90 degrees."""
    try:
        _, *parts = _HEADING.split(_text(path))
        frequency = np.array(parts[::2], float)
        rows = np.array(
            [np.loadtxt(re.findall(r"(?im)^\s*az(.*)$", block) or ["x"], ndmin=2) for block in parts[1::2]]
        )
        azimuth, decibels = rows[0, :, 0], rows[..., 1:]
    except _DAMAGE:
        raise UserError(
            f"{path} is cut short, or is no FEKO beam. {_LAYOUT} from the horizon to the zenith."
        ) from None
    if (rows[..., 0] != azimuth).any():
        raise UserError(f"{path} does not have the same azimuths at each frequency. {_LAYOUT}.")
    if decibels.min() >= 0:
        raise UserError(
            f"{path} has no gain below 0 dB, as any antenna has somewhere. Give dB, not a linear gain."
        )
    elevation, power = np.linspace(0, np.pi / 2, decibels.shape[2]), 10 ** (decibels / 10)
    rings = power.mean(axis=(0, 1))
    # Only a monopole over endless ground is strongest at the horizon, and its gain sums to 4 pi over the sky.
    is_monopole = np.isclose(np.trapezoid(rings * np.cos(elevation), elevation), 2, rtol=0.05)
    if rings[0] > max(rings[-1], rings.max() / 2) and not is_monopole:
        raise UserError(
            f"{path} is strongest at the horizon. Let each row run from the horizon to the zenith."
        )
    return frequency, np.radians(azimuth), elevation, power


def _far_field(path: Path) -> _Samples:
    """FEKO's own .ffe, whose x axis points east. pyuvdata reads it only without the heading that FEKO writes."""
    try:
        _, *parts = re.split(r"(?im)^#Frequency:\s*(\S+)", _text(path))
        names, frequency = re.findall(r'"(.*?)"', parts[1]), np.array(parts[::2], float) / 1e6
        total = next(index for index, name in enumerate(names) if name.endswith("(Total)"))
        wanted = names.index("Theta"), names.index("Phi"), total
        rows = np.array(
            [np.loadtxt(b.splitlines(), comments=["#", "*"], usecols=wanted) for b in parts[1::2]]
        )
        rows = rows[:, (rows[0, :, 0] >= 0) & (rows[0, :, 0] <= 90)]
        elevation, up = np.unique(90 - rows[0, :, 0], return_inverse=True)
        azimuth, around = np.unique((90 - rows[0, :, 1]) % 360, return_inverse=True)
    except (*_DAMAGE, StopIteration):
        raise UserError(
            f"{path} is cut short, or is no FEKO far field with Theta, Phi and Gain(Total)."
        ) from None
    if not len(elevation) or np.ptp(elevation) < 90:
        raise UserError(f"{path} does not cover the sky above the horizon. Give Theta from 0 to 90 degrees.")
    power = np.full((len(frequency), len(azimuth), len(elevation)), np.nan)
    power[:, around, up] = 10 ** (rows[..., 2] / 10)
    return frequency, np.radians(azimuth), np.radians(elevation), power


def _cst_settings(path: Path) -> dict[str, Any]:
    import yaml

    try:
        settings = yaml.safe_load(path.read_bytes())
        return {**settings, "filenames": [str(name) for name in settings["filenames"]]}
    except yaml.YAMLError, KeyError, TypeError:
        raise UserError(
            f"{path} is not the YAML of a CST beam. It must list that beam's filenames."
        ) from None


def named_files(path: Path) -> list[str]:
    """The other files that a beam consists of, relative to it."""
    return list(_cst_settings(path)["filenames"]) if path.suffix == ".yaml" else []


def _uvbeam(path: Path, files: Mapping[str, Path]) -> _Samples:
    """Its first polarization. pyuvdata's azimuth runs from east through north."""
    try:
        import yaml
        from pyuvdata import UVBeam
    except ImportError:
        raise UserError(f"Reading {path} needs pyuvdata. Install hpcsim with its extra [beams].") from None
    try:
        with TemporaryDirectory() as folder:
            source = path
            if names := named_files(path):
                places = [str(files.get(name, path.parent / name).absolute()) for name in names]
                (source := Path(folder, path.name)).write_text(
                    yaml.safe_dump(_cst_settings(path) | {"filenames": places})
                )
            beam = UVBeam.from_file(str(source))
    except (ValueError, OSError, LookupError, TypeError, NotImplementedError) as error:
        raise UserError(
            f"pyuvdata cannot read {path} ({error}). FEKO's text must end in .txt, .out or .ffe."
        ) from None
    if beam.beam_type == "efield":
        beam.efield_to_power(calc_cross_pols=False)
    azimuth, elevation = np.radians(np.arange(0, 360.0, 2)), np.radians(np.arange(0, 91.0))
    around, up = (angle.ravel() for angle in np.meshgrid(azimuth, elevation, indexing="ij"))
    theta, phi = np.pi / 2 - up, (np.pi / 2 - around) % (2 * np.pi)
    if beam.pixel_coordinate_system == "healpix":  # pyuvdata interpolates none that ends at the horizon
        import healpy as hp

        maps = np.zeros((1 + beam.Nfreqs, 12 * beam.nside**2))
        maps[0, beam.pixel_array], maps[1:, beam.pixel_array] = 1, beam.data_array[0, 0].real
        found = hp.get_interp_val(maps, theta, phi, nest=beam.ordering == "nested")
        values = found[1:] / np.where(found[0] > 0, found[0], np.nan)
    else:
        try:
            values = beam.interp(az_array=phi, za_array=theta, return_basis_vector=False)[0][0, 0].real
        except ValueError as error:
            raise UserError(f"{path} does not cover the sky above the horizon ({error}).") from None
    return beam.freq_array.ravel() / 1e6, azimuth, elevation, values.reshape(-1, len(azimuth), len(elevation))


def read_beam(path: Path, frequency_mhz: np.ndarray, files: Mapping[str, Path] | None = None) -> Beam:
    """It must span these channels. `files` are copies of its `named_files`, to read in their place."""
    kind = Path(path.stem).suffix if path.suffix.lower() in _OPENERS else path.suffix
    reader = {".txt": _feko, ".out": _feko, ".ffe": _far_field}.get(kind.lower())
    frequency, azimuth, elevation, power = reader(path) if reader else _uvbeam(path, files or {})
    if (np.diff(azimuth) <= 0).any() or np.diff(azimuth, append=azimuth[0] + 2 * np.pi).max() > _WIDEST_GAP:
        raise UserError(
            f"{path} does not go once around in azimuth. Give rising azimuths from 0 to 360 degrees."
        )
    if (wrong := ~np.isfinite(power).all(axis=(1, 2)) | ~power.any(axis=(1, 2))).any():
        raise UserError(
            f"{path} has gains that are missing, NaN or infinite, or only zeros, at {frequency[wrong][0]:g} MHz. "
            "Give a number for every direction above the horizon."
        )
    order = np.argsort(frequency)
    own = frequency[order]
    if own[0] > frequency_mhz[0] or own[-1] < frequency_mhz[-1] or len(set(own)) < max(len(own), 6):
        raise UserError(
            f"{path} has {len(own)} frequencies from {own[0]:g} to {own[-1]:g} MHz. The job needs six or more, each "
            f"once, that span {frequency_mhz[0]:g} to {frequency_mhz[-1]:g} MHz."
        )
    return tabulated(own, azimuth, elevation, power[order])
