"""Batch scripts for a run's stages, their submission as a chain, and what the queue says of them."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from hpcsim.engine.cluster.launch import data_locations
from hpcsim.engine.cluster.site import Site
from hpcsim.engine.errors import UserError
from hpcsim.engine.files import read_json, shipped, write_atomic, write_json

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
    "PREEMPTED",
    "REVOKED",
)


@dataclass(frozen=True)
class BatchJob:
    """Numbers are unique only within a cluster, which sbatch names when it was given --clusters."""

    number: str
    cluster: str = ""

    @classmethod
    def parse(cls, text: str) -> BatchJob:
        """From `NUMBER` or `NUMBER;CLUSTER`, as sbatch --parsable answers and records/slurm.json holds."""
        return cls(*text.split(";", 1))

    @property
    def record(self) -> str:
        return f"{self.number};{self.cluster}" if self.cluster else self.number

    @property
    def where(self) -> list[str]:
        """The option that sends a SLURM command to this job's cluster."""
        return [f"--clusters={self.cluster}"] if self.cluster else []

    def __str__(self) -> str:
        return f"{self.number} on {self.cluster}" if self.cluster else self.number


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
        job=job,
        locations=data_locations(),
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


def _cancel_command(jobs: Sequence[BatchJob]) -> list[str]:
    return ["scancel", *jobs[0].where, *(job.number for job in jobs)]


def _refuse_several_clusters(scripts: Sequence[Path]) -> None:
    asked = {
        script.stem: ["no cluster", *re.findall(r"(?m)^#SBATCH --clusters?=(.*)", script.read_text())][-1]
        for script in scripts
    }
    if len(set(asked.values())) > 1:
        raise UserError(
            f"A job can wait only for one on its own cluster, but {', '.join(map(' names '.join, asked.items()))}. "
            "Give --clusters in the site file's own options, and not in a stage's."
        )


def submit_chain(folder: Path, scripts: Sequence[Path]) -> dict[str, BatchJob]:
    """Submit each script to start when the one before has succeeded. Returns the job of each stage.

    The first is held until all are in, so that a refusal leaves nothing running.
    """
    _refuse_several_clusters(scripts)
    jobs: list[BatchJob] = []
    for script in scripts:
        # Given several clusters, sbatch would choose again for each stage.
        after = [f"--dependency=afterok:{jobs[-1].number}", *jobs[-1].where] if jobs else ["--hold"]
        place = [f"--chdir={folder}", f"--output=logs/slurm-{script.stem}-%j.out"]
        answer = _call(
            "sbatch", "--parsable", "--kill-on-invalid-dep=yes", *after, *place, str(script), str(folder)
        )
        if answer.returncode:
            if jobs:
                _call(*_cancel_command(jobs))
            raise UserError(f"sbatch refused {script}: {answer.stderr.strip()}. Mend the site file.")
        jobs.append(BatchJob.parse(answer.stdout.split()[-1]))
    by_stage = {script.stem: job for script, job in zip(scripts, jobs, strict=True)}
    write_json(folder / "records" / "slurm.json", {stage: job.record for stage, job in by_stage.items()})
    return by_stage


def release(job: BatchJob) -> None:
    command = ["scontrol", *job.where, "release", job.number]
    if (answer := _call(*command)).returncode:
        raise UserError(f"Job {job} is still held ({answer.stderr.strip()}). Run {' '.join(command)}.")


def _chain(folder: Path) -> dict[str, tuple[BatchJob, str]]:
    """Each stage's job and its state, which is empty once the queue has forgotten it.

    Clusters may lack sacct, so this asks squeue.
    """
    recorded = read_json(folder / "records" / "slurm.json") or {}
    jobs = {stage: BatchJob.parse(text) for stage, text in recorded.items()}
    states = {}
    if jobs and shutil.which("squeue"):
        where, numbers = next(iter(jobs.values())).where, ",".join(job.number for job in jobs.values())
        answer = _call("squeue", *where, "--noheader", "--states=all", "--format=%i %T %Z", "--jobs", numbers)
        for number, state, works_in in re.findall(r"(?m)^(\d+) (\w+) (.*)$", answer.stdout):
            if os.path.isdir(works_in) and not folder.samefile(works_in):  # noqa: PTH112 (it never raises)
                return {}  # this folder is a copy, and the jobs are the original's
            states[number] = state
    return {stage: (job, states.get(job.number, "")) for stage, job in jobs.items()}


def job_states(folder: Path) -> dict[str, tuple[str, str]]:
    """The job's number and its state, for each stage that was submitted."""
    return {stage: (job.number, state) for stage, (job, state) in _chain(folder).items()}


def refuse_if_queued(folder: Path) -> None:
    """A chain owns its folder between its stages too, when nothing holds the lock."""
    chain = _chain(folder).values()
    active = [job for job, state in chain if state and state not in _ENDED]
    if active and not any(job.number == os.environ.get("SLURM_JOB_ID") for job, _ in chain):
        raise UserError(
            f"{folder} is in use by SLURM jobs. Wait for them, or run {' '.join(_cancel_command(active))}."
        )
