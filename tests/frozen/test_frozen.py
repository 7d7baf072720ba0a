"""Runs that a release stored, and the values that they gave then. freeze.py made them."""

import io
import json
import signal
import subprocess
import sys
from contextlib import nullcontext

import healpy as hp
import numpy as np
import pandas as pd
import pytest
from kills import checksums

from hpcsim.api import UserError, open_run, plan
from hpcsim.engine.training.model import read_model
from hpcsim.studies import existing_run

FINISHED = ["bmode-maps", "bmode-seeds", "bmode-mask", "global21-robust", "global21-paper"]
STOPPED = ["bmode-stopped-simulating", "bmode-stopped-training"]
WORK = ["sims.zarr", "reduced.zarr"]


def chunks(folder):
    return {name: digest for name, digest in checksums(folder, WORK).items() if "/c." in name}


def assert_close(found, expected, tolerance):
    expected = np.array(expected, float)
    np.testing.assert_allclose(found, expected, tolerance, tolerance * np.median(abs(expected)))


def assert_has_its_arrays(run, expected, tolerance):
    """The inputs of the first release's robust are kept, but no longer made."""
    for name, values in expected["arrays"].items():
        store, group, key = name.split("/")
        if tolerance and key in ("spectra", "summary", "checks"):
            continue
        flat = getattr(run, store)(group)[key].values.ravel()
        assert_close(flat[:: -(-len(flat) // 40)], values, tolerance)


def assert_gives_its_result(hpcsim, folder, expected, tolerance):
    out = folder.parent
    if "export" in expected:
        hpcsim("export", folder, "--realization", 1, "--out", out / "maps")
        for name, values in expected["export"].items():
            assert_close(hp.read_map(out / "maps" / name, (1, 2))[:, ::700], values, tolerance)
        refusal = hpcsim(
            "apply", folder, *out.glob("maps/*.fits"), "--out", out / "result", check=False
        ).stderr
        assert f"hpcsim run {folder}/job.toml --out {folder} --redo" in refusal
    elif "apply" not in expected:  # test_frozen_21cm.py has the others
        assert (
            "gives no posterior"
            in hpcsim("apply", folder, folder / "job.toml", "--out", out / "r", check=False).stderr
        )


@pytest.mark.parametrize("name", FINISHED)
def test_a_stored_run_gives_its_values_without_a_write_and_after_its_migration(
    hpcsim, thawed, retrained, name
):
    folder, expected = thawed(name)
    before, work = checksums(folder, ["."]), chunks(folder)
    status = hpcsim("status", folder).stdout
    assert all(f"{stage:9}done" in status for stage in ("simulate", "reduce", "train"))
    assert_has_its_arrays(open_run(folder), expected, 0)
    assert_gives_its_result(hpcsim, folder, expected, 1e-4)
    assert checksums(folder, ["."]) == before

    assert "damaged" not in hpcsim("verify", folder).stdout
    assert json.loads((folder / "provenance.json").read_text())["format_version"] == 2
    assert_has_its_arrays(open_run(folder), expected, 0)
    if name == "bmode-mask":  # whose mask meant something else, so that training again starts afresh
        with pytest.raises(UserError, match="discards all its work, since its mask"):
            open_run(folder).model()
        assert "Add --redo" in hpcsim("report", folder / "job.toml", "--out", folder, check=False).stderr
        assert chunks(folder) == work
        return
    if name.startswith("bmode"):
        assert (
            checksums(folder, ["models"])["models/robust.safetensors"] == before["models/robust.safetensors"]
        )
        paper = read_model(folder / "models/paper.safetensors").state
        assert "train: robust, on" in retrained(folder)
        np.testing.assert_equal(read_model(folder / "models/paper.safetensors").state, paper)
        run = open_run(folder)
        found = run.apply_files(run.export(folder.parent / "with-e", 1))
        assert_close(found.cl_ilc, expected["apply"]["cl_ilc"], 1e-3)
        assert work.items() <= chunks(folder).items()
    else:
        assert hpcsim("run", folder / "job.toml", "--out", folder).stdout.count("already done") == 3
        assert chunks(folder) == work
    assert_has_its_arrays(open_run(folder), expected, 1e-4)
    old = pd.read_csv(io.StringIO(expected["metrics"]))
    old = old[old.estimator.str.contains("paper|ilc")]
    both = old.merge(open_run(folder).metrics, "left", on=list(old.columns[:-1]))
    np.testing.assert_allclose(both.value_y, both.value_x, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.usefixtures("one_core")
@pytest.mark.parametrize("name", FINISHED)
def test_every_chunk_of_a_stored_run_can_be_made_again(thawed, name):
    """This pins the streams, the family of Galaxies and the ILCs."""
    folder, expected = thawed(name)
    run = existing_run(folder)
    for store in (run.sims, run.reduced):
        for chunk in store.chunks():
            is_retired = name == "bmode-mask" and store is run.reduced
            with pytest.raises(UserError, match="method which is gone") if is_retired else nullcontext():
                store.make(chunk)  # which compares with what is stored, and keeps that
    assert_has_its_arrays(open_run(folder), expected, 1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("name", STOPPED)
def test_a_stopped_run_finishes_as_it_would_have(hpcsim, thawed, name):
    folder, expected = thawed(name)
    kept = chunks(folder)
    assert "killed" in hpcsim("status", folder).stdout
    command = ["run", folder / "job.toml", "--out", folder, "--ranks", 1]
    if name.endswith("training"):  # its checkpoint is of the first release's robust
        assert "This affects models/robust. Add --redo" in hpcsim(*command, check=False).stderr
        command += ["--redo", "--set", "training.robust.epochs=1"]
    hpcsim(*command)
    changed = [key for key, _ in kept.items() - chunks(folder).items()]
    assert kept and len(changed) <= 1  # the chunk that was under way
    assert_has_its_arrays(run := open_run(folder), expected, 2e-3)
    assert_close(
        run.apply_files(run.export(folder.parent / "maps", 1)).cl_ilc, expected["apply"]["cl_ilc"], 0.01
    )


KILL_AT_WRITE = """
import os, signal, sys
from pathlib import Path
from hpcsim.studies import existing_run
run, left = existing_run(Path(sys.argv[1])), [int(sys.argv[2])]
def count(event, arguments):
    if event in ("os.rename", "os.remove"):
        left[0] -= 1
        left[0] or os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(count)
with run.claimed():
    pass
"""


@pytest.mark.slow
def test_a_migration_survives_a_kill_at_each_write_and_keeps_a_users_files(hpcsim, thawed):
    folder, expected = thawed("global21-robust")
    figures = set(folder.glob("report/*.png"))
    (folder / "report/mine.png").write_bytes(b"a figure of my own")
    for write in range(1, 20):
        done = subprocess.run([sys.executable, "-c", KILL_AT_WRITE, folder, str(write)])
        assert_has_its_arrays(open_run(folder), expected, 0)
        if done.returncode != -signal.SIGKILL:
            break
    assert write > 2 and done.returncode == 0
    hpcsim("simulate", folder / "job.toml", "--out", folder, "--set", "evaluation.moves=2")
    assert figures and [path.name for path in folder.glob("report/*")] == ["mine.png"]


def test_a_stored_run_opens_although_its_table_is_now_read_by_other_rules(thawed):
    """Format 1 passed over unknown columns, over a title with numbers, and over a row with the word total."""
    folder, expected = thawed("bmode-seeds")
    table = next(folder.glob("inputs/*/channels.csv"))
    header, *rows = table.read_text().split()
    lines = [
        "My mission, 2024, 9, v2",
        f"{header},hits,notes",
        *(f"{row},30," for row in rows),
        "600,5,90,30,total",
    ]
    table.write_text("\n".join(lines))
    run = open_run(folder)
    assert_has_its_arrays(run, expected, 0)
    assert len(run.export(folder.parent / "maps", 1)) == len(rows)


def test_verify_names_a_damaged_model(hpcsim, thawed):
    folder = thawed("global21-robust")[0]
    (model := next(folder.glob("models/*"))).write_bytes(b"cut")
    assert (
        f"{model.name} is damaged. hpcsim run trains it again" in hpcsim("verify", folder, check=False).stderr
    )


def test_another_programs_provenance_is_not_taken_for_a_runs(hpcsim, tmp_path):
    (tmp_path / "provenance.json").write_text('{"format_version": "1.0"}')
    assert "is no hpcsim run" in hpcsim("run", "bmode-quick", "--out", tmp_path, check=False).stderr


def test_a_stored_runs_job_is_todays_when_it_is_run_again(thawed):
    folder = thawed("bmode-seeds")[0]
    assert "scored.zarr" in plan(open_run(folder).job, trial=False).stores
    table = next(folder.glob("inputs/*/channels.csv"))
    header, *rows = table.read_text().split()
    table.write_text("\n".join([f"{header},ell_knee,alpha_knee", *(f"{row},30,2" for row in rows)]))
    with pytest.raises(UserError, match="discards all its work"):
        open_run(folder).model()
