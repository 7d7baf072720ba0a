"""The four stages, as the command that holds the folder's lock drives them."""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace

from hpcsim.engine import horovod
from hpcsim.engine.cluster.launch import Ranks, Resources, refuse_outer_launcher
from hpcsim.engine.cluster.slurm import refuse_if_queued
from hpcsim.engine.errors import UserError
from hpcsim.engine.files import read_json
from hpcsim.engine.report.page import write_page
from hpcsim.engine.runs import provenance
from hpcsim.engine.runs.journal import Journal
from hpcsim.engine.runs.outputs import replacing
from hpcsim.engine.runs.plan import check_disk
from hpcsim.engine.runs.run import Run
from hpcsim.engine.store import Store
from hpcsim.engine.training.model import Model
from hpcsim.engine.training.threads import one_thread


def _supervise(ranks: Ranks, show_progress: Callable[[], None], left: Callable[[], Sequence[object]]) -> None:
    with ranks:
        while not ranks.wait(0.25):
            show_progress()
    ranks.check()
    if left():  # the records decide, whatever the launcher's status
        raise ranks.lost()


def _begin(run: Run, store: Store, stage: str) -> None:
    """Ready a store for its missing chunks. Software that is new to the stage must first make what is there."""
    store.create()
    if store.pending():
        provenance.refuse_other_distributions(run.folder)
        if provenance.is_new_software(run.folder, stage):
            store.try_finished()
            provenance.note_stage(run.folder, stage)


def _simulate(run: Run, resources: Resources, journal: Journal) -> None:
    _begin(run, run.sims, "simulate")
    total, left = len(run.sims.chunks()), len(run.sims.pending())
    size = min(resources.ranks, left)
    journal.say(f"{left} of {total} chunks to make, on {size} MPI rank{'s' * (size > 1)}")
    _supervise(
        Ranks("simulate", run.folder, resources, journal, size=size),
        lambda: journal.progress("chunks", run.sims.count_finished(), total),
        run.sims.pending,
    )


def _reduce(run: Run, resources: Resources, journal: Journal) -> None:
    from hpcsim.engine.dask import make_all

    run.require("reduce")
    check_disk(run)
    _begin(run, run.reduced, "reduce")
    chunks = run.reduced.pending()
    journal.say(f"{len(chunks)} of {len(run.reduced.chunks())} chunks to make")
    make_all(run, "reduced", chunks, resources, journal)


def _train(run: Run, resources: Resources, journal: Journal) -> None:
    run.require("train")
    provenance.note_stage(run.folder, "train")
    for name in run.untrained():
        if not run.study.has_weights(name):
            run.store_model(name, Model({}, [], []))
    size, threads, names = resources.training_ranks, 1, run.untrained()
    if not names:
        return
    if not horovod.is_built():
        if resources.launcher and size > 1:
            raise UserError(
                f"Training on {size} tasks needs Horovod, which is not built for this torch. "
                "Run hpcsim build-horovod, or give the train stage one task."
            )
        journal.say("Horovod is not built, so one process trains (hpcsim build-horovod builds it)")
        size, threads = 1, size
    run.discard_scores(names)
    journal.say(f"{', '.join(names)}, on {size} rank{'s' * (size > 1)}")

    def show_progress() -> None:
        current = next((name for name in names if not run.model_path(name).exists()), names[-1])
        if progress := read_json(run.model_records(current) / "progress.json"):
            journal.progress(f"epochs at most ({current})", progress["epochs"], progress["max_epochs"])

    ranks = Ranks("train", run.folder, resources, journal, size=size, threads=threads)
    _supervise(ranks, show_progress, run.untrained)


def _report(run: Run, resources: Resources, journal: Journal) -> None:
    run.require("report")
    run.complete_models()
    if chunks := run.scored.pending():
        from hpcsim.engine.dask import make_all

        with one_thread():
            _begin(run, run.scored, "report")
        journal.say(f"{len(chunks)} of {len(run.scored.chunks())} chunks to score")
        make_all(run, "scored", chunks, resources, journal)
    provenance.refuse_other_distributions(run.folder)
    provenance.note_stage(run.folder, "report")
    with one_thread():
        page = run.study.report(run)
    for name in page.tests.keys() & run.study.models():
        run.store_model(name, replace(run.model(name), tests=page.tests[name]))
    appendix = {
        "The job": (run.folder / "job.toml").read_text(),
        "Software and outside data": json.dumps(provenance.read(run.folder), indent=1),
    }
    with replacing(run.folder / "report", "report") as staged:
        write_page(page, staged, appendix=appendix)
    for line in (*page.lines, str(run.folder / "report" / "index.html")):
        journal.say(line)


def execute(run: Run, stages: Sequence[str], resources: Resources, *, redo: bool = False) -> None:
    """Do what is left of these stages. The report is always written anew."""
    refuse_outer_launcher()
    refuse_if_queued(run.folder)
    if redo or "simulate" in stages:
        check_disk(run)  # before any slow preparation, and while the old work is still there
    with run.claimed():
        run.adopt(redo=redo, fetch="simulate" in stages)
        run.trained_models()
        for stage in stages:
            if stage != "report" and run.is_finished(stage):
                print(f"{stage}: already done", flush=True)
                continue
            with Journal(run.folder, stage) as journal:
                work = {"simulate": _simulate, "reduce": _reduce, "train": _train, "report": _report}[stage]
                work(run, resources, journal)


def verify(run: Run) -> None:
    """Check every stored byte of a simulated and reduced run, and mend what is damaged."""
    refuse_if_queued(run.folder)
    with run.claimed():
        run.refuse_stale("Restore its job.toml.")
        check_disk(run)
        run.trained_models()
        for store, stage in ((run.sims, "simulate"), (run.reduced, "reduce")):
            _begin(run, store, stage)
            store.verify()
        run.complete_models()
        if damaged := run.damaged_models():
            raise UserError(f"Every chunk is whole, but {damaged[0]} is damaged. hpcsim run trains it again.")
        if run.scored.count_finished() and not run.untrained():
            with one_thread():
                _begin(run, run.scored, "report")
                run.scored.verify()
