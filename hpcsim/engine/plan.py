"""What a job will need, worked out from its layout without running it."""

import shutil
from collections.abc import Sequence

from hpcsim.engine.errors import UserError
from hpcsim.engine.run import Run
from hpcsim.engine.store import Chunk, Store

SPARE_BYTES = 20_000_000  # models, logs and the report
PROCESS_BYTES = 400_000_000  # Python and its libraries
COPIES_OF_A_CHUNK = 5  # the arrays, Zarr's buffers and the work in between


def size(count: float) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.0f} MB"


def _chunk_bytes(store: Store, chunks: Sequence[Chunk]) -> list[int]:
    """Zarr pads the last chunk of an array to the full size."""
    tables = (store.table(group, axis) for group, axis, _ in chunks)
    return [table.row_bytes * min(table.chunk, table.length) for table in tables]


def describe(run: Run, ranks: int) -> list[str]:
    lines, disk, files, largest = [], SPARE_BYTES, 0, 0
    for store in (run.sims, run.reduced):
        sizes = _chunk_bytes(store, store.chunks())
        count = sum(len(store.table(group, axis).variables) + 1 for group, axis, _ in store.chunks())
        lines.append(f"{store.path.name:13} {size(sum(sizes))} in {len(sizes)} chunks and {count} files")
        disk, files, largest = disk + sum(sizes), files + count, max(largest, *sizes)
    rank = PROCESS_BYTES + COPIES_OF_A_CHUNK * largest
    lesson = sum(table.row_bytes * table.length for table in run.reduced.groups["train"].tables)
    return [
        *lines,
        f"{'disk':13} {size(disk)} in about {files} files",
        f"{'memory':13} about {size(rank)} a rank to simulate and reduce ({size(rank * ranks)} on {ranks}), "
        f"and up to {size(PROCESS_BYTES + 2 * lesson)} a rank to train",
    ]


def check_disk(run: Run) -> None:
    """Stop if what is left to store does not fit, once stale work has made way."""
    needed = SPARE_BYTES
    for store in (run.sims, run.reduced):
        stale = run.stale_groups(store)
        left = [chunk for chunk in store.chunks() if chunk[0] in stale or not store.is_finished(chunk)]
        freed = sum(file.stat().st_size for group in stale for file in (store.path / group).glob("*/*"))
        needed += sum(_chunk_bytes(store, left)) - freed
    free = shutil.disk_usage(next(p for p in (run.folder, *run.folder.parents) if p.exists())).free
    if needed > free:
        has_maps = run.job.model_dump()["simulation"]["storage"] == "maps"
        seeds = ', or store no maps with --set simulation.storage="seeds"' if has_maps else ""
        raise UserError(
            f"The run needs {size(needed)} more, and the disk of {run.folder} has {size(free)} free. "
            f"Free some space or lower simulation.realizations{seeds}."
        )
