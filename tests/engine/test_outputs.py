"""Folders of results under kills, full disks and second commands."""

import os
import resource
import signal
import subprocess
import sys
from itertools import count

import pytest
from processes import wait_for

from hpcsim.engine.errors import UserError
from hpcsim.engine.runs.outputs import delivering

OLD, NEW = {"a": "old a", "b": "old b"}, {"b": "new b", "c": "new c"}


def deliver(folder, files, *, redo=False, kind="result"):
    with delivering(folder, kind, request=str(sorted(files)), redo=redo) as staged:
        for name, text in files.items():
            (staged / name).write_text(text)


def shown(folder):
    return {path.name: path.read_bytes().decode("latin-1") for path in folder.glob("[!.]*") if path.exists()}


def dies_at_call(number, stop, work):
    """Whether a child that is stopped before its nth change to the disk was stopped at all."""
    if (child := os.fork()) == 0:
        calls = count(1)

        def hook(event, _):
            if (event == "open" or event.startswith("os.")) and event != "os.kill" and next(calls) == number:
                stop()

        sys.addaudithook(hook)
        try:
            work()
            os._exit(next(calls) > number)
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] != 0


@pytest.mark.parametrize(
    "stop", [lambda: os.kill(os.getpid(), signal.SIGKILL), sys.exit], ids=["kill", "ctrl-c"]
)
@pytest.mark.parametrize("old", [{}, OLD], ids=["first", "redo"])
def test_a_stop_at_any_call_leaves_the_old_or_the_new_and_the_repeat_works(tmp_path, old, stop):
    notes, seen = {"notes": "mine"} if old else {}, []
    for number in count(1):
        folder = tmp_path / str(number)
        if old:
            deliver(folder, old)
            (folder / "notes").write_text("mine")
        if not dies_at_call(number, stop, lambda folder=folder: deliver(folder, NEW, redo=bool(old))):
            break
        seen.append([old | notes, NEW | notes].index(shown(folder)))
        deliver(folder, NEW, redo=bool(old))
        assert shown(folder) == NEW | notes and not any(
            p.is_symlink() or p.is_dir() for p in folder.iterdir()
        )
    assert set(seen) == {0, 1} and seen == sorted(seen)


def test_only_redo_replaces_a_result_and_only_one_of_its_own_kind(tmp_path):
    deliver(tmp_path, OLD)
    for other in (NEW, OLD | {"a": "other data"}):
        with pytest.raises(UserError, match="Add --redo"):
            deliver(tmp_path, other)
    with pytest.raises(UserError, match="no hpcsim export"):
        deliver(tmp_path, NEW, redo=True, kind="export")
    assert shown(tmp_path) == OLD
    (tmp_path / "c").write_text("mine")
    deliver(tmp_path, NEW, redo=True)
    assert shown(tmp_path) == NEW | {"kept-1-c": "mine"}


def test_a_result_of_the_first_release_is_known_by_its_listing(tmp_path):
    (tmp_path / "a").write_text("old a")
    (tmp_path / ".hpcsim-result").write_text('["a", "../outside"]')
    deliver(tmp_path, NEW, redo=True)
    assert shown(tmp_path) == NEW


@pytest.fixture(scope="module")
def commands(hpcsim, tiny, tmp_path_factory):
    """For each verb, the arguments of two commands with different results."""
    folder, found = tmp_path_factory.mktemp("maps"), {"export": [], "apply": []}
    for sky in (1, 2):
        found["export"].append(["export", tiny, "--realization", sky, "--nside", 32])
        hpcsim(*found["export"][-1], "--out", folder / str(sky))
        found["apply"].append(["apply", tiny, *folder.glob(f"{sky}/*.fits")])
    return found


@pytest.mark.parametrize("verb", ["apply", "export"])
def test_a_full_disk_keeps_the_old_result_and_the_repeat_works(hpcsim, commands, small_disk, verb):
    (first, second), out = commands[verb], small_disk / "out"

    def fails_on_a_full_disk(*arguments):
        before = shown(out)
        with (small_disk / "ballast").open("wb") as file:
            os.posix_fallocate(
                file.fileno(), 0, (s := os.statvfs(small_disk)).f_bavail * s.f_frsize - 150_000
            )
        assert "The disk is full" in hpcsim(*arguments, "--out", out, check=False).stderr
        assert shown(out) == before
        (small_disk / "ballast").unlink()
        hpcsim(*arguments, "--out", out)
        assert len(shown(out)) > 5 and shown(out) != before

    fails_on_a_full_disk(*first)
    fails_on_a_full_disk(*second, "--redo")


def test_a_limit_on_file_size_is_named(hpcsim, commands, tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    done = hpcsim(*commands["apply"][0], "--out", tmp_path / "out", preexec_fn=limit, check=False)
    assert done.returncode == 1 and "ulimit -f" in done.stderr and not (tmp_path / "out").exists()


def test_of_two_commands_into_one_folder_one_is_refused(hpcsim, commands, tmp_path):
    first, second = commands["apply"]
    process = subprocess.Popen([sys.executable, "-m", "hpcsim", *first, "--out", tmp_path])
    wait_for(lambda: any(tmp_path.rglob("new")), 60)
    process.send_signal(signal.SIGSTOP)
    refused = hpcsim(*second, "--out", tmp_path, "--redo", check=False)
    process.send_signal(signal.SIGCONT)
    assert process.wait() == 0 and f"in use by process {process.pid}" in refused.stderr
    assert str(first[-1]) in (tmp_path / "result.json").read_text()
