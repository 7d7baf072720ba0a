"""A model file, alone."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

from hpcsim.api import UserError, open_model, open_run, verify
from hpcsim.engine.arrays import load_arrays, save_arrays


@pytest.mark.parametrize("model", ["robust", "robust-perfect"])
def test_a_stored_runs_model_copied_alone_gives_the_runs_own_result(hpcsim, thawed, tiny, tmp_path, model):
    folder = shutil.copytree(tiny, tmp_path / "run") if model == "robust" else thawed("global21-robust")[0]
    path = folder / f"models/{model}.safetensors"
    if model == "robust":
        files = open_run(folder).export(tmp_path / "maps", 1)
    else:
        spectrum, files = open_run(folder).reduced("evaluation").spectrum[0, 0], [tmp_path / "spectrum.txt"]
        np.savetxt(files[0], np.c_[spectrum.channel, spectrum], header="freq[MHz] T[K]")
        with pytest.raises(UserError, match="hpcsim verify on its run completes it"):
            open_model(path)
    hpcsim("apply", folder, *files, "--out", tmp_path / "from-run")
    verify(folder)
    (tmp_path / "empty").mkdir()
    shutil.copy(path, tmp_path / "empty/shared.safetensors")
    shutil.rmtree(folder)
    env = {"HPCSIM_CACHE": str(tmp_path / "no-cache")}
    hpcsim("apply", "shared.safetensors", *files, "--out", "result", cwd=tmp_path / "empty", env=env)
    alone, own = (
        json.loads((tmp_path / out / "result.json").read_text()) for out in ("empty/result", "from-run")
    )
    assert alone == own


def flip(path):
    content = bytearray(path.read_bytes())
    content[-100] ^= 1
    path.write_bytes(content)


def from_the_future(path):
    arrays, notes = load_arrays(path)
    save_arrays(path, arrays, notes | {"format_version": 99})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (flip, "is damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:3000]), "is damaged"),
        (lambda path: path.write_text("weights"), "no hpcsim model"),
        (lambda path: save_file({"w": np.ones(3)}, path), "no hpcsim model"),
        (lambda path: save_arrays(path, {"w": np.ones(3)}, {"lmax": 47}), "no hpcsim model"),
        (lambda path: path.unlink(), "There is no run or model file"),
        (from_the_future, "newer hpcsim"),
        (lambda path: None, "paper is right only on the sky"),
    ],
)
def test_a_damaged_or_foreign_file_gets_one_line(hpcsim, unbroken, tmp_path, change, message):
    change(path := shutil.copy(unbroken / "models/paper.safetensors", tmp_path / "model.safetensors"))
    done = hpcsim("apply", path, "map.fits", "--out", tmp_path / "out", check=False)
    assert done.returncode == 1 and message in done.stderr and done.stderr.count("\n") == 1
