"""The keys of a job of drift scans."""

from typing import Annotated

from pydantic import AfterValidator, Field, ValidationInfo, field_validator

from hpcsim.engine.errors import UserError
from hpcsim.engine.job import InputFile, Settings
from hpcsim.global21.pipeline.settings import SpectralJob


def _by_mhz(maps: dict[str, InputFile]) -> dict[str, InputFile]:
    numbers = [float(key) for key in maps if key.replace(".", "", 1).isdecimal()]
    if len(set(numbers)) < len(maps) or not all(numbers):
        raise ValueError('each map goes under its own frequency in MHz, as in { 408 = "haslam.fits" }')
    return maps


Maps = Annotated[dict[str, InputFile], AfterValidator(_by_mhz)]


class Site(Settings):
    latitude_deg: float = Field(default=-26.7, ge=-90, le=90)
    """The antenna's latitude, positive in the north."""
    bins: int = Field(default=12, ge=1, le=48)
    """The number of equal bins of sidereal time. The first starts at 0 h."""


class BeamSettings(Settings):
    file: InputFile | None = None
    """In one of [these formats](drift.md#beams). By default, a north-south dipole over a ground plane."""
    copies: dict[str, InputFile] | None = Field(default=None, validate_default=True)
    """The run's copies of the files that a CST beam names. It fills this in itself."""
    azimuth_deg: float = Field(default=0.0, ge=-360, le=360)
    """How far the beam is turned, from north through east. FEKO's azimuth 0 is otherwise north."""

    @field_validator("copies")
    @classmethod
    def _named_by_the_beam(
        cls, copies: dict[str, InputFile] | None, info: ValidationInfo
    ) -> dict[str, InputFile] | None:
        from hpcsim.global21.io.beams import named_files

        file = info.data.get("file")
        # Copies belong to the run's own copy of the beam. Another beam may use the same names.
        if not file or (copies and file.path.match(file.stored)):
            return copies if file else None
        paths = {name: file.path.parent / name for name in named_files(file.path)}
        if missing := [path for path in paths.values() if not path.is_file()]:
            raise UserError(f"{file.path} names the far field {missing[0]}, and there is no such file.")
        return {name: InputFile.of(path) for name, path in paths.items()} or None


class SkySettings(Settings):
    maps: Maps = {}
    """HEALPix maps in K, with the CMB, by MHz: `{ 408 = "a.fits" }`. Two or more give each pixel its own
    spectral index, and one has −2.55. By default, a synthetic sky."""


class Errors(Settings):
    """What is not known of the sky and the instrument. Each simulated scan draws its own errors."""

    sky: float = Field(default=0.1, ge=0, le=0.5)
    """The rms error of the map's logarithm, from place to place."""
    index: float = Field(default=0.05, ge=0, le=0.3)
    """The rms error of the spectral index."""
    curvature: float = Field(default=0.05, ge=0, le=0.3)
    """The rms of the spectrum's curvature."""
    stretch: float = Field(default=0.01, ge=0, le=0.02)
    """The rms stretch of the beam's frequencies, as a share."""
    pattern: float = Field(default=0.005, ge=0, le=0.05)
    """The rms of each of six smooth distortions of the beam."""
    gain: float = Field(default=0.003, ge=0, le=0.05)
    """The rms error of the receiver's gain, which is smooth over the band."""
    ionosphere: float = Field(default=0.01, ge=0, le=0.1)
    """The ionosphere's optical depth at 75 MHz, which varies by 30% from bin to bin."""


class ScanNoise(Settings):
    level_mk: float = Field(default=25.0, ge=0.1, le=10_000)
    """The rms on the mean of all bins, in mid-band. It follows the sky's brightness. `apply` fits the level,
    but data with far less noise need a run with a lower one."""


class Simulation(Settings):
    realizations: int = Field(default=5000, ge=1000, le=10_000_000)
    """The number of scans from which the foreground is learnt."""


class Evaluation(Settings):
    realizations: int = Field(default=200, ge=1, le=1_000_000)
    """The number of test scans."""
    verdicts: int = Field(default=60, ge=0)
    """How many of them also get a flaw, and then the verdict of `apply` again."""
    maps: Maps = {}
    """Their sky, given as `sky.maps` is. By default, `sky.maps`, or else another synthetic sky."""
    signal: dict[str, float] = {}
    """Their signal's parameters, by name. By default, the middle of each range."""


class Training(Settings):
    max_epochs: int = Field(default=8, ge=1)
    """Passes through the scans that set the modes' widths."""
    batch_size: int = Field(default=64, ge=1)
    """Samples in one step of training, over all ranks."""
    learning_rate: float = Field(default=0.03, gt=0)
    """The optimiser's peak learning rate."""


class DriftJob(SpectralJob):
    site: Site = Site()
    beam: BeamSettings = BeamSettings()
    sky: SkySettings = SkySettings()
    errors: Errors = Errors()
    noise: ScanNoise = ScanNoise()
    simulation: Simulation = Simulation()
    evaluation: Evaluation = Evaluation()
    training: Training = Training()
