"""Runs of format 2, and the values that they gave then. freeze.py made them."""

import io
import shlex
import shutil
from contextlib import nullcontext

import healpy as hp
import numpy as np
import pandas as pd
import pytest
from kills import checksums

from hpcsim import api
from hpcsim.bmode.inference.likelihood.cleaned import Likelihood
from hpcsim.bmode.inference.spectra.cleaned import CleanedSky
from hpcsim.engine.training.model import read_lone_model
from hpcsim.studies import existing_run

BMODE = ["bmode-maps", "bmode-seeds", "bmode-cut"]
FINISHED = [*BMODE, "global21-robust", "global21-paper", "global21-drift"]
STORES = ["sims.zarr", "reduced.zarr", "scored.zarr"]


def assert_close(found, expected, tolerance):
    expected = np.array(expected, float)
    np.testing.assert_allclose(found, expected, tolerance, tolerance * np.nanmedian(abs(expected)))


def assert_has_its_arrays(folder, expected, stores=("sims", "reduced", "scored")):
    run, groups = api.open_run(folder), {}
    for name, values in expected["arrays"].items():
        store, group, key = name.split("/")
        if store in stores:
            if (store, group) not in groups:
                groups[store, group] = getattr(run, store)(group)
            flat = groups[store, group][key].values.ravel()
            np.testing.assert_array_equal(flat[:: -(-len(flat) // 40)], values)


def chunks(folder):
    return {name: digest for name, digest in checksums(folder, STORES).items() if "/c." in name}


@pytest.mark.parametrize("name", FINISHED)
def test_a_run_opens_whole_without_a_write_and_verify_changes_no_value(thawed, name):
    folder, expected = thawed(name, 2)
    before, work = checksums(folder, ["."]), chunks(folder)
    weights = {path: read_lone_model(path).state for path in folder.glob("models/*")}
    assert all(f"{stage:9}done" in api.status(folder) for stage in ("simulate", "reduce", "train"))
    assert_has_its_arrays(folder, expected)
    if (folder / "report").exists():
        assert api.open_run(folder).metrics.equals(pd.read_csv(io.StringIO(expected["metrics"])))
    assert checksums(folder, ["."]) == before
    api.verify(folder)
    assert chunks(folder) == work and api.open_run(folder)
    np.testing.assert_equal({path: read_lone_model(path).state for path in weights}, weights)


@pytest.mark.slow
@pytest.mark.parametrize("name", BMODE)
def test_a_run_exports_its_maps_and_its_model_opens_but_is_not_applied(thawed, tmp_path, name):
    folder, expected = thawed(name, 2)
    files = api.export(folder, tmp_path / "maps", 1)
    assert {file.name for file in files} == set(expected["export"])
    for file in files:
        both = hp.read_map(file, (1, 2))
        assert_close(both[:, :: both.shape[1] // 5], expected["export"][file.name], 1e-4)
    for applied in (api.open_run(folder), api.open_model(folder / "models/robust.safetensors")):
        with pytest.raises(api.UserError, match=r"earlier method.*: hpcsim run "):
            applied.apply_files(files)


def retrained(hpcsim, source, files):
    """By the command that `apply` names."""
    refusal = hpcsim("apply", source, *files, "--out", source.parent / "none", check=False).stderr
    command = shlex.split(refusal.partition(": hpcsim ")[2])
    hpcsim(*command, "--ranks", 1, *["--set", "evaluation.realizations=10"] * source.is_file())
    return api.open_run(command[command.index("--out") + 1])


@pytest.mark.slow
def test_a_run_is_trained_again_and_keeps_its_simulations(hpcsim, thawed, tmp_path):
    folder, expected = thawed("bmode-seeds", 2)
    files, work = api.export(folder, tmp_path / "maps", 1), chunks(folder)
    found = retrained(hpcsim, folder, files).apply_files(files)
    assert_close(found.cl_ilc, expected["apply"]["cl_ilc"], 1e-3)
    kept = {name: digest for name, digest in work.items() if "/robust/" not in name and "scored" not in name}
    assert kept.items() <= chunks(folder).items()


@pytest.mark.slow
def test_a_model_file_alone_is_trained_again_for_its_footprint_and_hits(hpcsim, thawed, tmp_path):
    folder, expected = thawed("bmode-cut", 2)
    files, old = api.export(folder, tmp_path / "maps", 1), api.open_run(folder).reduced().load()
    model = (folder / "models/robust.safetensors").move(tmp_path / "shared.safetensors")
    shutil.rmtree(folder)
    run = retrained(hpcsim, model, files)
    assert_close(run.reduced().cl_ilc, old.cl_ilc, 1e-3)
    assert_close(run.apply_files(files).cl_ilc, expected["apply"]["cl_ilc"], 1e-3)
    with pytest.raises(api.UserError, match="experiment stands for"):
        api.load_job(model, {"mask.sky_fraction": 0.5})


@pytest.mark.parametrize("name", BMODE)
def test_a_likelihood_file_gives_its_values(thawed, name):
    folder, expected = thawed(name, 2)
    sky = CleanedSky.read(folder / "result/likelihood.safetensors")
    for cl, value in expected["likelihood"]:
        assert Likelihood(sky)(np.full(sky.scales.lmax - 1, cl)) == pytest.approx(value, rel=1e-6)


@pytest.mark.slow
@pytest.mark.usefixtures("one_core")
@pytest.mark.parametrize("name", FINISHED)
def test_the_simulations_and_their_reduction_can_be_made_again(thawed, name):
    folder = thawed(name, 2)[0]
    run, work = existing_run(folder), chunks(folder)
    for store in (run.sims, run.reduced):
        for chunk in store.chunks():
            is_retired = name in BMODE and chunk[0] == "robust"
            with pytest.raises(api.UserError, match="method which is gone") if is_retired else nullcontext():
                store.make(chunk)  # which compares with what is stored, and keeps that
    assert chunks(folder) == work


@pytest.mark.slow
def test_a_stopped_run_finishes_as_it_would_have(thawed):
    folder, expected = thawed("bmode-stopped-training", 2)
    assert "killed" in api.status(folder)
    with pytest.raises(api.UserError, match=r"affects reduced.zarr/robust, models/robust. Add --redo"):
        api.run_job(folder / "job.toml", folder, ranks=1)
    run = api.run_job(folder / "job.toml", folder, ranks=1, redo=True)
    assert_has_its_arrays(folder, expected, ("sims",))
    old = pd.read_csv(io.StringIO(expected["metrics"]))
    old = old[old.estimator.str.contains("paper|ilc")]
    both = old.merge(run.metrics, "left", on=list(old.columns[:-1]))
    np.testing.assert_allclose(both.value_y, both.value_x, rtol=1e-3)
    assert_close(
        run.apply_files(run.export(folder.parent / "maps", 1)).cl_ilc, expected["apply"]["cl_ilc"], 1e-3
    )
