"""Starting the real command in the background, and watching its processes."""

import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import psutil
from kills import JOB, kill


@contextmanager
def running(verb, folder, *options, job=JOB):
    command = [sys.executable, "-m", "hpcsim", verb, job, "--out", folder, "--ranks", "2", *options]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    try:
        yield process
    finally:
        if process.poll() is None:
            kill(process, family=True)
        process.stdout.close()


def wait_for(condition, seconds=120, step=0.005):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(step)
    return found


def family(process):
    with suppress(psutil.NoSuchProcess):
        return [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
    return []


def ranks(process):
    return [child for child in family(process)[1:] if not child.children()]


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def has_begun(folder, stage):
    """Whether a stage has stored its first piece of work."""
    patterns = {
        "simulate": "sims/train/realization-*.chunk",
        "reduce": "reduced/train/*.chunk",
        "train": "models/*/progress.json",
    }
    return any((folder / "records").glob(patterns[stage]))
