"""Batch scripts for a run's stages, their submission as a chain, and what the queue says of them."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from hpcsim.engine.errors import UserError
from hpcsim.engine.files import read_json, shipped, write_atomic, write_json
from hpcsim.engine.site import Site

REQUEUE_STATUS = 75  # EX_TEMPFAIL: the command was warned of the time limit
_ENDED = (
    "COMPLETED",
    "FAILED",
    "CANCELLED",
    "TIMEOUT",
    "OUT_OF_MEMORY",
    "NODE_FAIL",
    "DEADLINE",
    "BOOT_FAIL",
)


def check_path(folder: Path) -> None:
    if bad := re.search(r'[\x00-\x1f\x7f"\\%]', str(folder)):
        raise UserError(
            f"The path {str(folder)!r} holds {bad[0]!r}, which sbatch would misread. Use another."
        )


def write_script(folder: Path, job: str, site: Site, stage: str) -> Path:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(shipped("slurm")),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["quote"] = lambda value: shlex.quote(str(value))
    text = environment.get_template(f"{stage}.sbatch").render(
        name=re.sub(r"[^\w.-]", "_", folder.name, flags=re.ASCII),
        folder=folder,
        job=folder / job,
        python=sys.executable,
        site=site,
        stage=stage,
        wants=getattr(site, stage),
        requeue_status=REQUEUE_STATUS,
    )
    (folder / "logs").mkdir(exist_ok=True)
    write_atomic(folder / "slurm" / f"{stage}.sbatch", text)
    return folder / "slurm" / f"{stage}.sbatch"


def _call(*command: str) -> subprocess.CompletedProcess[str]:
    if not shutil.which(command[0]):
        raise UserError(f"There is no {command[0]} here. Submit from a login node, or add --dry-run.")
    return subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)


def submit_chain(folder: Path, scripts: Sequence[Path]) -> dict[str, str]:
    """Submit each script to start when the one before has succeeded. Returns the job of each stage.

    The first is held until all are in, so that a refusal leaves nothing running.
    """
    jobs: dict[str, str] = {}
    for script in scripts:
        after = [f"--dependency=afterok:{job}" for job in list(jobs.values())[-1:]] or ["--hold"]
        answer = _call("sbatch", "--parsable", "--kill-on-invalid-dep=yes", *after, str(script))
        if answer.returncode:
            if jobs:
                _call("scancel", *jobs.values())
            raise UserError(f"sbatch refused {script}: {answer.stderr.strip()}. Mend the site file.")
        jobs[script.stem] = answer.stdout.split()[-1].split(";")[0]
    write_json(folder / "records" / "slurm.json", jobs)
    return jobs


def release(job: str) -> None:
    if (answer := _call("scontrol", "release", job)).returncode:
        raise UserError(f"Job {job} is still held ({answer.stderr.strip()}). Run scontrol release {job}.")


def job_states(folder: Path) -> dict[str, tuple[str, str]]:
    """The job and its state, for each stage that was submitted. Clusters may lack sacct, so ask squeue."""
    jobs = read_json(folder / "records" / "slurm.json") or {}
    states = {}
    if jobs and shutil.which("squeue"):
        answer = _call(
            "squeue", "--noheader", "--states=all", "--format=%i %T", "--jobs", ",".join(jobs.values())
        )
        states = dict(line.split() for line in answer.stdout.splitlines())
    return {stage: (job, states.get(job, "")) for stage, job in jobs.items()}


def refuse_if_queued(folder: Path) -> None:
    """A chain owns its folder between its stages too, when nothing holds the lock."""
    states = dict(job_states(folder).values())
    active = [job for job, state in states.items() if state and state not in _ENDED]
    if active and os.environ.get("SLURM_JOB_ID") not in states:
        raise UserError(
            f"{folder} is in use by SLURM jobs. Wait for them, or run scancel {' '.join(active)}."
        )
