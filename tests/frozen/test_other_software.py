"""A stored run meets another CAMB, another numpy, or another run's model."""

import shutil

import numpy as np
import pytest
from kills import checksums

from hpcsim import api
from hpcsim.engine.files import read_json
from hpcsim.engine.streams import distributions
from hpcsim.studies import existing_run


def test_a_lost_theory_comes_from_another_group_and_never_from_another_camb(thawed):
    """Format 1 was frozen with CAMB 2.0.5."""
    folder = thawed("bmode-seeds")[0]
    before = checksums(folder, ["sims.zarr"])
    (folder / "sims.zarr/train/theory/c.0.0").unlink()
    api.verify(folder)
    name = "sims.zarr/train/theory/c.0.0"
    assert checksums(folder, ["sims.zarr"])[name] == before[name]
    for path in [*folder.glob("sims.zarr/*/theory/c.0.0"), *folder.glob("models/*")]:
        path.unlink()
    for _ in range(2):
        with pytest.raises(api.UserError, match="comes out different when made again: theory"):
            api.verify(folder)


def test_a_lost_theory_comes_from_the_model_file(thawed):
    folder = thawed("bmode-seeds")[0]
    api.verify(folder)
    before = checksums(folder)
    for path in folder.glob("sims.zarr/*/theory/c.0.0"):
        path.unlink()
    api.verify(folder)
    assert checksums(folder) == before


class OtherNumpy(np.random.Generator):
    def normal(self, *arguments, **options):
        self.random()
        return super().normal(*arguments, **options)


def test_numpy_draws_as_it_did_for_stream_version_1():
    assert distributions.changed({}) == []


def test_a_run_opens_with_another_numpy_but_draws_no_sky(thawed, monkeypatch, tmp_path):
    folder = thawed("bmode-seeds", 2)[0]
    monkeypatch.setattr(np.random, "Generator", OtherNumpy)
    assert api.open_run(folder).reduced().cl_ilc.notnull().all()
    (folder / "reduced.zarr/train/cl_ilc/c.0.0").unlink()
    for work in (lambda: api.verify(folder), lambda: api.export(folder, tmp_path / "maps")):
        with pytest.raises(api.UserError, match=r"other numbers in Generator\.normal"):
            work()


def test_new_software_must_make_what_is_there_before_it_carries_on(thawed, monkeypatch):
    folder = thawed("global21-paper", 2)[0]
    run = existing_run(folder)
    (folder / "records/sims/train/realization-0.chunk").unlink()  # as if it had never been made
    simulate = type(run.study).simulate
    with monkeypatch.context() as patch:
        patch.setattr(type(run.study), "simulate", lambda *a: {k: 1.001 * v for k, v in simulate(*a).items()})
        with pytest.raises(api.UserError, match="comes out different"):
            api.verify(folder)
    api.verify(folder)
    assert read_json(folder / "provenance.json")["software"]["simulate"][-1]["numba"]


@pytest.mark.parametrize("sealed", [False, True])
@pytest.mark.parametrize("other", ["bmode-maps/models/robust", "bmode-seeds/models/paper"])
def test_another_runs_model_is_refused(thawed, tmp_path, other, sealed):
    folder, _ = thawed("bmode-seeds", 2)[0], thawed("bmode-maps", 2)
    if sealed:
        existing_run(folder).complete_models()
    shutil.copy(tmp_path / f"{other}.safetensors", folder / "models/robust.safetensors")
    before = checksums(folder, ["models"])
    for work in (
        lambda: api.verify(folder),
        lambda: api.apply(folder, ["map.fits"], tmp_path / "result"),
        lambda: api.open_run(folder),
    ):
        with pytest.raises(api.UserError, match=r"robust\.safetensors is another run's model"):
            work()
    assert checksums(folder, ["models"]) == before


def test_no_stage_takes_another_model_for_its_own(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "run")
    shutil.copy(folder / "models/paper.safetensors", folder / "models/robust.safetensors")
    for stages in (["report"], ["simulate", "reduce", "train", "report"]):
        with pytest.raises(api.UserError, match=r"robust\.safetensors is another run's model"):
            api.run_stages(folder / "job.toml", folder, stages)
