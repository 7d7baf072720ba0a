"""Job files: reading them, applying `--set`, and checking them before any work starts."""

import difflib
import hashlib
import re
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, is_dataclass
from pathlib import Path
from typing import Any, Literal, cast, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, field_validator
from pydantic_core import ErrorDetails, core_schema

from hpcsim.engine.errors import UserError
from hpcsim.engine.files import sha256, shipped

Storage = Literal["maps", "seeds"]


class Settings(BaseModel):
    """A section of a job or site file. Validators raise ValueError with the fix.

    The docstring under each key is its entry in docs/keys.md.
    """

    model_config = ConfigDict(
        frozen=True, extra="forbid", strict=True, allow_inf_nan=False, use_attribute_docstrings=True
    )

    @field_validator("*", mode="before")
    @classmethod
    def _whole_floats(cls, value: Any, info: ValidationInfo) -> Any:
        """TOML reads 1e5 as a float, which strict validation would refuse for an integer."""
        return _whole(value) if _takes_integers(cls.model_fields[str(info.field_name)].annotation) else value


def _takes_integers(kind: object) -> bool:
    return kind is int or type(kind) is int or any(map(_takes_integers, get_args(kind)))


def _whole(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_whole, value))
    # Beyond 2**53 a float is not the integer that was written.
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) <= 2**53 else value


class Job(Settings):
    """What all jobs share. A study adds `simulation`, `evaluation`, `training` and its own sections."""

    study: str
    """Which study the job belongs to."""
    seed: int = Field(default=0, ge=0)
    """The seed of everything random."""


def located(value: object, info: ValidationInfo) -> Path:
    """A path in a job file is relative to that file, and one given by `--set` to the working directory."""
    context = info.context or {}
    # By identity: the job file may name another file with the same text.
    is_typed = any(value is text for text in context.get("typed", ()))
    return Path() if is_typed else context.get("base", Path())


@dataclass(frozen=True)
class InputFile:
    """A setting that names a user's file. The run keeps a copy, and depends on the content alone."""

    path: Path
    checksum: str

    @property
    def stored(self) -> str:
        """The copy's place in the run folder."""
        return f"inputs/{self.checksum[:16]}/{self.path.name}"

    def read(self) -> bytes:
        if hashlib.sha256(content := self.path.read_bytes()).hexdigest() != self.checksum:
            raise UserError(f"{self.path} has changed since the job was loaded. Load the job again.")
        return content

    @classmethod
    def of(cls, path: Path) -> InputFile:
        return cls(path.absolute(), sha256(path))

    @classmethod
    def find(cls, value: object, info: ValidationInfo) -> InputFile:
        if not isinstance(value, str):
            raise ValueError("must be the path of a file")
        path = (located(value, info) / Path(value).expanduser()).absolute()
        if not path.is_file():
            raise ValueError(f"there is no file {path}")
        return cls.of(path)

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: Any) -> core_schema.CoreSchema:
        serialization = core_schema.plain_serializer_function_ser_schema(
            lambda file, info: file.checksum if info.context == "content" else file.stored, info_arg=True
        )
        return core_schema.with_info_plain_validator_function(cls.find, serialization=serialization)


def input_files(value: object) -> Iterator[InputFile]:
    """Those that settings name, at any depth."""
    if isinstance(value, InputFile):
        yield value
    elif isinstance(value, list):
        for inner in value:
            yield from input_files(inner)
    elif isinstance(value, BaseModel | dict) or is_dataclass(value):
        yield from input_files(list((value if isinstance(value, dict) else vars(value)).values()))


def afresh[S: Settings](settings: S) -> S:
    """The same values, without what a study has noted about the stored run that they were read from."""
    values = {name: afresh(value) if isinstance(value, Settings) else value for name, value in settings}
    return cast(S, type(settings).model_construct(settings.model_fields_set, **values))


def plain(settings: BaseModel, *, without: set[str] | None = None) -> dict[str, Any]:
    """Settings as TOML and JSON can hold them."""
    return settings.model_dump(mode="json", exclude_none=True, exclude=without)


@dataclass(frozen=True)
class Default:
    """A setting at its default. Work from before the setting existed was made with just this value.

    So the default of a new setting must mean what the code did without it. Anything else needs a migration.
    """

    value: Any


def _marked(values: Mapping[str, Any], chosen: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: _marked(value, chosen.get(key, {}))
        if isinstance(value, Mapping)
        else (value if key in chosen else Default(value))
        for key, value in values.items()
    }


def recorded(settings: BaseModel, *, without: set[str] | None = None) -> dict[str, Any]:
    """Settings as work depends on them: defaults are marked, and a file is its checksum and not its name."""
    options: dict[str, Any] = {"mode": "json", "exclude_none": True, "exclude": without, "context": "content"}
    return _marked(settings.model_dump(**options), settings.model_dump(**options, exclude_defaults=True))


