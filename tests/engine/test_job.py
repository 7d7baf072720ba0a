import re
from pathlib import Path

import healpy as hp
import numpy as np
import pytest

from hpcsim.engine.errors import UserError
from hpcsim.engine.files import shipped
from hpcsim.studies import new_run


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("simulation.realisations=5", "Did you mean simulation.realizations?"),
        ("max_epochs=5", "Did you mean training.max_epochs?"),
        ("simulation.storage=map", "simulation.storage = 'map': it should be 'maps' or 'seeds'"),
        (
            "simulation.realizations=-3",
            "simulation.realizations = -3: it should be greater than or equal to 20",
        ),
        ("simulation.realizations=true", "it should be a valid integer"),
        ("sky.lmax=48", "the limit is 47"),
        ("sky={nside=64, lmax=191, beam_fwhm_deg=1}", "the limit is 160"),
        ("sky={nside=64, lmax=128}", "erases lmax = 128"),
        ("sky.lensing=nan", "finite"),
        ("evaluation.foregrounds=[d1s9]", "PySM presets as in d1s1a2"),
        ("evaluation.foregrounds=[d1c1]", "PySM presets as in d1s1a2"),
        ("evaluation.r=[0.5]", "less than or equal to 0.1"),
        ("simulation.foreground=d1s1a2", "by heart"),
        ("mask.file=nowhere.fits", "there is no file"),
        ("study=bmodes", "Did you mean bmode?"),
        ("seed", "is not KEY=VALUE"),
        ("seed.x=1", "seed is a value"),
    ],
)
def test_a_mistake_names_its_key_and_what_is_allowed(assignment, message):
    with pytest.raises(UserError, match=re.escape(message)):
        new_run("bmode-quick", Path(), [assignment])


def test_an_unknown_job_gets_a_suggestion():
    with pytest.raises(UserError, match="Did you mean bmode-quick"):
        new_run("bmode-quik", Path())


def test_values_survive_the_loss_of_their_quotes():
    job = new_run(
        "bmode-quick", Path(), ["evaluation.foregrounds=[D1S1A2, synthetic]", "simulation.storage=seeds"]
    ).job
    assert (job.evaluation.foregrounds, job.simulation.storage) == (["d1s1a2", "synthetic"], "seeds")


def test_a_job_saved_on_windows_is_read(tmp_path):
    (tmp_path / "job.toml").write_bytes(b'\xef\xbb\xbfstudy = "bmode"\r\nseed = 4\r\n')
    assert new_run(str(tmp_path / "job.toml"), Path()).job.seed == 4


@pytest.mark.parametrize("path", sorted(shipped("jobs").glob("*.toml")), ids=lambda path: path.stem)
def test_every_ready_job_is_stored_as_it_was_read(path, tmp_path):
    run = new_run(path.stem, tmp_path)
    run.adopt(redo=False)
    assert new_run(str(tmp_path / "job.toml"), tmp_path).job == run.job


@pytest.mark.parametrize(
    ("assignment", "stale"),
    [
        ("training.paper.learning_rate=0.01", "models/paper"),
        ("sky.pysm_nside=128", ""),
        ("training.seed=3", "models/robust models/paper"),
        ("ilc.methods=[harmonic]", "reduced.zarr/evaluation"),
        ("evaluation.realizations=7", "sims.zarr/evaluation reduced.zarr/evaluation"),
        ("simulation.realizations=700", "sims.zarr/train reduced.zarr/train models/robust models/paper"),
        ("mask.sky_fraction=0.7", "reduced.zarr/train reduced.zarr/evaluation models/robust models/paper"),
    ],
)
def test_a_setting_makes_stale_only_what_depends_on_it(assignment, stale, tmp_path):
    new_run("bmode-quick", tmp_path).adopt(redo=False)
    products = new_run("bmode-quick", tmp_path, [assignment]).products
    assert [name for name, product in products.items() if product.is_stale] == stale.split()


def test_a_renamed_file_makes_nothing_stale(tmp_path):
    for name in ("a.fits", "b.fits"):
        hp.write_map(tmp_path / name, np.ones(3072))
    new_run("bmode-quick", tmp_path / "run", [f"mask.file={tmp_path / 'a.fits'}"]).adopt(redo=False)
    renamed = new_run("bmode-quick", tmp_path / "run", [f"mask.file={tmp_path / 'b.fits'}"])
    assert not any(product.is_stale for product in renamed.products.values())


def test_a_run_depends_on_the_content_of_a_file_and_keeps_a_copy(tmp_path):
    table = tmp_path / "mine.csv"
    text = (shipped("bmode") / "missions" / "echo.csv").read_text()
    table.write_text(text)
    new_run("bmode-quick", tmp_path / "run", [f"instrument.file={table}"]).adopt(redo=False)
    table.write_text(text.replace("16.5", "20"))
    changed = new_run("bmode-quick", tmp_path / "run", [f"instrument.file={table}"])
    assert all(product.is_stale for product in changed.products.values())
    table.unlink()
    kept = new_run(str(tmp_path / "run" / "job.toml"), tmp_path / "run")
    assert not any(product.is_stale for product in kept.products.values())
