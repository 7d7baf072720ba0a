"""A simulated sky as the files that an experiment would release."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from hpcsim.bmode.fits import MAX_NSIDE, encode_maps
from hpcsim.bmode.harmonics import LMIN, per_mode
from hpcsim.bmode.skies import Skies
from hpcsim.bmode.transforms import highest_multipole, stokes_maps
from hpcsim.bmode.windows import gaussian_beam, pixel_window
from hpcsim.engine.errors import UserError
from hpcsim.engine.job import did_you_mean
from hpcsim.engine.outputs import delivering


def _view(skies: Skies, foreground: str | None) -> int:
    names = skies.set.foregrounds
    if foreground is not None and foreground not in names:
        raise UserError(
            f"The group {skies.set.name} has no foreground {foreground!r}. {did_you_mean(foreground, names)}"
        )
    return names.index(foreground) if foreground else 0


def export_sky(
    skies: Skies,
    realization: int,
    folder: Path,
    *,
    foreground: str | None = None,
    nside: int | None = None,
    redo: bool = False,
) -> list[Path]:
    """An IQU file for each channel, at its own beam and with the pixel window. I and E are zero."""
    lmax = skies.observatory.lmax
    nside = 2 * skies.observatory.nside if nside is None else nside
    if not 0 <= realization < skies.set.size:
        raise UserError(
            f"There is no realization {realization}: {skies.set.name} has 0 to {skies.set.size - 1}."
        )
    if nside.bit_count() != 1 or nside > MAX_NSIDE or highest_multipole(nside) < lmax:
        raise UserError(
            f"nside = {nside} must be a power of 2 up to {MAX_NSIDE} that resolves lmax = {lmax}."
        )
    view, paths = _view(skies, foreground), []
    request = f"{skies.set.name} {realization} {view} {nside}"
    with delivering(folder, "export", request=request, redo=redo) as staged:
        for name, content in _files(skies, realization, view, nside):
            (staged / name).write_bytes(content)
            paths.append(folder / name)
    return paths


def _files(skies: Skies, realization: int, view: int, nside: int) -> Iterator[tuple[str, bytes]]:
    instrument, lmax = skies.observatory.instrument, skies.observatory.lmax
    windows = gaussian_beam(instrument.fwhm_arcmin, lmax) * pixel_window(nside, lmax)
    channels = skies.one(realization, view)[0] * per_mode(windows[:, LMIN:])
    r = float(skies.read("r", range(realization, realization + 1))[0])
    for channel, (label, b) in enumerate(zip(instrument.labels, channels, strict=True)):
        q, u = stokes_maps(np.stack([np.zeros_like(b), b]), nside)
        cards = {
            "POLCCONV": "COSMO",
            "CHANNEL": label,
            "FREQ": (instrument.frequency_ghz[channel], "GHz"),
            "BNDWID": (instrument.bandwidth_ghz[channel], "GHz, top hat"),
            "FWHM": (instrument.fwhm_arcmin[channel], "arcmin, Gaussian; pixel window applied"),
            "BANDLIM": (lmax, "no multipole above this; I and E are zero"),
            "TRUE_R": (r, "tensor-to-scalar ratio"),
            "SEED": (skies.set.seed, "of the hpcsim job"),
            "SIMGROUP": skies.set.name,
            "SIMINDEX": realization,
        }
        name = f"{channel:02d}_{re.sub(r'[^A-Za-z0-9.-]', '_', label)}.fits"
        yield name, encode_maps({"I_STOKES": np.zeros_like(q), "Q_STOKES": q, "U_STOKES": u}, cards)
