"""Users' own parts of a forward model: a class by its import path or file, or a folder of data.

Only a job that the user hands to a command is trusted to name code. A stored run or a model file holds the
code's checksum, and gets the code only if the user names a source that has the same.
"""

import hashlib
import importlib
import importlib.util
import json
import re
import sys
import traceback
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Annotated, Any, Self

import tomlkit
from pydantic import AfterValidator, ValidationInfo, model_serializer, model_validator
from pydantic_core import core_schema

from hpcsim.engine.errors import UserError
from hpcsim.engine.job import InputFile, Job, Settings, did_you_mean, located

_DIGITS = 16  # of a checksum
_IMPORTED: dict[str, str] = {}  # each package's checksum when this process imported it


@dataclass(frozen=True)
class Source:
    """One `file`, of which a run keeps a copy, or else a `module` of an installed package."""

    checksum: str
    file: InputFile | None = None
    module: str = ""

    @classmethod
    def find(cls, where: str, base: Path) -> Source:
        """Nothing is imported. A package's checksum is over all of its Python files."""
        package = where.partition(".")[0]
        path = base / Path(where if where.endswith(".py") else f"{where}.py").expanduser()
        is_module = not where.endswith(".py") and not path.is_file() and package.isidentifier()
        spec = importlib.util.find_spec(package) if is_module else None
        if spec and spec.submodule_search_locations:
            digest = hashlib.sha256()
            for root in map(Path, spec.submodule_search_locations):
                for file in sorted(root.rglob("*.py")):
                    digest.update(str(file.relative_to(root)).encode() + b"\0" + file.read_bytes())
            return cls(digest.hexdigest()[:_DIGITS], module=where)
        if spec and spec.origin and where == package:
            path = Path(spec.origin)
        if path.suffix != ".py" or not path.is_file():
            package_hint = f", and no package {package} is installed or on PYTHONPATH" * is_module
            raise ValueError(f"there is no file {path.absolute()}{package_hint}")
        found = InputFile.of(path)
        return cls(found.checksum[:_DIGITS], found)

    def load(self) -> types.ModuleType:
        if self.file is None:
            if _IMPORTED.setdefault(self.module, self.checksum) != self.checksum:
                raise UserError(f"{self.module} has changed since it was imported. Start Python again.")
            return importlib.import_module(self.module)
        if (name := f"hpcsim_part_{self.checksum}") not in sys.modules:
            module = sys.modules[name] = types.ModuleType(name)
            module.__file__ = str(self.file.path)
            try:
                exec(compile(self.file.read(), self.file.path, "exec"), vars(module))
            except BaseException:
                del sys.modules[name]
                raise
        return sys.modules[name]

    def own_class(self, name: str) -> type:
        """Whoever vouches for a source does not vouch for all that it imports."""
        kind = getattr(module := self.load(), name)
        if not isinstance(kind, type) or kind.__module__.split(".")[0] != module.__name__.split(".")[0]:
            where = self.file.path.name if self.file else self.module
            raise UserError(f"{name} is no class that {where} defines. Name one, or derive one there.")
        return kind


def named_sources(names: Sequence[str | Path]) -> dict[str, Source]:
    """The files or modules that a user names for a stored run or a model, by checksum."""
    try:
        sources = [
            Source.find(str(name), Path()) for name in ([names] if isinstance(names, str | Path) else names)
        ]
    except ValueError as error:
        raise UserError(f"The code that was named is missing: {error}.") from None
    return {source.checksum: source for source in sources}


@dataclass(frozen=True)
class Code:
    """`WHERE:CLASS`, to which a stored job adds `@CHECKSUM`. A built-in part has only a name."""

    where: str
    name: str
    checksum: str = ""
    source: Source | None = None  # only where the user vouches for it

    @classmethod
    def find(cls, value: object, info: ValidationInfo) -> Code:
        if not (
            found := re.fullmatch(r"(?:(.+):)?(\w+)(?:@(\w+))?", value) if isinstance(value, str) else None
        ):
            raise ValueError(
                "it should be a file or a module and its class, as in dust.py:Dust or lab.sky:Dust"
            )
        where, name, checksum = (text or "" for text in found.groups())
        context = info.context or {}
        if not where or not context.get("trusted"):
            return cls(where, name, checksum, context.get("sources", {}).get(checksum))
        source = Source.find(where, located(value, info))
        return cls(source.file.stored if source.file else where, name, source.checksum, source)

    def __str__(self) -> str:
        return f"{self.where}:{self.name}@{self.checksum}" if self.where else self.name

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: Any) -> core_schema.CoreSchema:
        def dump(code: Code, info: Any) -> str:
            return str(code).rpartition(":")[2] if info.context == "content" else str(code)

        serialization = core_schema.plain_serializer_function_ser_schema(dump, info_arg=True)
        return core_schema.with_info_plain_validator_function(cls.find, serialization=serialization)


@contextmanager
def blaming(what: str) -> Iterator[None]:
    """Report an error in a user's code in one line, with its place."""
    try:
        yield
    except UserError, MemoryError:
        raise
    except Exception as error:
        last = traceback.extract_tb(error.__traceback__)[-1]
        place = "" if isinstance(error, SyntaxError) else f" at {last.filename}, line {last.lineno}"
        raise UserError(f"{what} failed{place}: {type(error).__name__}: {error}") from error


