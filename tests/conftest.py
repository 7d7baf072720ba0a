import fcntl
import gc
import io
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tarfile
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path

import pytest
from astropy.utils.data import conf as astropy_data
from hypothesis import settings
from kills import JOB

from hpcsim.cli.main import main
from hpcsim.engine.training.threads import one_thread

READERS = {"status", "verify", "apply", "export"}
STAGE_VERBS = {"run", "simulate", "reduce", "train", "report"}
SLOW = tuple(Path(__file__).with_name("slow.txt").read_text().split())  # starts of test ids

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")
astropy_data.allow_internet = False  # healpy and pysm3 download through astropy


@pytest.fixture(scope="session")
def common(tmp_path_factory):
    """A folder that all of pytest's processes share."""
    own = tmp_path_factory.getbasetemp()
    return own.parent if os.environ.get("PYTEST_XDIST_WORKER") else own


def once(folder, make):
    """The first process to ask fills the folder, and the others wait for it."""
    folder.mkdir(exist_ok=True)
    with (folder / "made").open("a") as mark:
        fcntl.flock(mark, fcntl.LOCK_EX)
        if not (folder / "made").read_text():
            make(folder)
            mark.write("yes")
    return folder


@pytest.fixture(scope="session", autouse=True)
def private_environment(common):
    """A cache of the tests' own, and templates from disk or not at all."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HPCSIM_CACHE", str(common / "cache"))
        outside = os.environ.get("HPCSIM_TEST_DATA")
        templates = Path(outside, "pysm").resolve() if outside else common / "no-templates"
        templates.mkdir(exist_ok=True)
        patch.setenv("PYSM_LOCAL_DATA", str(templates))
        yield


@pytest.fixture(scope="module")
def one_core():
    """Small matrices are slower on several threads."""
    with one_thread():
        yield


@pytest.fixture(scope="session")
def data():
    if not os.environ.get("HPCSIM_TEST_DATA"):
        pytest.skip("HPCSIM_TEST_DATA is unset")
    return Path(os.environ["HPCSIM_TEST_DATA"]).resolve()


def in_this_process(arguments):
    """The command's own `main`, which is spared the seconds of its imports."""
    out, err, status = io.StringIO(), io.StringIO(), 0
    handlers = {
        number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
    }
    with pytest.MonkeyPatch.context() as patch, redirect_stdout(out), redirect_stderr(err):
        patch.setattr(sys, "argv", ["hpcsim", *arguments])
        try:
            main()
        except SystemExit as stop:
            status = stop.code or 0
        finally:
            gc.unfreeze()
            for number, handler in handlers.items():
                signal.signal(number, handler)
    if isinstance(status, str):  # as the interpreter ends
        err.write(f"{status}\n")
        status = 1
    return subprocess.CompletedProcess(arguments, status, out.getvalue(), err.getvalue())


@pytest.fixture(scope="session")
def hpcsim():
    """Run the real command. With check=False, a failure must still come without a traceback.

    It gets a process of its own to work on a stage, to import a user's code, and with `env`, `cwd` or `timeout`.
    """
    path = os.environ.get("PYTHONPATH")

    def call(*arguments, check=True, env=None, **options):
        arguments = list(map(str, arguments))
        imports_code = "--code" in arguments or os.environ.get("PYTHONPATH") != path
        is_light = arguments[0] in READERS or (arguments[0] in STAGE_VERBS and not check)
        if is_light and not (env or options or imports_code):
            done = in_this_process(arguments)
        else:
            done = subprocess.run(
                [sys.executable, "-m", "hpcsim", *arguments],
                capture_output=True,
                text=True,
                env=os.environ | (env or {}),
                **{"timeout": 600} | options,
            )
        assert "Traceback" not in done.stderr, done.stderr
        assert done.returncode == 0 or not check, done.stdout + done.stderr
        return done

    return call


def needs_a_run(item):
    """Through a fixture that starts the command, or a cluster."""
    fixtures = item._fixtureinfo.name2fixturedefs
    return bool({"slurm", "small_disk"} & set(fixtures)) or any(
        "hpcsim" in definitions[-1].argnames for definitions in fixtures.values()
    )


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """One process takes a whole file, or all the files that share the quick job, so that each run is made once."""
    sharing = {item.path for item in items if "quick" in item.fixturenames}
    for item in items:
        group = "quick" if item.path in sharing else f"{item.path.parent.name}-{item.path.stem}"
        item.add_marker(pytest.mark.xdist_group(group))
        if needs_a_run(item) or item.nodeid.startswith(SLOW):
            item.add_marker(pytest.mark.slow)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and os.environ.get("CI") and not item.get_closest_marker("gpu"):
        report.outcome, report.longrepr = "failed", f"In CI only GPU tests may skip: {report.longrepr}"
    return report


@pytest.fixture(scope="session")
def unbroken(hpcsim, common):
    """A finished run of the short job on two ranks. Tests read it, or work on a `copy`."""
    return (
        once(common / "unbroken", lambda here: hpcsim("run", JOB, "--out", here / "run", "--ranks", 2))
        / "run"
    )


@pytest.fixture
def copy(unbroken, tmp_path):
    """A copy of the finished run, without the stages from `before` on."""

    def make(before=None):
        folder = shutil.copytree(unbroken, tmp_path / "copy")
        made = [("reduced.zarr", "records/reduced"), ("models", "records/models"), ("report",)]
        for names in made[["reduce", "train", "report", None].index(before) :]:
            for name in names:
                shutil.rmtree(folder / name)
        return folder

    return make


@pytest.fixture
def small_disk(tmp_path):
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=100m", "none", tmp_path], capture_output=True
    ).returncode:
        pytest.skip("mounting a small disk needs root")
    yield tmp_path
    subprocess.run(["umount", tmp_path], check=True)


def thaw(folder, name, version=1):
    """A run of a released format, and the values that it gave."""
    archives = Path(__file__).parent / f"frozen/format-{version}"
    with tarfile.open(archives / f"{name}.tar.xz") as archive:
        archive.extractall(folder)
    return folder / name, json.loads((archives / f"{name}.json").read_text())


@pytest.fixture
def thawed(tmp_path):
    return partial(thaw, tmp_path)


def retrain(hpcsim, folder):
    """Give a run of the first release today's robust, by the command that `apply` names."""
    refusal = hpcsim("apply", folder, "map.fits", "--out", folder.parent / "none", check=False).stderr
    return hpcsim(*shlex.split(refusal.partition(": hpcsim ")[2]), "--ranks", 1).stdout


@pytest.fixture(scope="session")
def retrained(hpcsim):
    return partial(retrain, hpcsim)


@pytest.fixture(scope="session")
def tiny(hpcsim, common):
    """The smallest finished B-mode run that can be applied. Tests only read it."""
    return once(common / "tiny", lambda here: retrain(hpcsim, thaw(here, "bmode-seeds")[0])) / "bmode-seeds"
