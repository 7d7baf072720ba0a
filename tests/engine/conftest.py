import getpass
import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
from processes import wait_for

SEARCH = os.environ["PATH"] + ":/usr/sbin"


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def _configuration(home):
    host, user = socket.gethostname().split(".")[0], getpass.getuser()
    settings = {
        "ClusterName": "tests",
        "SlurmctldHost": f"{host}(127.0.0.1)",
        "SlurmctldPort": _free_port(),
        "SlurmdPort": _free_port(),
        "CommunicationParameters": "NoCtldInAddrAny,NoInAddrAny",
        "FirstJobId": 1 + int(time.time()) % 600_000 * 100,  # as on a real cluster, job ids do not recur
        "SlurmUser": user,
        "SlurmdUser": user,
        "AuthInfo": f"socket={home}/munge.socket",
        "StateSaveLocation": home / "state",
        "SlurmdSpoolDir": home / "spool",
        "SlurmctldPidFile": home / "slurmctld.pid",
        "SlurmdPidFile": home / "slurmd.pid",
        "ProctrackType": "proctrack/linuxproc",
        "SelectType": "select/cons_tres",
        "SelectTypeParameters": "CR_CPU",
        "SlurmdParameters": "config_overrides",
        "SchedulerParameters": "batch_sched_delay=0,sched_interval=1",
        "ReturnToService": 2,
        "MailProg": "/bin/true",
        "NodeName": f"{host} NodeAddr=127.0.0.1 CPUs=4 RealMemory=8000",
        "PartitionName": "debug Nodes=ALL Default=YES MaxTime=INFINITE State=UP",
    }
    return "".join(f"{key}={value}\n" for key, value in settings.items())


@pytest.fixture(scope="module")
def slurm():
    """A private one-node SLURM on loopback. Yields a function that calls its commands."""
    if not all(shutil.which(name, path=SEARCH) for name in ("slurmctld", "slurmd", "munged", "sbatch")):
        pytest.skip("SLURM is not installed")
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        home.chmod(0o755)
        for name in ("state", "spool"):
            (home / name).mkdir()
        (home / "slurm.conf").write_text(_configuration(home))
        stack.enter_context(pytest.MonkeyPatch.context()).setenv("SLURM_CONF", str(home / "slurm.conf"))

        def call(program, *arguments):
            command = [shutil.which(program, path=SEARCH), *map(str, arguments)]
            return subprocess.run(command, capture_output=True, text=True, timeout=120)

        def start(program, *arguments):
            log = stack.enter_context((home / f"{program}.out").open("w"))
            daemon = subprocess.Popen(
                [shutil.which(program, path=SEARCH), *arguments], stdout=log, stderr=log
            )
            stack.callback(daemon.wait)
            stack.callback(daemon.terminate)

        call("mungekey", "--create", f"--keyfile={home}/munge.key-file")
        files = [f"--{name}={home}/munge.{name}" for name in ("socket", "key-file", "pid-file", "seed-file")]
        start("munged", "--foreground", "--force", *files)
        wait_for((home / "munge.socket").exists, 20)
        start("slurmctld", "-D", "-c")
        start("slurmd", "-D")
        wait_for(lambda: "idle" in call("sinfo", "-h", "-o", "%T").stdout.split(), 60, step=0.2)
        yield call
        call("scancel", "--partition=debug")
        wait_for(lambda: not call("squeue", "-h").stdout, 60, step=0.2)
