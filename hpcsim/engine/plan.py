"""What a job will need, worked out from its layout without running it."""

import shutil

from hpcsim.engine.errors import UserError
from hpcsim.engine.run import Run
from hpcsim.engine.store import Store
from hpcsim.engine.study import Table

SPARE_BYTES = 20_000_000  # models, logs and the report
PROCESS_BYTES = 400_000_000  # Python and its libraries
COPIES_OF_A_CHUNK = 5  # the arrays, Zarr's buffers and the work in between


def size(count: float) -> str:
    if count >= 1e12:
        return f"{count / 1e12:.1f} TB"
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.0f} MB"


def _tables(store: Store) -> list[Table]:
    return [table for group in store.groups.values() for table in group.tables]


def _bytes(store: Store) -> int:
    return sum(table.chunks * table.chunk_bytes for table in _tables(store))


def describe(run: Run, ranks: int) -> list[str]:
    lines, disk, files = [], SPARE_BYTES, 0
    for store in (run.sims, run.reduced):
        chunks = sum(table.chunks for table in _tables(store))
        count = sum(table.chunks * (len(table.variables) + 1) for table in _tables(store))
        lines.append(f"{store.path.name:13} {size(_bytes(store))} in {chunks} chunks and {count} files")
        disk, files = disk + _bytes(store), files + count
    largest = max(table.chunk_bytes for table in _tables(run.sims) + _tables(run.reduced))
    rank = PROCESS_BYTES + COPIES_OF_A_CHUNK * largest
    lesson = sum(table.row_bytes * table.length for table in run.reduced.groups["train"].tables)
    return [
        *lines,
        f"{'disk':13} {size(disk)} in about {files} files",
        f"{'memory':13} about {size(rank)} a rank to simulate and reduce ({size(rank * ranks)} on {ranks}), "
        f"and up to {size(PROCESS_BYTES + 2 * lesson)} a rank to train",
        f"{'preparing':13} about {size(PROCESS_BYTES + run.study.preparation_bytes())} in the command itself, "
        "unless its cache is filled",
    ]


def check_disk(run: Run) -> None:
    """Stop if what is left to store does not fit, once stale work has made way."""
    needed = SPARE_BYTES
    for store in (run.sims, run.reduced):
        stale = run.stale_groups(store)
        kept = sum(store.table(*chunk[:2]).chunk_bytes for chunk in store.finished() if chunk[0] not in stale)
        freed = sum(file.stat().st_size for group in stale for file in (store.path / group).glob("*/c.*"))
        needed += _bytes(store) - kept - freed
    free = shutil.disk_usage(next(p for p in (run.folder, *run.folder.parents) if p.exists())).free
    if needed > free:
        has_maps = run.job.model_dump()["simulation"]["storage"] == "maps"
        seeds = ', or store no maps with --set simulation.storage="seeds"' if has_maps else ""
        raise UserError(
            f"The run needs {size(needed)} more, and the disk of {run.folder} has {size(free)} free. "
            f"Free some space or lower simulation.realizations{seeds}."
        )
