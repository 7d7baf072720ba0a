"""A folder of FITS maps as a foreground."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from hpcsim.bmode.harmonics import LMIN, Modes
from hpcsim.bmode.instrument import Instrument
from hpcsim.bmode.io.frames import check_frames
from hpcsim.bmode.io.manifest import read_manifest
from hpcsim.bmode.io.observations import read_channels
from hpcsim.bmode.sky.survey.coverage import WholeSky
from hpcsim.bmode.sky.survey.scales import Scales
from hpcsim.engine.arrays import Arrays, cached
from hpcsim.engine.errors import MissingInputError
from hpcsim.engine.files import sha256

_ENDINGS = (".fits", ".fits.gz", ".fit")


@dataclass(frozen=True)
class MapFolder:
    """One Galaxy, as a map for each channel with no beam. `manifest.csv`, if it is there, lists the files."""

    path: Path
    dropped: tuple[str, ...] = ()  # labels of channels that the job leaves out

    def _read(self, instrument: Instrument, lmax: int, files: list[Path], manifest: Path | None) -> Arrays:
        whole = WholeSky(Scales(LMIN, lmax))
        maps = read_channels(files, instrument, whole, manifest, dropped=self.dropped, is_template=True)
        check_frames(maps)
        used = {
            f"channel {label}": Path(file)
            for label, file in zip(instrument.labels, maps.sources, strict=True)
        }
        used |= {manifest.name: manifest} if manifest else {}
        digests = {name: np.frombuffer(bytes.fromhex(sha256(file)), np.uint8) for name, file in used.items()}
        return {"e_and_b": maps.pure} | digests

    def _computed(self, instrument: Instrument, lmax: int) -> Arrays:
        manifest = path if (path := self.path / "manifest.csv").is_file() else None
        found = (file for file in self.path.glob("[!.]*") if file.name.lower().endswith(_ENDINGS))
        files = list(read_manifest(manifest)) if manifest else sorted(found)
        if not files:
            raise MissingInputError(
                f"There are no FITS files in {self.path}. Give a folder with a map for each channel."
            )
        present = [*files, *filter(None, [manifest])]
        key = {
            "files": [(str(path), path.stat().st_size, path.stat().st_ctime_ns) for path in present],
            "channels": [
                instrument.rows(),
                {name: curve.tolist() for name, curve in instrument.curves.items()},
            ],
            "lmax": lmax,
        }
        return cached("maps", key, partial(self._read, instrument, lmax, files, manifest))

    def checksums(self, instrument: Instrument, lmax: int) -> dict[str, str]:
        return {k: v.tobytes().hex() for k, v in self._computed(instrument, lmax).items() if k != "e_and_b"}

    def draw(self, rng: np.random.Generator, instrument: Instrument, lmax: int, *, with_e: bool) -> Modes:
        e, b = self._computed(instrument, lmax)["e_and_b"].swapaxes(0, 1)
        return Modes(b, e)
