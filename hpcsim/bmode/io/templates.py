"""A folder of FITS maps as a foreground."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from hpcsim.bmode.harmonics import Modes
from hpcsim.bmode.instrument import Instrument
from hpcsim.bmode.io.observations import read_channels
from hpcsim.engine.arrays import Arrays, cached
from hpcsim.engine.errors import UserError
from hpcsim.engine.files import sha256


@dataclass(frozen=True)
class MapFolder:
    """One Galaxy, as a map for each channel with no beam. `manifest.csv`, if it is there, lists the files."""

    path: Path
    dropped: tuple[str, ...] = ()  # labels of channels that the job leaves out

    def _read(self, instrument: Instrument, lmax: int, files: list[Path]) -> Arrays:
        manifest = self.path / "manifest.csv"
        given, listing = ([], manifest) if manifest.is_file() else (files, None)
        maps = read_channels(given, instrument, lmax, listing, dropped=self.dropped, is_template=True)
        used = [*map(Path, maps.sources), *filter(None, [listing])]
        return {"e_and_b": maps.e_and_b} | {
            f.name: np.frombuffer(bytes.fromhex(sha256(f)), np.uint8) for f in used
        }

    def _computed(self, instrument: Instrument, lmax: int) -> Arrays:
        present = sorted(path for path in self.path.rglob("[!.]*") if path.is_file())
        files = [
            f
            for f in present
            if f.parent == self.path and f.name.lower().endswith((".fits", ".fits.gz", ".fit"))
        ]
        if not files and self.path / "manifest.csv" not in present:
            raise UserError(
                f"There are no FITS files in {self.path}. Give a folder with a map for each channel."
            )
        key = {
            "files": [(str(path), path.stat().st_size, path.stat().st_ctime_ns) for path in present],
            "channels": [np.asarray(values).tolist() for values in vars(instrument).values()],
            "lmax": lmax,
        }
        return cached("maps", key, partial(self._read, instrument, lmax, files))

    def checksums(self, instrument: Instrument, lmax: int) -> dict[str, str]:
        return {k: v.tobytes().hex() for k, v in self._computed(instrument, lmax).items() if k != "e_and_b"}

    def draw(self, rng: np.random.Generator, instrument: Instrument, lmax: int, *, with_e: bool) -> Modes:
        e, b = self._computed(instrument, lmax)["e_and_b"].swapaxes(0, 1)
        return Modes(b, e)
