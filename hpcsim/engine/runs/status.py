"""`hpcsim status`: what is done, what is left and what failed."""

import getpass
import socket
from collections.abc import Mapping
from urllib.parse import urlparse

from hpcsim.engine.files import read_json
from hpcsim.engine.runs.journal import log_path, read_state
from hpcsim.engine.runs.lock import is_locked
from hpcsim.engine.runs.run import STAGES, Run


def _progress(run: Run, stage: str) -> str:
    if stage == "report" and (run.is_finished(stage) or not run.scored.groups):
        return str(run.folder / "report" / "index.html") * run.is_finished(stage)
    if stage == "train":
        records = {name: read_json(run.model_records(name) / "progress.json") for name in run.study.models()}
        return ", ".join(
            f"{name}: {record['epochs'] if record else 0} epochs" for name, record in records.items()
        )
    store = {"simulate": run.sims, "reduce": run.reduced, "report": run.scored}[stage]
    return f"{len(store.chunks()) - len(store.pending())} of {len(store.chunks())} chunks"


def _tunnel(dashboard: str, host: str) -> str:
    port, user, here = urlparse(dashboard).port, getpass.getuser(), socket.gethostname()
    jump = "" if host == here else f"-J {user}@{here} "
    return f"ssh -N -L {port}:127.0.0.1:{port} {jump}{user}@{host}"


def describe(run: Run, jobs: Mapping[str, tuple[str, str]]) -> list[str]:
    """`jobs` holds the batch job and its state, for each stage that was submitted."""
    run.refuse_stale("Restore its job.toml, or run that job with --redo.")
    lines = []
    for stage in STAGES:
        noted = read_state(run.folder, stage)
        job, queue_state = jobs.get(stage, ("", ""))
        state = noted.get("state", "waiting")
        if state == "running" and queue_state != "RUNNING" and not is_locked(run.folder):
            state = "killed"
        if state not in ("running", "failed") and run.is_finished(stage):
            state = "done"
        elif state == "done":
            state = "waiting"
        seconds = f"{noted['seconds']} s" if state == "done" and "seconds" in noted else ""
        queue = f"SLURM job {job} {queue_state or 'has left the queue'}" if job else ""
        lines.append(f"{stage:9}{state:12}{'; '.join(filter(None, [_progress(run, stage), seconds, queue]))}")
        if state == "running" and "dashboard" in noted:
            lines.append(f"  dashboard: {noted['dashboard']}")
            lines.append(f"  tunnel:    {_tunnel(noted['dashboard'], noted['host'])}")
        if state in ("failed", "killed"):
            cause = noted.get("cause", "it was ended from outside, as by a time or memory limit")
            lines += [f"  cause: {cause}", f"  log:   {log_path(run.folder, stage)}"]
        if state != "done" and (output := run.folder / "logs" / f"slurm-{stage}-{job}.out").exists():
            lines.append(f"  batch output: {output}")
    return lines
