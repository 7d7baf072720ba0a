"""Kill a job with SIGKILL at random moments, repeat its command, and compare with an unbroken run.

python benchmarks/kills.py --trials 100
"""

import argparse
import hashlib
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

JOB = Path(__file__).with_name("kill-job.toml")


def checksums(run, parts=("sims.zarr", "reduced.zarr", "models", "report/metrics.csv")):
    """Of every file of a run's results."""
    paths = [path for part in parts for path in (run / part, *(run / part).rglob("[!.]*")) if path.is_file()]
    return {str(path.relative_to(run)): hashlib.sha256(path.read_bytes()).hexdigest() for path in paths}


def kill(process, *, family):
    """SIGKILL the command alone, or all its processes at once, as a node failure would."""
    victims = [process]
    with suppress(psutil.NoSuchProcess):
        victims += psutil.Process(process.pid).children(recursive=True) if family else []
    for victim in victims:
        with suppress(psutil.NoSuchProcess):
            victim.kill()
    process.wait()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--ranks", default="2")
    options = parser.parse_args()
    rng, stages, identical = random.Random(options.seed), Counter(), 0
    with tempfile.TemporaryDirectory() as scratch:
        run = Path(scratch, "run")
        command = [sys.executable, "-m", "hpcsim", "run", JOB, "--out", run, "--ranks", options.ranks]
        command += ["--set", "simulation.realizations=400", "--set", "training.max_epochs=30"]
        for _ in range(2):  # the first fills the caches
            shutil.rmtree(run, ignore_errors=True)
            start = time.monotonic()
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        seconds, expected = time.monotonic() - start, checksums(run)
        print(
            f"The unbroken run takes {seconds:.1f} s, and has {len(expected)} files of results.", flush=True
        )
        while stages.total() < options.trials:
            shutil.rmtree(run, ignore_errors=True)
            process, moment = subprocess.Popen(command, stdout=subprocess.DEVNULL), rng.uniform(0, seconds)
            with suppress(subprocess.TimeoutExpired):
                process.wait(moment)
                continue  # it ended first, so this was no trial
            kill(process, family=rng.random() < 0.5)
            begun = [
                s for s in ("simulate", "reduce", "train", "report") if (run / f"records/{s}.json").exists()
            ]
            stages[stage := begun[-1] if begun else "start-up"] += 1
            same = (
                subprocess.run(command, stdout=subprocess.DEVNULL).returncode == 0
                and checksums(run) == expected
            )
            identical += same
            print(f"killed at {moment:4.1f} s in {stage}: {'identical' if same else 'DIFFERENT'}", flush=True)
    print(f"{identical} of {options.trials} identical. Killed in: {dict(stages)}")
    sys.exit(identical != options.trials)


if __name__ == "__main__":
    main()
