"""A run folder: what a job stores there, and what of that is finished or stale."""

import json
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w

from hpcsim.engine import provenance
from hpcsim.engine.arrays import load_arrays
from hpcsim.engine.errors import UserError
from hpcsim.engine.files import write_atomic
from hpcsim.engine.job import Job, input_files, plain
from hpcsim.engine.lesson import Model
from hpcsim.engine.product import Product
from hpcsim.engine.store import FORMAT_VERSION, Store
from hpcsim.engine.streams import STREAM_VERSION
from hpcsim.engine.study import Study

STAGES = ("simulate", "reduce", "train", "report")


def _flat(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", json.loads(json.dumps(value))


class Run:
    """A job in a folder. Making one reads and writes nothing."""

    def __init__(self, folder: Path, job: Job, study: Study) -> None:
        self.folder, self.job, self.study = folder.absolute(), job, study
        self.records = self.folder / "records"
        self._checked: set[str] = set()

    @cached_property
    def sims(self) -> Store:
        groups = self.study.simulated()
        return Store(self.folder / "sims.zarr", self.records / "sims", groups, self._simulate)

    def _simulate(self, group: str, axis: str, rows: range) -> Mapping[str, np.ndarray]:
        """Any process may make a damaged chunk again, long after the rest, so each checks the outside files."""
        if group not in self._checked:
            if changed := provenance.changed_inputs(self.folder, group, self.study.prepare(group)):
                raise UserError(
                    f"{changed[0]} differs from the file that {self.folder} was simulated with. "
                    "Restore it, or repeat hpcsim run with --redo."
                )
            self._checked.add(group)
        return self.study.simulate(group, axis, rows)

    @cached_property
    def reduced(self) -> Store:
        return Store(
            self.folder / "reduced.zarr",
            self.records / "reduced",
            self.study.reduced(),
            lambda group, axis, rows: self.study.reduce(group, axis, rows, self.sims),
        )

    def model_path(self, name: str) -> Path:
        return self.folder / "models" / f"{name}.safetensors"

    def model_records(self, name: str) -> Path:
        return self.records / "models" / name

    def model(self, name: str) -> Model:
        found = load_arrays(self.model_path(name))
        if found is None:
            raise UserError(f"{self.model_path(name)} is damaged or missing. hpcsim run trains it again.")
        state, notes = found
        return Model(state, notes["train_loss"], notes["validation_loss"])

    def untrained(self) -> list[str]:
        return [name for name in self.study.models() if load_arrays(self.model_path(name)) is None]

    @cached_property
    def products(self) -> dict[str, Product]:
        products = {}
        inherited: dict[str, dict[str, Any]] = {}
        versions = {"study": self.job.study, "format_version": FORMAT_VERSION, "streams": STREAM_VERSION}
        for store in (self.sims, self.reduced):
            for name, group in store.groups.items():
                inherited[name] = inherited.get(name, versions) | dict(_flat(group.settings))
                layout = {table.axis: asdict(table) for table in group.tables}
                settings = inherited[name] | dict(_flat(layout, "layout."))
                title = f"{store.path.name}/{name}"
                products[title] = Product(title, name, settings, store.path / name, store.records / name)
        for name, own in self.study.models().items():
            settings = inherited["train"] | {f"{name}: {key}": value for key, value in _flat(own)}
            title = f"models/{name}"
            products[title] = Product(
                title, "train", settings, self.model_path(name), self.model_records(name)
            )
        return products

    def stale_groups(self, store: Store) -> list[str]:
        return [p.group for p in self.products.values() if p.data.parent == store.path and p.is_stale]

    def refuse_stale(self, fix: str) -> None:
        """Stop if finished work was made with other settings than the job's."""
        if stale := [p for p in self.products.values() if p.is_stale and p.has_work]:
            changes = list(dict.fromkeys(change for product in stale for change in product.changes()))
            raise UserError(
                f"{self.folder} holds work made with other settings: {'; '.join(changes[:4])}. "
                f"This affects {', '.join(product.name for product in stale)}. {fix}"
            )

    def write_job(self, name: str) -> None:
        """The job with every default filled in, and copies of the files that it names."""
        for file in input_files(self.job):
            if file.path != self.folder / file.stored:
                write_atomic(self.folder / file.stored, file.path.read_bytes())
        write_atomic(self.folder / name, self._job_text)

    @property
    def _job_text(self) -> bytes:
        return tomli_w.dumps(plain(self.job)).encode()

    def _fetch_inputs(self) -> dict[str, dict[str, str]]:
        """The checksums of each group's outside files. A finished group can do without the files."""
        inputs = {}
        if self.sims.count_finished() < len(self.sims.chunks()):
            print("Preparing the simulations, which is slower the first time.", flush=True)
        for group in self.sims.groups:
            try:
                inputs[group] = self.study.prepare(group)
            except UserError:
                if group in self.stale_groups(self.sims) or any(c[0] == group for c in self.sims.pending()):
                    raise
        return inputs

    def adopt(self, *, redo: bool, fetch: bool = False) -> None:
        """Make the locked folder this job's, keeping all work that the job has not made stale.

        Its files and templates are read before anything is discarded. `fetch` prepares the simulations.
        """
        fix = "Add --redo to discard and redo just that, or give --out another folder."
        if not redo:
            self.refuse_stale(fix)
        self.study.check_files()
        inputs = self._fetch_inputs() if fetch else {}
        changed = {group: provenance.changed_inputs(self.folder, group, inputs[group]) for group in inputs}
        stale = [p for p in self.products.values() if p.is_stale or changed.get(p.group)]
        if not redo and (lost := [product for product in stale if product.has_work]):
            raise UserError(
                f"{changed[lost[0].group][0]} differs from the file that {self.folder} was simulated with. "
                f"This affects {', '.join(product.name for product in lost)}. {fix}"
            )
        path = self.folder / "job.toml"
        if stale or not path.exists() or path.read_bytes() != self._job_text:
            shutil.rmtree(self.folder / "report", ignore_errors=True)  # it describes another job
        self.write_job(path.name)
        for product in stale:
            product.reset()
        provenance.note_inputs(self.folder, inputs)

    def require(self, stage: str) -> None:
        """Stop unless the stage before this one is finished."""
        store, before = (self.sims, "simulate") if stage == "reduce" else (self.reduced, "reduce")
        if pending := store.pending():
            missing = f"{len(pending)} chunks are missing or damaged, first {store.describe(pending[0])}"
        elif stage == "report" and (untrained := self.untrained()):
            missing, before = f"{self.model_path(untrained[0])} is missing or damaged", "train"
        else:
            return
        raise UserError(f"The {before} stage is not finished: {missing}. hpcsim run carries on from there.")
