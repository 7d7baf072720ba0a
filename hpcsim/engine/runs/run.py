"""A run folder: what a job stores there, and what of that is finished or stale."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from hpcsim.engine.errors import MissingInputError, UserError
from hpcsim.engine.files import PARTIALS, read_json, write_atomic, write_json
from hpcsim.engine.job import Job, read_toml
from hpcsim.engine.runs import jobfile, ownership, provenance
from hpcsim.engine.runs.journal import note_preparation
from hpcsim.engine.runs.lock import RUN_LOCK, held
from hpcsim.engine.runs.migrations import migrate
from hpcsim.engine.runs.outputs import replacing
from hpcsim.engine.runs.product import Product, flat
from hpcsim.engine.store import Maker, Store
from hpcsim.engine.stored import constants
from hpcsim.engine.streams import STREAM_VERSION
from hpcsim.engine.study import Group, Study
from hpcsim.engine.training.model import Model, read_model

STAGES = ("simulate", "reduce", "train", "report")


class Run:
    """A job in a folder. Making one writes nothing."""

    def __init__(self, folder: Path, job: Job, study: Study) -> None:
        self.folder, self.job, self.study = folder.absolute(), job, study
        self.records = self.folder / "records"
        self._checked: set[str] = set()

    @cached_property
    def sims(self) -> Store:
        return self._store("sims", self._simulate)

    def _store(self, name: str, maker: Maker) -> Store:
        records = self.records / name
        groups = [product.layout for product in self.products.values() if product.records.parent == records]
        return Store(self.folder / f"{name}.zarr", records, groups, maker)

    def _simulate(self, group: str, axis: str, rows: range) -> Mapping[str, np.ndarray]:
        """Any process may make a damaged chunk again, long after the rest, so each checks the outside files."""
        if group not in self._checked:
            if changed := provenance.changed_inputs(self.folder, group, self.study.prepare(group)):
                raise UserError(
                    f"{changed[0]} differs from what {self.folder} was simulated with. "
                    "Restore it, or repeat hpcsim run with --redo."
                )
            self._checked.add(group)
        with constants.found_by(partial(self._constant, group)):
            return self.study.simulate(group, axis, rows)

    def _constant(self, group: str, name: str) -> np.ndarray | None:
        """From the group itself, a model file, or another group."""

        def copies() -> Iterator[np.ndarray | None]:
            yield self.sims.whole(group, name)
            for own in self.study.models():
                if (model := read_model(self.model_path(own))) and not self._why_foreign(own, model):
                    yield model.context.arrays.get(name)
            yield from (self.sims.whole(other, name) for other in self.sims.groups if other != group)

        return next((copy for copy in copies() if copy is not None), None)

    @cached_property
    def reduced(self) -> Store:
        return self._store("reduced", partial(self.study.reduce, sims=self.sims))

    @cached_property
    def scored(self) -> Store:
        return self._store("scored", partial(self.study.score, results=self))

    @property
    def stores(self) -> list[Store]:
        return [store for store in (self.sims, self.reduced, self.scored) if store.groups]

    def model_path(self, name: str) -> Path:
        return self.folder / "models" / f"{name}.safetensors"

    def model_records(self, name: str) -> Path:
        return self.records / "models" / name

    def model(self, name: str) -> Model:
        if (model := read_model(self.model_path(name))) is None:
            raise UserError(f"{self.model_path(name)} is damaged or missing. hpcsim run trains it again.")
        if reason := self._why_foreign(name, model):
            raise UserError(
                f"{self.model_path(name)} is another run's model: {reason}. Put this run's own back, or move "
                "the file away, and hpcsim run trains it again. hpcsim apply takes a model file wherever it lies."
            )
        return model

    def _why_foreign(self, name: str, model: Model) -> str | None:
        return ownership.why_foreign(self.products[f"models/{name}"], model, provenance.read(self.folder))

    def trained_models(self) -> dict[str, Model]:
        """Stops at one that is another run's."""
        untrained = self.untrained()
        return {name: self.model(name) for name in self.study.models() if name not in untrained}

    def completed(self, name: str, model: Model) -> Model:
        """With all that this run knows and applying it needs, which a file of format 1 lacks."""
        known = provenance.read(self.folder)
        origin = {
            "settings": self.products[f"models/{name}"].values,
            "software": known.get("software", {}).get("train", []),
            "inputs": known.get("inputs", {}).get("train", {}),
        }
        context = self.study.context(name, self.sims)
        return replace(model, study=self.job.study, name=name, context=context, origin=origin)

    def store_model(self, name: str, model: Model) -> None:
        path, content = self.model_path(name), self.completed(name, model).encode()
        ownership.seal(self.products[f"models/{name}"], model)
        if not path.exists() or path.read_bytes() != content:
            write_atomic(path, content)

    def complete_models(self) -> None:
        """Make each model file say what the run does. Each is replaced whole, so a kill costs nothing."""
        for name, model in self.trained_models().items():
            self.store_model(name, model)

    def damaged_models(self) -> list[Path]:
        return [path for name in self.untrained() if (path := self.model_path(name)).exists()]

    def untrained(self) -> list[str]:
        return [name for name in self.study.models() if read_model(self.model_path(name)) is None]

    def is_finished(self, stage: str) -> bool:
        if stage == "report":
            return (self.folder / "report" / "index.html").exists()
        return not {"simulate": self.sims.pending, "reduce": self.reduced.pending, "train": self.untrained}[
            stage
        ]()

    @cached_property
    def products(self) -> dict[str, Product]:
        products: dict[str, Product] = {}

        def add(store: str, group: Group, inherited: Mapping[str, object]) -> None:
            title, settings = f"{store}.zarr/{group.name}", {**inherited, **dict(flat(group.settings))}
            places = self.folder / title, self.records / store / group.name
            products[title] = Product(title, group.source or group.name, settings, *places, group)

        for group in self.study.simulated():
            add("sims", group, {"study": self.job.study, "streams": STREAM_VERSION})
        for group in self.study.reduced():
            add("reduced", group, products[f"sims.zarr/{group.source or group.name}"].settings)
        for name, own in self.study.models().items():
            samples = products.get(f"reduced.zarr/{name}") or products["reduced.zarr/train"]
            settings = samples.settings | {f"{name}: {key}": value for key, value in flat(own)}
            title = f"models/{name}"
            products[title] = Product(
                title, "train", settings, self.model_path(name), self.model_records(name)
            )
        for group in self.study.scored():
            model = products[f"models/{group.model}"].settings if group.model else {}
            trained = {f"model: {key}": value for key, value in model.items()}
            add("scored", group, products[f"sims.zarr/{group.source or group.name}"].settings | trained)
        return products

    def stale_groups(self, store: Store) -> list[str]:
        return [p.data.name for p in self.products.values() if p.data.parent == store.path and p.is_stale]

    def discard_scores(self, models: Collection[str]) -> None:
        """Before these are trained, since other weights would give other scores."""
        for product in self.products.values():
            if product.planned and product.planned.model in models:
                product.reset()

    def refuse_stale(self, fix: str) -> None:
        """Stop if finished work was made with other settings than the job's."""
        if stale := [p for p in self.products.values() if p.is_stale and p.has_work]:
            changes = list(dict.fromkeys(change for product in stale for change in product.changes()))
            raise UserError(
                f"{self.folder} holds work made with other settings: {'; '.join(changes[:4])}. "
                f"This affects {', '.join(product.name for product in stale)}. {fix}"
            )

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Lock a folder that is new, empty or a run already, and bring it to today's format."""
        folder, lock = self.folder, self.folder / RUN_LOCK
        provenance.read(folder)
        if folder.exists() and not provenance.is_run(folder):
            if not folder.is_dir():
                raise UserError(f"{folder} is a file. Give --out a new or empty folder.")
            found = (path for path in folder.rglob("*") if not path.match(PARTIALS))
            if other := next((path for path in found if path not in (lock, lock.parent)), None):
                raise UserError(
                    f"{folder} is no hpcsim run, and holds {other.name}. Give --out a new or empty folder."
                )
        with held(lock, folder):
            migrate(folder)
            yield

    def _names_other_folders(self) -> bool:
        """Than the stored job does. Work depends on a folder's files and not on its path, so they must be read."""
        path = self.folder / "job.toml"
        stored = read_toml(path).values.get("parts", {}) if path.exists() else None
        return stored is not None and any(
            part.folder and part.folder != stored.get(name, {}).get("folder")
            for name, part in getattr(self.job, "parts", {}).items()
        )

    def _fetch_inputs(self, *, strict: bool) -> dict[str, dict[str, str]]:
        """The checksums of each group's outside files. Unless `strict`, a finished group can do without them."""
        inputs = {}
        if pending := {group for group, _, _ in self.sims.pending()} | set(self.stale_groups(self.sims)):
            print("Preparing the simulations, which is slower the first time.", flush=True)
        for group in self.sims.groups:
            try:
                inputs[group] = self.study.prepare(group)
            except MissingInputError:
                if strict or group in pending:
                    raise
        return inputs

    def adopt(self, *, redo: bool, fetch: bool = False) -> None:
        """Make the locked folder this job's, keeping all work that the job has not made stale.

        Its files and templates are read before anything is discarded. `fetch` prepares the simulations.
        """
        fix = "Add --redo to discard and redo just that, or give --out another folder."
        if not redo:
            self.refuse_stale(fix)
        for part in getattr(self.job, "parts", {}).values():
            if part.code and part.code.where:
                part.build()  # the ranks trust the folder's job, so the user must have vouched for all its code
        self.study.check_files()
        path = self.folder / "job.toml"
        if not path.exists() and not any(product.has_work for product in self.products.values()):
            jobfile.write_job(path, self.job)  # with nothing to lose, so that `status` can show a failure
        elif path.exists():
            read_toml(path)  # one that a user left broken is not written over
        is_same_job, inputs = jobfile.holds(path, self.job), {}
        if (moved := self._names_other_folders()) or fetch:
            try:
                inputs = self._fetch_inputs(strict=moved)
            except UserError as error:
                if is_same_job:
                    note_preparation(self.folder, error)
                raise
            note_preparation(self.folder, None)
        changed = {group: provenance.changed_inputs(self.folder, group, inputs[group]) for group in inputs}
        stale = [p for p in self.products.values() if p.is_stale or changed.get(p.group)]
        if not redo and (lost := [product for product in stale if product.has_work]):
            raise UserError(
                f"{changed[lost[0].group][0]} differs from what {self.folder} was simulated with. "
                f"This affects {', '.join(product.name for product in lost)}. {fix}"
            )
        if (stale or not is_same_job) and (self.folder / "report").exists():
            with replacing(self.folder / "report", "report"):
                pass  # with nothing, since it describes another job
        jobfile.write_job(path, self.job)
        for product in self.products.values():
            product.reset() if product in stale else product.note()
        self._outdate_other_work([group for group in changed if changed[group]])
        provenance.note_inputs(self.folder, inputs)
        if not self.sims.count_finished():
            provenance.note_distributions(self.folder)

    def _outdate_other_work(self, changed: Collection[str]) -> None:
        """What the job leaves out for now, and was made from the old files. A key that no job has makes it stale."""
        own = [product.records for product in self.products.values()]
        for path in self.records.glob("*/*/settings.json"):
            store, name = path.parent.parts[-2:]
            source = name if (self.records / "sims" / name).exists() else "train"
            if path.parent not in own and store != "sims" and source in changed:
                write_json(path, (read_json(path) or {}) | {"its outside data": "older"})

    def require(self, stage: str) -> None:
        """Stop unless the stage before this one is finished, and its work can be used."""
        store, before = (self.sims, "simulate") if stage == "reduce" else (self.reduced, "reduce")
        if pending := store.pending():
            missing = f"{len(pending)} chunks are missing or damaged, first {store.describe(pending[0])}"
        elif stage == "report" and (untrained := self.untrained()):
            missing, before = f"{self.model_path(untrained[0])} is missing or damaged", "train"
        elif stage == "reduce":  # which draws skies from their seeds
            return provenance.refuse_other_distributions(self.folder)
        else:
            self.trained_models()
            return None
        raise UserError(f"The {before} stage is not finished: {missing}. hpcsim run carries on from there.")