def did_you_mean(word: str, choices: Sequence[str]) -> str:
    close = difflib.get_close_matches(word.lower(), choices, n=1)
    return f"Did you mean {close[0]}?" if close else f"Choose from: {', '.join(choices)}."


@dataclass(frozen=True)
class Document:
    """A TOML file with `--set` applied, not yet checked."""

    path: Path
    values: dict[str, Any]
    typed: tuple[str, ...] = ()


def read_toml(path: Path) -> Document:
    try:
        text = path.read_text(encoding="utf-8-sig")
        # Text copied from a web page has no-break spaces. Those in strings stay.
        text = re.sub(r"""("[^"\n]*"|'[^'\n]*')|\xa0""", lambda match: match[1] or " ", text)
        return Document(path, tomllib.loads(text))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        place = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(place[1]) - 1] if place else ""
        shown = f" The line is {line[:80]!r}." if line else ""
        raise UserError(f"{path} is not valid TOML in UTF-8: {error}.{shown}") from None


Changes = Sequence[str] | Mapping[str, Any]  # KEY=VALUE as `--set` takes them, or values by dotted key


def read_job(job: str | Path | Mapping[str, Any], changes: Changes = ()) -> Document:
    """A job by its path, its name in `jobs/` or its values, with the changes applied."""
    if isinstance(job, Mapping):
        path, values = Path("The job"), _as_toml(job)
    else:
        name, ready = str(job), {path.stem: path for path in sorted(shipped("jobs").glob("*.toml"))}
        if not Path(name).is_file() and name.removesuffix(".toml") not in ready:
            raise UserError(f"{name!r} is neither a file nor a ready job. {did_you_mean(name, list(ready))}")
        path = Path(name) if Path(name).is_file() else ready[name.removesuffix(".toml")]
        values = read_toml(path).values
    pairs = list(_as_toml(changes).items() if isinstance(changes, Mapping) else map(_parse, changes))
    for key, value in pairs:
        _assign(values, key, value)
    return Document(path, values, tuple(_strings([value for _, value in pairs])))


def _as_toml(value: Any) -> Any:
    """A copy of Python's values, in the types that a file would give."""
    if isinstance(value, Mapping):
        return {key: _as_toml(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple | range):
        return list(map(_as_toml, value))
    return str(value) if isinstance(value, Path) else value.tolist() if hasattr(value, "tolist") else value


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)


def _parse(assignment: str) -> tuple[str, Any]:
    key, equals, text = (part.strip() for part in assignment.partition("="))
    if not equals or not key:
        raise UserError(f"--set {assignment!r} is not KEY=VALUE, as in --set simulation.realizations=3000.")
    try:
        return key, tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:  # the shell has eaten the quotes
        is_list = text.startswith("[") and text.endswith("]")
        return key, [word.strip() for word in text[1:-1].split(",")] if is_list else text


def _assign(values: dict[str, Any], key: str, value: Any) -> None:
    *sections, last = key.split(".")
    for section in sections:
        values = values.setdefault(section, {})
        if not isinstance(values, dict):
            raise UserError(f"--set {key}: {section} is a value, not a section.")
    values[last] = value


def check[S: Settings](model: type[S], document: Document, **context: Any) -> S:
    """The document as settings, or a UserError with a line for each mistake. parts.py reads the `context`."""
    try:
        context |= {
            "base": document.path.parent,
            "typed": document.typed,
            "parts": document.values.get("parts"),
        }
        return model.model_validate(document.values, context=context)
    except ValidationError as error:
        lines = [_describe(model, mistake) for mistake in error.errors()]
        raise UserError(f"{document.path.name}: " + "\n".join(lines)) from None


def _keys(model: type[BaseModel]) -> Iterator[str]:
    for name, field in model.model_fields.items():
        yield name
        for kind in (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                yield from (f"{name}.{key}" for key in _keys(kind))


def _describe(model: type[BaseModel], mistake: ErrorDetails) -> str:
    key = ".".join(part for part in mistake["loc"] if isinstance(part, str))
    if mistake["type"] == "extra_forbidden":
        known = list(_keys(model))
        misplaced = [other for other in known if other.split(".")[-1] == key.split(".")[-1]]
        hint = f"Did you mean {' or '.join(misplaced)}?" if misplaced else did_you_mean(key, known)
        return f"unknown key {key}. {hint}"
    if mistake["type"] == "missing":
        return f"{key} is missing."
    reason = mistake["msg"].removeprefix("Value error, ").replace("Input should", "it should").rstrip(".")
    if isinstance(mistake["input"], dict):
        return f"{key}: {reason}." if key else f"{reason}."
    if mistake["type"] in ("int_type", "float_type") and isinstance(mistake["input"], str):
        reason += ", with no quotes, as in 20, 0.5 or 1e5"
    return f"{key} = {mistake['input']!r}: {reason}."
