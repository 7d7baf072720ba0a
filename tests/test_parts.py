"""Users' own parts: the examples of docs/parts.md, and what may and may not import them."""

import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest

from hpcsim.api import UserError, load_job, open_model, open_run, run_stages

PAGE = (Path(__file__).parents[1] / "docs/parts.md").read_text()
FILES = dict(re.findall(r"```(?:python|toml)\n# (\S+)\n(.*?)```", PAGE, re.DOTALL))
TRACE = "\nopen(__import__('os').environ.get('TRACE', '/dev/null'), 'a').write('imported')\n"


def followed(hpcsim, folder, name):
    for file in (f"{name}.py", f"{name}.toml"):
        (folder / file).write_text(FILES[file] + TRACE * file.endswith(".py"))
    hpcsim(*shlex.split(re.search(rf"```sh\nhpcsim (run {name}.*)\n", PAGE)[1]), cwd=folder)
    return folder / "runs" / name


@pytest.fixture(scope="module")
def dust(hpcsim, tmp_path_factory):
    return followed(hpcsim, tmp_path_factory.mktemp("dust"), "dust")


@pytest.fixture(scope="module")
def trough(hpcsim, tmp_path_factory):
    return followed(hpcsim, tmp_path_factory.mktemp("trough"), "trough")


def test_the_dust_example_is_short_and_removes_its_dusts_bias(dust):
    assert len(FILES["dust.py"].splitlines()) <= 30
    scores = open_run(dust).metrics.set_index(["foreground", "estimator", "metric"]).value
    assert scores["layers", "robust", "bias_cv"] < scores["layers", "ilc", "bias_cv"] / 3
    assert scores["layers", "robust", "r_coverage95"] > 0.85 and scores["synthetic", "robust", "refused"] == 1
    sims = open_run(dust).sims().sel(channel="340")
    power = (sims.foreground_alm.values[:, 96:117] / float(sims.window[10])) ** 2  # ell = 10
    x = 340 / 56.79  # h nu / k T of the CMB
    in_cmb_units = (340 / 353) ** 0.95 * np.expm1(x) ** 2 / (x**2 * np.exp(x))  # the slope of dust there
    assert power.mean() == pytest.approx(2 * 0.2 * in_cmb_units**2, rel=0.08)


def test_the_signal_example_is_short_and_measures_its_trough(hpcsim, trough, tmp_path):
    assert len(FILES["trough.py"].splitlines()) <= 30
    scores = open_run(trough).metrics.set_index(["estimator", "metric"]).value
    assert scores["robust", "nrmse"] < 0.15 and scores["robust", "coverage95"] > 0.88
    mhz = np.linspace(50, 110, 120)
    x, noise = np.log(mhz / 80), np.random.default_rng(0).normal(0, 0.015, 120)
    sky = 2000 * np.exp(-2.4 * x - 0.0806 * x**2 + 0.029 * x**3) - 0.5 * np.exp(-(((mhz - 75) / 5) ** 2) / 2)
    np.savetxt(tmp_path / "spectrum.txt", np.c_[mhz, sky + noise], header="freq[MHz] T[K]")
    model = shutil.copy(trough / "models/robust-perfect.safetensors", tmp_path)
    hpcsim(
        "apply",
        model,
        tmp_path / "spectrum.txt",
        "--code",
        trough / "../../trough.py",
        "--out",
        tmp_path / "out",
    )
    found = json.loads((tmp_path / "out/result.json").read_text())["parameters"]
    for name, value in {"depth": 0.5, "centre": 75, "sigma": 5}.items():
        assert found[name]["lo95"] < value < found[name]["hi95"] < 1.1 * value


def test_opening_a_run_or_a_model_imports_none_of_its_code(hpcsim, dust, trough, tmp_path):
    env, spectrum = {"TRACE": str(tmp_path / "trace")}, tmp_path / "spectrum.txt"
    for run in (dust, trough):
        hpcsim("status", run, env=env)
        hpcsim("verify", run, env=env)
    hpcsim("export", dust, "--out", tmp_path / "maps", env=env)
    hpcsim(
        "apply",
        dust / "models/robust.safetensors",
        *tmp_path.glob("maps/*.fits"),
        "--out",
        tmp_path / "r",
        env=env,
    )
    (tmp_path / "other.py").write_text(FILES["trough.py"] + TRACE + "# changed")
    for source, code in (
        (trough, []),
        (trough / "models/robust-perfect.safetensors", ["--code", tmp_path / "other.py"]),
    ):
        refused = hpcsim("apply", source, spectrum, *code, "--out", tmp_path / "out", env=env, check=False)
        assert "needs the class Gaussian of trough.py" in refused.stderr
    damaged = shutil.copytree(dust, tmp_path / "damaged")
    (chunk := damaged / "sims.zarr/train/foreground_alm/c.1.0.0").unlink()
    assert "--code" in hpcsim("verify", damaged, env=env, check=False).stderr
    assert not (tmp_path / "trace").exists()
    hpcsim("verify", damaged, "--code", dust / "../../dust.py", env=env)
    assert (tmp_path / "trace").exists() and chunk.read_bytes() == (
        dust / chunk.relative_to(damaged)
    ).read_bytes()


