"""Folders of results, which show all of the old files or all of the new ones, whenever a command dies.

A hidden listing marks the folder and names the files that hpcsim wrote. No other file is ever removed.
"""

import errno
import filecmp
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from hpcsim.engine.errors import UserError
from hpcsim.engine.files import read_json, write_json
from hpcsim.engine.runs.lock import held

_WORK = ".hpcsim-writing"
_REQUEST = ".hpcsim-request"


def listing_of(folder: Path, kind: str) -> Path:
    return folder / f".hpcsim-{kind}"


def _listed(folder: Path, kind: str) -> set[str]:
    """hpcsim's files that are there, the listing included."""
    listing = listing_of(folder, kind)
    return {*(read_json(listing) or ()), listing.name} & set(os.listdir(folder))  # noqa: PTH208 (names)


def _link(path: Path, target: str, work: Path) -> None:
    (work / "link").symlink_to(target)
    (work / "link").replace(path)


def _switch(folder: Path, old: set[str], new: set[str]) -> None:
    """No call replaces several files at once. So each becomes a link through `shown`, and that one link turns."""
    work = folder / _WORK
    try:
        (work / "old").mkdir()
        for name in old:
            (work / "old" / name).hardlink_to(folder / name)
        (work / "shown").symlink_to("old")
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.ENOTSUP):
            raise
        for name in new:  # a file system without links, where a moment's mixture cannot be helped
            (work / "new" / name).replace(folder / name)
        for name in old - new:
            (folder / name).unlink()
        return
    for name in old | new:
        _link(folder / name, f"{_WORK}/shown/{name}", work)
    _link(work / "shown", "new", work)


def _settle(folder: Path) -> None:
    """Put the file that each link shows in its place, and drop what was not shown."""
    work = folder / _WORK
    for path in list(folder.iterdir()):
        if path.is_symlink() and path.readlink() == Path(_WORK, "shown", path.name):
            path.resolve().replace(path) if path.exists() else path.unlink()
    for name in ("shown", "link"):
        (work / name).unlink(missing_ok=True)
    for name in ("old", "new"):
        shutil.rmtree(work / name, ignore_errors=True)


@contextmanager
def _working_in(folder: Path) -> Iterator[Path]:
    """Lock the folder, and yield an empty one for the new files."""
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file. Give --out a new or empty folder.")
    work = folder / _WORK
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    with held(work / "lock", folder):
        try:
            _settle(folder)
            (work / "new").mkdir()
            yield work / "new"
        finally:
            _settle(folder)
            (work / "lock").unlink()
            with suppress(OSError):  # a folder that holds anything stays
                for path in (work, *made):
                    path.rmdir()


def _show(folder: Path, kind: str, staged: Path) -> None:
    old = _listed(folder, kind)
    if names := sorted(path.name for path in staged.iterdir()):
        write_json(listing_of(staged, kind), names)
    new = _listed(staged, kind)
    for name in sorted(new - old):
        if os.path.lexists(folder / name):
            kept = next(path for n in count(1) if not (path := folder / f"kept-{n}-{name}").exists())
            (folder / name).rename(kept)
            print(f"{folder / name} was in the way, and is now {kept.name}.", file=sys.stderr)
    _switch(folder, old, new)


@contextmanager
def replacing(folder: Path, kind: str) -> Iterator[Path]:
    """Yield a folder whose files take the place of hpcsim's earlier ones, if the block ends well."""
    with _working_in(folder) as staged:
        yield staged
        _show(folder, kind, staged)


@contextmanager
def delivering(folder: Path, kind: str, *, request: str, redo: bool) -> Iterator[Path]:
    """The same for a folder that a user named. Only `redo` replaces earlier files with different ones.

    `request` stands for the command's arguments, so that another command is refused before it does any work.
    """
    refusal = UserError(
        f"{folder} holds an earlier {kind}. Add --redo to discard it, or give --out another folder."
    )
    with _working_in(folder) as staged:
        earlier = _listed(folder, kind) - {listing_of(folder, kind).name}
        if not listing_of(folder, kind).exists() and (other := {p.name for p in folder.iterdir()} - {_WORK}):
            raise UserError(
                f"{folder} holds {max(other)}, which is no hpcsim {kind}. Give --out a new or empty folder."
            )
        if earlier and not redo and read_json(folder / _REQUEST) != request:
            raise refusal
        write_json(staged / _REQUEST, request)
        yield staged
        if earlier and not redo:
            if filecmp.cmpfiles(folder, staged, earlier, shallow=False)[1:] != ([], []):
                raise refusal
            print(f"{folder} held just this {kind} already, so it needed no --redo.", file=sys.stderr)
        _show(folder, kind, staged)
