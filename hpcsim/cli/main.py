"""The verbs. Imports stay inside them, so that `hpcsim --help` answers at once."""

import gc
import os
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, NoReturn

import typer
from typer import Argument, Option

from hpcsim.engine.errors import explain

app = typer.Typer(
    help="Simulate many skies, reduce them, and train networks on them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

Job = Annotated[str, Argument(metavar="JOB", help="A TOML file, or a ready job such as bmode-quick.")]
Folder = Annotated[Path, Argument(metavar="DIR", help="A run folder.")]
Out = Annotated[Path, Option("--out", metavar="DIR", help="The run folder.")]
Sets = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Change a setting of the job.")]
Ranks = Annotated[int | None, Option(min=1, help="Cores for each stage.", show_default="those available")]
Redo = Annotated[bool, Option("--redo", help="Discard the work that changed settings have made stale.")]
ResultFolder = Annotated[Path, Option("--out", metavar="RESULT_DIR", help="Where the result goes.")]
RedoResult = Annotated[bool, Option("--redo", help="Discard an earlier result in RESULT_DIR.")]
Code = Annotated[
    list[str] | None, Option(metavar="FILE|MODULE", help="Import this part of the run, which you trust.")
]
Launcher = Annotated[str | None, Option(help="Starts the ranks on other hosts, as 'srun --mpi=pmi2' does.")]
Interface = Annotated[str | None, Option(help="The network interface of the Dask scheduler, such as ib0.")]


def _stages_verb(stages: Sequence[str]) -> Callable[..., None]:
    def verb(
        job: Job,
        out: Out,
        ranks: Ranks = None,
        sets: Sets = None,
        redo: Redo = False,
        launcher: Launcher = None,
        interface: Interface = None,
    ) -> None:
        from hpcsim import api

        options = {"launcher": launcher, "interface": interface}
        api.run_stages(api.load_job(job, sets or ()), out, stages, ranks=ranks, redo=redo, **options)

    return verb


_STAGES = {
    "simulate": "MPI ranks simulate into sims.zarr.",
    "reduce": "A Dask cluster reduces sims.zarr to reduced.zarr.",
    "train": "Horovod trains the networks.",
    "report": "Score the estimators, and write the report.",
}
app.command("run", help="All four stages. Carries on where DIR left off.")(_stages_verb(list(_STAGES)))
for _stage, _help in _STAGES.items():
    app.command(_stage, help=_help)(_stages_verb([_stage]))


@app.command()
def plan(
    job: Job,
    ranks: Ranks = None,
    sets: Sets = None,
    trial: Annotated[bool, typer.Option(help="Work for a few seconds, to estimate the time.")] = True,
) -> None:
    """Disk, memory, file count and time, without storing a run."""
    from hpcsim import api

    print(api.plan(api.load_job(job, sets or ()), ranks=ranks, trial=trial))


@app.command()
def status(folder: Folder) -> None:
    """What is done, what is left and what failed."""
    from hpcsim import api

    print(api.status(folder))


@app.command()
def submit(
    job: Job,
    out: Out,
    site: Annotated[Path, Option(metavar="FILE", help="The cluster's site file.")],
    dry_run: Annotated[bool, Option("--dry-run", help="Only write the batch scripts.")] = False,
    sets: Sets = None,
    redo: Redo = False,
) -> None:
    """Submit the stages to SLURM as a chain."""
    from hpcsim import api

    print(*api.submit(api.load_job(job, sets or ()), out, site, dry_run=dry_run, redo=redo), sep="\n")


@app.command()
def verify(folder: Folder, code: Code = None) -> None:
    """Check every stored chunk, and make the damaged ones again."""
    from hpcsim import api

    api.verify(folder, code=code or ())
    print("Every chunk matches its checksum.")


@app.command()
def apply(
    source: Annotated[Path, Argument(metavar="DIR|MODEL", help="A run folder, or a model file.")],
    out: ResultFolder,
    files: Annotated[list[Path] | None, Argument(metavar="FILE...", help="FITS maps, or spectra.")] = None,
    manifest: Annotated[
        str | None,
        Option(help="A table of the files: what maps' headers lack, or which spectra are which measurement."),
    ] = None,
    r_max: Annotated[float | None, Option(help="B modes: where the flat prior on r ends.")] = None,
    column: Annotated[
        str | None, Option(help="21 cm: the temperature, by name or number from 1, or all.")
    ] = None,
    frequency_column: Annotated[str | None, Option(help="21 cm: by name or number.")] = None,
    weight_column: Annotated[str | None, Option(help="21 cm: by name or number.")] = None,
    unit: Annotated[str | None, Option(help="21 cm: K or mK.")] = None,
    frequency_unit: Annotated[str | None, Option(help="21 cm: Hz, kHz, MHz or GHz.")] = None,
    band: Annotated[
        tuple[float, float] | None, Option(metavar="LOW HIGH", help="21 cm: a sub-band, in MHz.")
    ] = None,
    instrument: Annotated[str | None, Option(help="21 cm: which case, in a run with several.")] = None,
    redo: RedoResult = False,
    code: Code = None,
) -> None:
    """Apply a run, or one of its model files, to your own data."""
    from hpcsim import api

    flags = {
        "manifest": manifest,
        "r_max": r_max,
        "column": column,
        "frequency_column": frequency_column,
        "weight_column": weight_column,
        "unit": unit,
        "frequency_unit": frequency_unit,
        "band": band,
        "instrument": instrument,
    }
    options = {name: value for name, value in flags.items() if value is not None}
    print(*api.apply(source, files or [], out, redo=redo, code=code or (), **options), sep="\n")


@app.command()
def fit(
    spectra: Annotated[Path, Argument(metavar="SPECTRA", help="A SACC file, or a CosmoMC .dataset.")],
    out: ResultFolder,
    sets: Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Change a setting.")] = None,
    redo: RedoResult = False,
) -> None:
    """Measure r from the cross-spectra of several channels, with no run."""
    from hpcsim import api

    print(*api.write_fit(spectra, out, sets, redo=redo), sep="\n")


@app.command()
def export(
    folder: Folder,
    out: Annotated[Path, Option("--out", metavar="FITS_DIR", help="A new or empty folder.")],
    realization: Annotated[int, Option(min=0, help="Its index in the group.")] = 0,
    group: Annotated[str, Option(help="train, evaluation, or another group of sims.zarr.")] = "train",
    foreground: Annotated[str | None, Option(help="Which one, in the group evaluation.")] = None,
    nside: Annotated[int | None, Option(help="Of the files.", show_default="twice the run's")] = None,
    redo: Annotated[bool, Option("--redo", help="Discard an earlier export in FITS_DIR.")] = False,
    code: Code = None,
) -> None:
    """Write one simulated B-mode sky as a FITS file for each channel."""
    from hpcsim import api

    files = api.export(
        folder, out, realization, group=group, foreground=foreground, nside=nside, redo=redo, code=code or ()
    )
    print(f"{len(files)} files in {out}")


@app.command()
def doctor() -> None:
    """What is installed and working, and the fix for what is not."""
    from hpcsim.cli.doctor import examine

    findings = list(examine())
    print(*(f"{verdict:8}{name:13}{detail}" for verdict, name, detail in findings), sep="\n")
    raise typer.Exit(any(verdict == "BROKEN" for verdict, _, _ in findings))


@app.command()
def build_horovod(force: Annotated[bool, Option("--force", help="Even if it is built.")] = False) -> None:
    """Build Horovod against this environment's torch and MPI."""
    from hpcsim.engine import horovod
    from hpcsim.engine.cluster.launch import available_cores
    from hpcsim.engine.files import cache_folder

    if force or not horovod.is_built():
        print(f"Building Horovod {horovod.VERSION}, which takes a few minutes.", flush=True)
        horovod.build(cache_folder() / "horovod-build.log", cores=available_cores())
    print("Horovod is built.")


def _stop(number: int, _: object) -> NoReturn:
    from hpcsim.engine.cluster.slurm import REQUEUE_STATUS

    for other in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(other, signal.SIG_IGN)  # so that the ranks are ended
    os.write(2, b"\nStopping. Finished work is kept, and the same command carries on.\n")
    raise SystemExit(REQUEUE_STATUS if number == signal.SIGUSR1 else 128 + number)


def main() -> None:
    gc.set_threshold(200_000)  # the default spends a quarter of every large import on collecting
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, _stop)
    try:
        app(prog_name="hpcsim")
    except Exception as error:
        message = explain(error)
        if message is None or os.environ.get("HPCSIM_DEBUG"):
            raise
        sys.exit(f"Error: {message}")
    finally:
        gc.freeze()  # so that the exit does not walk through every module
