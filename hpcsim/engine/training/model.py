"""A trained network, and the one file that holds it with all that applying it needs."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hpcsim.engine.arrays import Arrays, encode_arrays, load_arrays
from hpcsim.engine.errors import UserError

if TYPE_CHECKING:
    import torch

MODEL_FORMAT = 2  # format 1 held the weights alone
_CONTEXT = "context/"


@dataclass(frozen=True)
class Context:
    """What a study needs beside the weights to apply a network without its run. `notes` is for JSON."""

    arrays: Arrays = field(default_factory=dict)
    notes: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class ModelTests:
    """What a model's report found of its calibration. Every result of the model states it."""

    summary: str = "Calibration is untested: hpcsim report on the model's run tests it."
    passed: bool = False
    missed_grossly: bool = False  # and then the model claims no detection
    outcomes: list[dict[str, str]] = field(default_factory=list)  # the rows of the report's table


@dataclass(frozen=True)
class Model:
    """A network's state and its losses by epoch. `origin` tells of the settings and software that made it."""

    state: Arrays
    train_loss: list[float]
    validation_loss: list[float]
    study: str = ""
    name: str = ""
    context: Context = field(default_factory=Context)
    origin: dict[str, Any] = field(default_factory=dict)
    tests: ModelTests = field(default_factory=ModelTests)

    def load_into[N: torch.nn.Module](self, network: N) -> N:
        import torch

        network.load_state_dict({name: torch.from_numpy(array) for name, array in self.state.items()})
        network.requires_grad_(False).eval()
        return network

    def encode(self) -> bytes:
        notes = {key: value for key, value in vars(self).items() if key != "state"}
        notes |= {"format_version": MODEL_FORMAT, "context": self.context.notes, "tests": asdict(self.tests)}
        return encode_arrays(self.state | {_CONTEXT + k: v for k, v in self.context.arrays.items()}, notes)


def read_model(path: Path) -> Model | None:
    """None if the file is absent, damaged or no model. One of format 1 has no study, and needs its run."""
    arrays, notes = load_arrays(path) or ({}, None)
    if not isinstance(notes, dict) or not isinstance(notes.get("format_version", 1), int):
        return None
    if (version := notes.get("format_version", 1)) > MODEL_FORMAT:
        raise UserError(f"{path} has the format {version}, from a newer hpcsim. Upgrade.")
    if "train_loss" not in notes:
        return None
    state = {key: array for key, array in arrays.items() if not key.startswith(_CONTEXT)}
    extra = {key.removeprefix(_CONTEXT): array for key, array in arrays.items() if key not in state}
    fields = {
        key: notes[key]
        for key in ("train_loss", "validation_loss", "study", "name", "origin")
        if key in notes
    }
    context, tests = Context(extra, notes.get("context", {})), ModelTests(**notes.get("tests", {}))
    return Model(state, context=context, tests=tests, **fields)


def read_lone_model(path: Path) -> Model:
    if not path.is_file():
        raise UserError(f"There is no run or model file {path}.")
    if (model := read_model(path)) is None:
        raise UserError(
            f"{path} is damaged, or is no hpcsim model. Copy it again from its run's folder models."
        )
    if not model.study:
        raise UserError(
            f"{path} holds only weights, as hpcsim 0.1.0 stored them. hpcsim verify on its run completes it. "
            "If that network is no longer used, hpcsim apply on the run says how to train it again."
        )
    return model
