"""`hpcsim doctor`: each part is tried in a process of its own, so that a crash is a finding."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from hpcsim.engine import horovod
from hpcsim.engine.cluster.launch import Resources
from hpcsim.engine.device import count_gpus
from hpcsim.engine.errors import UserError
from hpcsim.engine.files import cache_folder
from hpcsim.engine.runs.provenance import version

Finding = tuple[str, str, str]  # verdict, part, detail or fix

_JOIN = "from hpcsim.engine import mpi; mpi.join(2)"
_SUM = (
    f"{_JOIN}; import torch; from hpcsim.engine.horovod import Communicator; "
    "ranks = Communicator(2); x = torch.ones(1); ranks.sum(x, 'x'); assert x.item() == 2; ranks.close()"
)
_GPU = "import torch; assert torch.ones(2, device='cuda').sum().item() == 2"


def _failure(code: str, launcher: Sequence[str] = ()) -> str | None:
    command, environment = [*launcher, sys.executable, "-P", "-c", code], Resources(ranks=1).environment(1)
    try:
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    except subprocess.TimeoutExpired:
        return "no answer in 120 s"
    return (
        (done.stderr.strip().splitlines() or [f"status {done.returncode}"])[-1] if done.returncode else None
    )


def _finding(part: str, failure: str | None, detail: str, fix: str) -> Finding:
    return ("BROKEN", part, f"{failure}. Fix: {fix}") if failure else ("ok", part, detail)


def _parallel() -> Iterator[Finding]:
    try:
        launcher = Resources(ranks=2).command(2)
    except UserError as error:
        yield "BROKEN", "MPI", str(error)
        return
    fix = "pip install --force-reinstall mpich mpi4py"
    yield _finding("MPI", _failure(_JOIN, launcher), f"two ranks met under {launcher[0]}", fix)
    if horovod.is_built():
        fix = "hpcsim build-horovod --force"
        yield _finding("Horovod", _failure(_SUM, launcher), "two ranks summed a tensor", fix)
    else:
        yield (
            "absent",
            "Horovod",
            "not built for this torch, so one process trains. Fix: hpcsim build-horovod",
        )


def examine() -> Iterator[Finding]:
    for name in ("zarr", "distributed", "bokeh", "healpy", "ducc0", "camb", "pysm3", "torch"):
        fix = f"pip install --force-reinstall {name}"
        yield _finding(name, _failure(f"import {name}"), f"{version(name)}", fix)
    yield from _parallel()
    if gpus := count_gpus():
        sums = "NCCL" if horovod.has_nccl() else "the host"
        detail = f"{gpus}, with a rank on each. Gradients are summed through {sums}"
        yield _finding("GPU", _failure(_GPU), detail, "install the build of torch that suits the driver")
    else:
        yield "absent", "GPU", "torch sees none, so every stage uses the CPU"
    sbatch = shutil.which("sbatch")
    yield ("ok", "SLURM", sbatch) if sbatch else ("absent", "SLURM", "only hpcsim submit needs it")
    if templates := os.environ.get("PYSM_LOCAL_DATA"):
        failure = None if Path(templates, "pysm_2").is_dir() else f"{templates} has no folder pysm_2"
        yield _finding("templates", failure, templates, "point PYSM_LOCAL_DATA at a copy of pysm-data")
    else:
        yield "absent", "templates", "PYSM_LOCAL_DATA is unset, so pysm3 will download what a job needs"
    existing = next(path for path in (cache_folder(), *cache_folder().parents) if path.exists())
    failure = None if os.access(existing, os.W_OK) else f"{existing} is read-only"
    yield _finding("cache", failure, str(cache_folder()), "point HPCSIM_CACHE at a folder of yours")
