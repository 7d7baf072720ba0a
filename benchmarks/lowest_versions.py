"""Check that the lowest versions which pyproject.toml allows install, build Horovod and run the quick jobs.

    python benchmarks/lowest_versions.py NEW_VENV --python /usr/bin/python3

Each direct dependency is pinned at its floor. Theirs are the newest that fit, as a user would get them.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

PROJECT = Path(__file__).resolve().parent.parent


def floors() -> list[str]:
    requirements = tomllib.loads((PROJECT / "pyproject.toml").read_text())["project"]["dependencies"]
    if unbounded := [requirement for requirement in requirements if ">=" not in requirement]:
        sys.exit(f"These have no floor: {', '.join(unbounded)}")
    return [requirement.replace(">=", "==") for requirement in requirements]


def call(*command: str | Path, expected: int = 0) -> None:
    print("+", *command, flush=True)
    if (status := subprocess.run(command).returncode) != expected:
        sys.exit(f"That command ended with status {status}, not {expected}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("venv", type=Path, help="is made, or brought to the floors, and is kept")
    parser.add_argument("--python", default=sys.executable)
    arguments = parser.parse_args()
    programs = arguments.venv.resolve() / "bin"
    call(arguments.python, "-m", "venv", arguments.venv)
    call(programs / "pip", "install", "--quiet", *floors(), "--editable", PROJECT)
    folder = tempfile.mkdtemp()  # it stays after a failure, for its logs
    os.environ["HPCSIM_CACHE"] = f"{folder}/cache"  # what other versions computed would prove nothing
    call(programs / "hpcsim", "--help")
    call(programs / "hpcsim", "run", expected=2)  # an old typer with a new click misses missing arguments
    call(programs / "hpcsim", "build-horovod")
    call(programs / "hpcsim", "doctor")
    for job in ("bmode-quick", "global21-quick"):
        call(programs / "hpcsim", "run", job, "--out", f"{folder}/{job}", "--ranks", "2")
    shutil.rmtree(folder)
    print("The lowest versions work.")


if __name__ == "__main__":
    main()
