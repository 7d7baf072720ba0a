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
        ("simulation.realizations=100.5", "= 100.5: it should be a valid integer"),
        ("seed=1e30", "it should be a valid integer"),
        ("seed='4'", "with no quotes"),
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
        ("training.seed=3", "models/robust models/paper scored.zarr/evaluation"),
        ("ilc.methods=[harmonic]", "reduced.zarr/evaluation"),
        ("priors.tau_sigma=0.002", "scored.zarr/evaluation scored.zarr/needlet-evaluation"),
        ("errors.noise=0.1", "reduced.zarr/robust models/robust scored.zarr/evaluation"),
        (
            "evaluation.realizations=7",
            "sims.zarr/evaluation reduced.zarr/evaluation scored.zarr/evaluation scored.zarr/needlet-evaluation",
        ),
        (
            "simulation.realizations=700",
            "sims.zarr/train reduced.zarr/train reduced.zarr/robust models/robust models/paper scored.zarr/evaluation",
        ),
        (  # the skies of a footprint reach beyond lmax
            "mask.sky_fraction=0.7",
            "sims.zarr/train sims.zarr/evaluation reduced.zarr/train reduced.zarr/evaluation reduced.zarr/robust "
            "models/robust models/paper scored.zarr/evaluation scored.zarr/needlet-evaluation "
            "scored.zarr/parametric-evaluation",
        ),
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


def test_an_integer_may_be_written_as_a_whole_float(tmp_path):
    (tmp_path / "job.toml").write_text('study = "bmode"\nsimulation.realizations = 1e5\n')
    job = new_run(str(tmp_path / "job.toml"), Path(), ["sky.nside=32.0", "training.paper.batch_size=1e3"]).job
    other = new_run("global21-quick", Path(), ["channels.unused=[0, 1e1]", "columns.weight=3.0"]).job
    values = [job.simulation.realizations, job.sky.nside, job.training.paper.batch_size]
    assert repr([*values, other.channels.unused, other.columns.weight]) == "[100000, 32, 1000, [0, 10], 3]"


def test_a_path_is_relative_to_where_it_was_written(tmp_path, monkeypatch):
    (tmp_path / "jobs").mkdir()
    (tmp_path / "jobs/job.toml").write_text('study = "bmode"\ninstrument.file = "input"\n')
    (tmp_path / "jobs/input").write_text((shipped("bmode") / "missions" / "echo.csv").read_text())
    hp.write_map(tmp_path / "input", np.ones(3072))
    monkeypatch.chdir(tmp_path)
    for assignment in ('mask={file="input"}', "mask.file=input"):
        job = new_run("jobs/job.toml", Path("run"), [assignment]).job
        assert (job.mask.file.path, job.instrument.file.path) == (tmp_path / "input", tmp_path / "jobs/input")


def test_a_job_copied_from_a_web_page_is_read(tmp_path):
    (tmp_path / "job.toml").write_text('study\xa0= "bmode"\nseed =\xa04\n', encoding="utf-8")
    assert new_run(str(tmp_path / "job.toml"), Path()).job.seed == 4
    (tmp_path / "job.toml").write_text('```toml\nstudy = "bmode"\n```\n')
    with pytest.raises(UserError, match="The line is '```toml'"):
        new_run(str(tmp_path / "job.toml"), Path())
