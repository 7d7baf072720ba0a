"""Foregrounds from pysm3, by preset string. Each component is computed once and cached."""

import importlib.metadata
import importlib.util
import os
import re
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from hpcsim.bmode.instrument import Instrument
from hpcsim.engine.arrays import Arrays, cached
from hpcsim.engine.errors import UserError
from hpcsim.engine.files import sha256
from hpcsim.engine.streams import stream


@cache
def _classes() -> dict[str, str]:
    """The Galactic presets whose randomness, if any, can be seeded. Read from disk: the import is slow."""
    spec = importlib.util.find_spec("pysm3")
    assert spec and spec.origin
    presets = tomllib.loads((Path(spec.origin).parent / "data" / "presets.cfg").read_text(encoding="utf-8"))
    classes = {name: preset.get("class", "several") for name, preset in presets.items()}
    return {
        n: c for n, c in classes.items() if re.fullmatch(r"(d|s|a|f|co)\d+", n) and "Realization" not in c
    }


def components(preset: str) -> list[str]:
    """`d1s1a2` as d1, s1 and a2. Raises ValueError for anything else."""
    names = re.findall(r"[a-z]+\d+", preset)
    if not names or "".join(names) != preset or not set(names) <= set(_classes()):
        raise ValueError(
            f"it should be synthetic, or PySM presets as in d1s1a2, from: {' '.join(_classes())}"
        )
    if len({name.rstrip("0123456789") for name in names}) < len(names):
        raise ValueError("it should have one model of each component")
    return names


@contextmanager
def _templates_opened() -> Iterator[dict[str, str]]:
    """Collect the checksum of each file that pysm3 opens. With PYSM_LOCAL_DATA set, it may not download."""
    from astropy.utils.data import conf
    from pysm3.utils import RemoteData

    checksums, original, local = {}, RemoteData.get, os.environ.get("PYSM_LOCAL_DATA")

    def get(self: Any, filename: str) -> str:
        try:
            path = original(self, filename)
        except OSError as error:
            cause = f"it is not in {local}" if local else f"the download failed ({error})"
            raise UserError(
                f"PySM needs the template {filename}, and {cause}. Point PYSM_LOCAL_DATA at a copy of "
                "pysm-data that has it, or leave PYSM_LOCAL_DATA unset on a machine that can download."
            ) from None
        checksums[str(filename)] = sha256(Path(path))
        return path

    RemoteData.get = get
    try:
        with conf.set_temp("allow_internet", conf.allow_internet and not local):
            yield checksums
    finally:
        RemoteData.get = original


def _compute(
    name: str, instrument: Instrument, lmax: int, nside: int, seed: int | None, draws: int
) -> Arrays:
    import logging

    import pysm3

    from hpcsim.bmode.transforms import b_modes

    logging.getLogger("pysm3").setLevel(logging.CRITICAL)
    with _templates_opened() as checksums:
        sky = pysm3.Sky(nside=nside, preset_strings=[name])

    @cache
    def emission(ghz: float) -> np.ndarray:
        # One frequency a call, since an array means a bandpass. At exactly 545 GHz, pysm3 3.4.6 leaves
        # dust polarization unscaled.
        ghz = ghz * (1 + 1e-9) if ghz == 545 else ghz
        return sky.get_emission(ghz * pysm3.units.GHz).to_value(pysm3.units.uK_RJ)[1:].astype(float)

    alm = []
    state = np.random.get_state()  # noqa: NPY002 (d6 draws from the global generator)
    for draw in range(draws):
        np.random.seed(stream(seed or 0, "pysm", name, draw).integers(2**32))  # noqa: NPY002
        emission.cache_clear()
        alm.append([b_modes(instrument.observe(emission, c), lmax) for c in range(len(instrument))])
    np.random.set_state(state)  # noqa: NPY002
    digests = {file: np.frombuffer(bytes.fromhex(value), np.uint8) for file, value in checksums.items()}
    return {"alm": np.array(alm), **digests}


@cache
def _local_templates(folder: str | None) -> list[tuple[str, int, int]]:
    files = sorted(path for path in Path(folder).rglob("*") if path.is_file()) if folder else []
    return [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in files]


def _component(name: str, instrument: Instrument, lmax: int, nside: int, seed: int, draws: int) -> Arrays:
    is_random = "Decorrelated" in _classes()[name]
    variant = (seed, draws) if is_random else (None, 1)
    key = {
        "pysm3": importlib.metadata.version("pysm3"),
        "templates": _local_templates(os.environ.get("PYSM_LOCAL_DATA")),
        "bands": [instrument.frequency_ghz.tolist(), instrument.bandwidth_ghz.tolist()],
        "sky": [lmax, nside, *variant],
    }
    return cached(f"sky-{name}", key, lambda: _compute(name, instrument, lmax, nside, *variant))


def pysm_sky(
    preset: str, instrument: Instrument, lmax: int, *, nside: int, seed: int, draws: int = 1
) -> tuple[np.ndarray, dict[str, str]]:
    """B harmonics (draw, channel, mode) in µK_CMB with no beam, and each template's SHA-256."""
    parts = [_component(name, instrument, lmax, nside, seed, draws) for name in components(preset)]
    alm = np.sum([np.broadcast_to(part["alm"], (draws, *part["alm"].shape[1:])) for part in parts], axis=0)
    return alm, {key: value.tobytes().hex() for part in parts for key, value in part.items() if key != "alm"}
