"""A model file in place of its run: the experiment that it describes, and a job that trains for that again."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from hpcsim.bmode.instrument import Instrument
from hpcsim.engine.arrays import Arrays
from hpcsim.engine.errors import UserError
from hpcsim.engine.job import InputFile
from hpcsim.engine.training.model import Context, Model, read_lone_model

RETIRED = "This robust is of an earlier method, which does not keep all of the CMB."
_KEPT = ("seed", "cosmology.", "sky.", "simulation.", "errors.", "noise.splits")


def _folder(context: Context, name: str) -> Arrays:
    return {key.removeprefix(name): array for key, array in context.arrays.items() if key.startswith(name)}


def instrument_of(context: Context) -> Instrument:
    return Instrument.from_rows(context.notes["channels"], _folder(context, "curves/"))


def footprint_of(context: Context) -> Arrays:
    """As `CutSky.from_arrays` takes it, and empty for the whole sky."""
    return _folder(context, "footprint/")


@cache
def context_of(file: InputFile) -> Context:
    model = read_lone_model(file.path)
    if model.study != "bmode" or model.name == "paper":
        raise UserError(f"{file.path} describes no experiment. Give the B-mode robust or parametric.")
    return model.context


def job_changes(model: Model, path: Path) -> Mapping[str, Any]:
    """Its settings by dotted key. What it was tested on is not in the file, so the tests are the default's."""
    settings, notes = model.origin["settings"], model.context.notes
    if parts := sorted({key.split(".")[1] for key in settings if key.startswith("parts.")}):
        raise UserError(
            f"{path} was trained with the part {parts[0]}, which it does not hold. Run its own job."
        )
    own = {key: value for key, value in settings.items() if key.startswith(_KEPT)}
    own |= {
        key.replace("robust: ", "training.robust."): value for key, value in settings.items() if ": " in key
    }
    own["training.seed"] = own.pop("training.robust.training.seed", 0)
    own |= (
        {"training.robust.skies": skies}
        if (skies := settings.get("training.robust.skies", 0)) >= 1000
        else {}
    )
    own |= {"priors": notes["priors"]} if "priors" in notes else {}
    highest = own.get("priors", {}).get("r_max", 0.1)
    return own | {
        "experiment": path,
        "training.estimators": [model.name],
        "evaluation.r": [min(0.01, highest), 0.0],
    }