class Parameter(Settings):
    name: str
    low: float
    high: float


def _storable(options: dict[str, Any]) -> dict[str, Any]:
    try:
        json.dumps(options, allow_nan=False)
        tomlkit.item(options)
    except TypeError, ValueError:
        raise ValueError(
            "they should be finite numbers, text, true or false, or lists and tables of those"
        ) from None
    return options


class Part(Settings):
    """A foreground, signal, noise or instrument of your own. Its name is in lower case."""

    code: Code | None = None
    """The class, as `FILE.py:CLASS` or `package.module:CLASS`. A B-mode job also has the built-in `galaxy`
    and `calibration`."""
    options: Annotated[dict[str, Any], AfterValidator(_storable)] = {}
    """Keywords for the class."""
    folder: Annotated[str, AfterValidator(lambda text, info: str(_absolute(text, info)))] | None = None
    """A folder with a FITS map for each channel, in place of `code`. Only for a B-mode foreground."""
    parameters: list[Parameter] = []
    """Filled in by hpcsim, from the class's `ranges`."""

    @model_validator(mode="after")
    def _complete(self, info: ValidationInfo) -> Self:
        if (self.code is None) == (self.folder is None) or (self.folder and self.options):
            raise ValueError("give code, with any options, or else folder")
        if not (self.code and self.code.source and info.context and info.context.get("trusted")):
            return self
        part = self.build()
        with blaming(f"Reading the ranges of {self.code.name}"):
            ranges = [
                (name, float(low), float(high)) for name, (low, high) in getattr(part, "ranges", {}).items()
            ]
        if wrong := [name for name, low, high in ranges if not -float("inf") < low < high < float("inf")]:
            raise ValueError(f"the range of {wrong[0]} should be (low, high), with low below high")
        parameters = [Parameter(name=name, low=low, high=high) for name, low, high in ranges]
        return self.model_copy(update={"parameters": parameters})

    @model_serializer(mode="wrap")
    def _without_its_place(self, dump: Any, info: Any) -> Any:
        """Work depends on a folder's files, which the study checks when it reads them, and not on its path."""
        return dump(self) | ({"folder": "maps"} if self.folder and info.context == "content" else {})

    @property
    def ranges(self) -> dict[str, tuple[float, float]]:
        return {parameter.name: (parameter.low, parameter.high) for parameter in self.parameters}

    def build(self, method: str = "", built_in: Mapping[str, Callable[..., Any]] | None = None) -> Any:
        """An instance of the class, which must have `method`."""
        code, built_in = self.code, built_in or {}
        if code is None:
            raise UserError(f"The folder {self.folder} can only stand for a foreground of the B-mode study.")
        if not code.where and code.name not in built_in:
            hint = f" {did_you_mean(code.name, list(built_in))}" if built_in else ""
            raise UserError(
                f"{code.name!r} is no built-in part for this use. Name a class as FILE.py:CLASS.{hint}"
            )
        if code.where and code.source is None:
            where = Path(code.where).name
            raise UserError(
                f"This needs the class {code.name} of {where}, with the checksum {code.checksum}. hpcsim imports no "
                f"code because a run or a model names it. If you trust it, give that {where} with --code, or "
                "from Python as code=[...]."
            )
        with blaming(f"Making the part {code.name}"):
            kind = code.source.own_class(code.name) if code.source else built_in[code.name]
            if method and not callable(getattr(kind, method, None)):
                raise UserError(f"The part {code.name} has no method {method}, which this use of it needs.")
            return kind(**self.options)


class Deferred:
    """A part whose `ranges` come from the job, and whose class is not made before it is called."""

    def __init__(self, part: Part, method: str) -> None:
        self.ranges, self._build = part.ranges, cache(partial(part.build, method))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._build(), name)


def _absolute(text: str, info: ValidationInfo) -> Path:
    return (located(text, info) / Path(text).expanduser()).absolute()


def _names(parts: dict[str, Part]) -> dict[str, Part]:
    if wrong := [name for name in parts if not re.fullmatch(r"[a-z][a-z0-9_-]{0,39}", name)]:
        raise ValueError(f"the name {wrong[0]!r} should be lower-case letters, digits, - and _")
    return parts


Parts = Annotated[dict[str, Part], AfterValidator(_names)]


def sources_in(job: Job) -> dict[str, Source]:
    """The code that the user has vouched for, by checksum."""
    codes = [part.code for part in getattr(job, "parts", {}).values() if part.code]
    return {code.checksum: code.source for code in codes if code.source}


def part_names(info: ValidationInfo) -> list[str]:
    """Of the job that is being checked, for the keys that may name one."""
    parts = (info.context or {}).get("parts")
    return list(parts) if isinstance(parts, dict) else []


def refuse_unused(parts: Mapping[str, Part], used: Sequence[str], keys: str) -> None:
    if unused := [name for name in parts if name not in used]:
        raise ValueError(f"parts.{unused[0]} is used nowhere. Name it in {keys}, or remove it")