def test_the_job_of_an_opened_run_does_not_start_ranks_that_would_import_it(trough, tmp_path):
    with pytest.raises(UserError, match="imports no code"):
        run_stages(open_run(trough).job, tmp_path / "run")
    with pytest.raises(UserError, match="imports no code"):
        open_model(trough / "models/robust-perfect.safetensors")


@pytest.mark.parametrize("code", ["dust.py:TwoLayers", "lab.sky.dust:TwoLayers"])
def test_changed_code_or_options_make_stale_only_the_work_that_used_them(hpcsim, tmp_path, monkeypatch, code):
    (tmp_path / "site/lab/sky").mkdir(parents=True)
    (tmp_path / "site/lab/__init__.py").touch()
    for file in ("dust.py", "site/lab/sky/dust.py"):
        (tmp_path / file).write_text(FILES["dust.py"])
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=":")
    sets = [f"parts.mine.code={code}", "evaluation={foregrounds=['mine+synthetic'], realizations=2}"]
    sets += ["simulation={realizations=20, storage='seeds'}"]
    command = [
        "simulate",
        "bmode-quick",
        "--out",
        "run",
        "--ranks",
        1,
        *(w for s in sets for w in ("--set", s)),
    ]
    hpcsim(*command, cwd=tmp_path)
    assert "already done" in hpcsim(*command, cwd=tmp_path).stdout
    changed = hpcsim(*command, "--set", "parts.mine.options.power=2", cwd=tmp_path, check=False).stderr
    assert "options.power was unset" in changed and "This affects sims.zarr/evaluation." in changed
    for file in ("dust.py", "site/lab/__init__.py"):
        (tmp_path / file).write_text((tmp_path / file).read_text() + "# edited\n")
    changed = hpcsim(*command, cwd=tmp_path, check=False).stderr
    assert "parts.mine.code was TwoLayers@" in changed and "This affects sims.zarr/evaluation." in changed
    shutil.rmtree(tmp_path / "site")
    assert "simulate done" in hpcsim("status", tmp_path / "run").stdout


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("dust", "return Modes(b=b, e=e)", "return b", "gives a ndarray. Return Modes"),
        ("dust", "b=b,", "b=b[0],", r"gives b as float64 of the shape \(2300,\)"),
        ("dust", "b=b,", "b=b * np.nan,", "NaN or infinite"),
        ("dust", "rng.standard_normal(", "np.random.standard_normal(", "another B for the same rng"),
        ("dust", "b = e = 0", "b = e = 0; rng = np.random.default_rng(1)", "by heart"),
        ("dust", "b = e = 0", "b = e = 1 / 0", r"dust.py, line 13: ZeroDivisionError"),
        ("dust", "def draw", "def paint", "has no method draw"),
        ("dust", "class TwoLayers:", "class TwoLayers", "SyntaxError"),
        ("dust", "power = 0.2", "pwer = 0.2", "unexpected keyword argument 'pwer'"),
        ("dust", "power = 0.2 }", "power = inf }", "should be finite numbers"),
        ("dust", "py:TwoLayers", "py:Modes", "no class that dust.py defines"),
        ("dust", "dust.py:", "dusk.py:", "there is no file"),
        (
            "dust",
            "[simulation]",
            '[parts.spare]\ncode = "galaxy"\n[simulation]',
            "parts.spare is used nowhere",
        ),
        ("dust", 'foreground = "layers"', 'foreground = "layer"', r"needs a section \[parts.layer\]"),
        ("trough", "(3, 9)", "(9, 3)", "range of sigma"),
        ("trough", '"sigma"', '"T0"', "Two parts have a parameter T0"),
        ("trough", "/ 2)", "/ 2)[0]", "each model of a batch by itself"),
        ("trough", "ranges =", "limits =", "an attribute ranges"),
    ],
)
def test_a_mistake_in_a_part_is_named_before_any_work(tmp_path, name, old, new, message):
    for file in (f"{name}.py", f"{name}.toml"):
        (tmp_path / file).write_text(FILES[file].replace(old, new))
    with pytest.raises(UserError, match=message):
        run_stages(load_job(tmp_path / f"{name}.toml"), tmp_path / "run")
    assert not (tmp_path / "run/sims.zarr").exists()


def test_a_file_that_changed_after_its_job_was_loaded_is_not_stored_under_the_old_checksum(tmp_path):
    for file in ("dust.py", "dust.toml"):
        (tmp_path / file).write_text(FILES[file])
    job = load_job(tmp_path / "dust.toml")
    (tmp_path / "dust.py").write_text(FILES["dust.py"] + "# edited")
    with pytest.raises(UserError, match="changed since the job was loaded"):
        run_stages(job, tmp_path / "run")
