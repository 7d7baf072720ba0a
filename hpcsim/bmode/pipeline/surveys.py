"""From a job's mask and hits to what it covers of the sky."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from hpcsim.bmode.instrument import Instrument
from hpcsim.bmode.instrument.tables import FIELDS
from hpcsim.bmode.pipeline.experiment import EVERY_CHANNEL
from hpcsim.bmode.pipeline.settings import BModeJob
from hpcsim.bmode.pipeline.shared_model import context_of, footprint_of
from hpcsim.bmode.sky.survey.coverage import CutSky
from hpcsim.bmode.sky.survey.footprint import (
    FOOTPRINT_VERSION,
    HITS_NSIDE,
    NSIDE,
    Footprint,
    Survey,
    disc,
    latitude_cut,
)
from hpcsim.engine.arrays import Arrays, cached
from hpcsim.engine.errors import UserError
from hpcsim.engine.job import InputFile

BANDS_RECORD, HITS_RECORD = "interpolated bands", "power from the noise maps to hits"


def _hit_files(job: BModeJob, instrument: Instrument) -> list[InputFile]:
    """None, one for all channels, or one for each."""
    files = job.noise.hits
    if unknown := sorted(set(files) - {EVERY_CHANNEL, *instrument.labels, *job.instrument.drop}):
        raise UserError(f"noise.hits names {unknown[0]!r}. The channels are: {', '.join(instrument.labels)}.")
    if set(files) <= {EVERY_CHANNEL}:
        return list(files.values())
    if EVERY_CHANNEL not in files and (
        missing := [label for label in instrument.labels if label not in files]
    ):
        raise UserError(
            f"noise.hits lacks the channels {', '.join(missing)}. Name each, or the rest as {EVERY_CHANNEL}."
        )
    return [files.get(label) or files[EVERY_CHANNEL] for label in instrument.labels]


def _survey(job: BModeJob, hit_files: list[InputFile]) -> Survey:
    from hpcsim.bmode.io import survey

    mask, noise, field = job.mask, job.noise, FIELDS.get(job.instrument.name or "")
    fraction, powers = noise.sky_fraction or (field[2] if field else None), noise.powers()
    read = {
        file: survey.read_hits(
            file.path, noise.column, noise.coordsys, sky_fraction=fraction, power=powers[file]
        )
        for file in set(hit_files)
    }
    kept = [latitude_cut(mask.sky_fraction, NSIDE), *(own for own, _ in read.values())]
    kept += [survey.kept_by_map(file.path, mask.coordsys) for file in mask.maps]
    if mask.file:
        kept.append(survey.kept_by_mask(mask.file.path, mask.column, mask.coordsys))
    if field and not (hit_files or mask.file or mask.sky_fraction < 1):
        kept.append(disc(*field))
    hits = [read[file][1] for file in hit_files] or [np.ones(12 * HITS_NSIDE**2, np.float32)]
    return Survey(np.all(kept, axis=0), np.array(hits))


def hits_settings(job: BModeJob) -> dict[str, Any]:
    """Format 2 recorded no meaning of a hit map, so one is recorded only where it would have taken another."""
    powers = job.noise.powers()
    is_new = powers != job.noise.powers(of_format_2=True)
    return {HITS_RECORD: [powers[file] for _, file in sorted(job.noise.hits.items())]} if is_new else {}


def as_recorded(job: BModeJob, sims: Mapping[str, Any], reduced: Mapping[str, Any]) -> BModeJob:
    """A stored run's job, which reads its bands, beams and hit maps as its work was made with them."""
    own: dict[str, Any] = (
        {"instrument": job.instrument.as_sampled()} if sims and BANDS_RECORD not in sims else {}
    )
    own |= {"noise": job.noise.of_format_2()} if reduced and HITS_RECORD not in reduced else {}
    return job.model_copy(update=own)


def cut_sky(job: BModeJob, instrument: Instrument) -> CutSky:
    if job.experiment:
        return CutSky.from_arrays(footprint_of(context_of(job.experiment)))
    hit_files = _hit_files(job, instrument)

    def compute() -> Arrays:
        return CutSky(Footprint.of(_survey(job, hit_files), job.sky.lmin, job.sky.lmax)).arrays()

    key = job.model_dump(
        mode="json", include={"mask", "noise"}, exclude={"noise": {"splits"}}, context="content"
    )
    rest = [FOOTPRINT_VERSION, job.instrument.name, instrument.labels, job.sky.lmin, job.sky.lmax]
    rest += job.noise.powers().values()
    return CutSky.from_arrays(cached("footprint", [key, rest], compute))
