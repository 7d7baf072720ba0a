"""The engine under a study that it has never heard of, installed as a package would install it."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest


@pytest.fixture
def job(tmp_path, monkeypatch):
    (info := tmp_path / "site/toy-1.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: toy\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[hpcsim.studies]\ntoy = toy_study:ToyStudy\n")
    shutil.copy(Path(__file__).with_name("toy_study.py"), info.parent)
    monkeypatch.setenv("PYTHONPATH", str(info.parent), prepend=os.pathsep)
    (tmp_path / "toy.toml").write_text('study = "toy"')
    return tmp_path / "toy.toml"


def test_a_third_study_runs_all_four_stages_and_apply(hpcsim, job, tmp_path):
    hpcsim("run", job, "--out", tmp_path / "run", "--ranks", 2)
    assert hpcsim("status", tmp_path / "run").stdout.count(" done ") == 4
    x = np.linspace(-1, 1, 16)
    least_squares = 0.1 / np.sqrt(np.sum(x**2))
    assert pd.read_csv(tmp_path / "run/report/metrics.csv").value[0] == pytest.approx(least_squares, rel=0.3)
    np.savetxt(tmp_path / "line.txt", 3 + 0.7 * x)
    for source in ("run", "run/models/line.safetensors"):
        hpcsim("apply", tmp_path / source, tmp_path / "line.txt", "--out", tmp_path / "result", "--redo")
        result = json.loads((tmp_path / "result/result.json").read_text())
        assert result["slope"] == pytest.approx(0.7, abs=0.01) and result["assumptions"] == ["It is a line."]


def test_ten_times_the_training_set_takes_hardly_more_memory(hpcsim, job, tmp_path):
    """The larger set has 300 MB, about what a rank needs without any."""
    peaks = []
    for count in (4000, 40_000):
        options = [
            job,
            "--out",
            tmp_path / str(count),
            "--ranks",
            1,
            "--set",
            "training={max_epochs=1, batch_size=256}",
        ]
        options += ["--set", f"simulation={{realizations={count}, features=2000}}"]
        hpcsim("simulate", *options)
        hpcsim("reduce", *options)
        # Through a fresh interpreter, since a child starts with its parent's peak.
        watch = "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
        watch += "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
        command = [sys.executable, "-c", watch, sys.executable, "-m", "hpcsim", "train", *map(str, options)]
        peaks.append(int(subprocess.check_output(command).split()[-1]))
        assert not list((tmp_path / str(count)).rglob("*.samples"))
    assert peaks[0] > 200_000 and peaks[1] < 1.2 * peaks[0]
