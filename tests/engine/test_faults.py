"""What clusters do to a job, done to real processes."""

import os
import shutil
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest
from kills import JOB, checksums, kill
from processes import family, has_begun, is_alive, ranks, running, wait_for

from hpcsim.engine.arrays import load_arrays
from hpcsim.studies import existing_run


def test_sigkill_in_each_stage_changes_no_bit_and_repeats_no_work(hpcsim, unbroken, tmp_path):
    folder, kept = tmp_path / "run", {}
    for stage in ("simulate", "reduce", "train"):
        with running("run", folder) as process:
            wait_for(lambda stage=stage: has_begun(folder, stage))
            orphans = family(process)
            kill(process, family=stage != "train")  # the ranks of a killed command must end by themselves
        wait_for(lambda orphans=orphans: not any(map(is_alive, orphans)), 10)
        assert f"{stage:9}killed" in hpcsim("status", folder).stdout
        kept = {path: path.stat().st_mtime_ns for path in folder.glob("records/*/*/*.chunk")} | kept
    hpcsim("run", JOB, "--out", folder, "--ranks", 2)
    assert checksums(folder) == checksums(unbroken)
    assert all(path.stat().st_mtime_ns == stamp for path, stamp in kept.items())
    assert (folder / "logs/train.log").read_text().count("from epoch 0") == 1


def test_training_carries_on_with_another_rank_count(hpcsim, unbroken, copy):
    folder = copy("train")
    with running("train", folder) as process:
        wait_for(lambda: has_begun(folder, "train"))
        kill(process, family=True)
    hpcsim("train", JOB, "--out", folder, "--ranks", 1)
    ours, expected = (load_arrays(run / "models/paper.safetensors")[1] for run in (folder, unbroken))
    np.testing.assert_allclose(ours["validation_loss"], expected["validation_loss"], atol=2e-3)


@pytest.mark.skipif(sys.platform != "linux", reason="there is no /dev/shm")
@pytest.mark.parametrize("stage", ["simulate", "train"])
def test_killed_ranks_leave_no_shared_memory_for_the_next_to_inherit(copy, tmp_path, stage):
    folder = tmp_path / "run" if stage == "simulate" else copy(stage)
    with running(stage, folder) as process:
        wait_for(lambda: has_begun(folder, stage))
        mapped = {Path(area.path) for rank in ranks(process) for area in rank.memory_maps()}
        kill(process, family=True)
    shared = [path for path in mapped if path.is_relative_to("/dev/shm")]
    assert shared and not [path for path in shared if path.exists()]


def test_a_killed_dask_worker_costs_nothing(unbroken, copy):
    folder = copy("reduce")
    with running("reduce", folder) as process:
        wait_for(lambda: has_begun(folder, "reduce"))
        ranks(process)[0].kill()
        output = process.communicate(timeout=120)[0]
    assert process.returncode == 0 and "a worker died" in output, output
    assert checksums(folder, ["reduced.zarr"]) == checksums(unbroken, ["reduced.zarr"])


@pytest.mark.parametrize(
    ("stage", "obstacle"),
    [
        ("simulate", "sims.zarr/train/noise/c.3.0.0"),
        ("reduce", "reduced.zarr/train/cl_ilc/c.3.0"),
        ("train", "records/models/paper/progress.json"),
    ],
)
def test_an_exception_on_one_rank_ends_the_job_with_its_cause(hpcsim, copy, stage, obstacle):
    folder = copy("reduce" if stage == "simulate" else stage)
    if stage == "simulate":
        shutil.rmtree(folder / "sims.zarr/train/noise")
        for record in folder.glob("records/sims/train/realization-*"):
            record.unlink()
    existing_run(folder).adopt(redo=False)
    (folder / obstacle / "in the way").mkdir(parents=True)
    done = hpcsim(stage, JOB, "--out", folder, "--ranks", 2, check=False, timeout=30)
    assert done.returncode == 1 and "Is a directory" in done.stderr
    status = hpcsim("status", folder).stdout
    assert f"{stage:9}failed" in status and "Is a directory" in status and f"logs/{stage}.log" in status


def test_a_full_disk_is_foreseen_or_reported_and_costs_no_finished_work(hpcsim, unbroken, small_disk):
    folder = small_disk / "run"

    def resize(size):
        subprocess.run(["mount", "-o", f"remount,size={size}", small_disk], check=True)

    refused = hpcsim("simulate", JOB, "--out", folder, check=False)
    assert refused.returncode == 1 and 'simulation.storage="seeds"' in refused.stderr
    resize("1g")
    with running("simulate", folder) as process:
        wait_for(lambda: (folder / "sims.zarr/evaluation").exists())  # the free space has been checked
        resize("100m")
        output = process.communicate(timeout=60)[0]
    assert process.returncode == 1 and "The disk is full" in output and "Traceback" not in output
    assert has_begun(folder, "simulate")
    resize("1g")
    hpcsim("simulate", JOB, "--out", folder)
    assert checksums(folder, ["sims.zarr"]) == checksums(unbroken, ["sims.zarr"])


def test_redo_discards_work_only_for_a_job_that_fits_in_its_place(hpcsim, small_disk, tmp_path):
    subprocess.run(["mount", "-o", "remount,size=200m", small_disk], check=True)
    folder, site = small_disk / "run", tmp_path / "site.toml"
    site.touch()
    small = ["simulate", JOB, "--out", folder, "--set", "simulation.realizations=400"]
    hpcsim(*small)
    before = checksums(folder, ["sims.zarr"])
    for verb in (["run"], ["simulate"], ["submit", "--site", site]):
        assert "Free some space" in hpcsim(*verb, JOB, "--out", folder, "--redo", check=False).stderr
        assert checksums(folder, ["sims.zarr"]) == before
    assert shutil.disk_usage(small_disk).free < shutil.disk_usage(small_disk).used
    hpcsim(*small, "--set", "seed=2", "--redo")
    assert checksums(folder, ["sims.zarr"]) != before


def flip_a_bit(path):
    with path.open("r+b") as file:
        file.seek(1000)
        byte = file.read(1)[0]
        file.seek(1000)
        file.write(bytes([byte ^ 4]))


def test_deleted_cut_and_flipped_chunks_are_never_read_as_data(hpcsim, unbroken, copy):
    folder = copy("reduce")
    (folder / "sims.zarr/train/noise/c.2.0.0").unlink()
    os.truncate(folder / "sims.zarr/train/cmb/c.5.0", 1000)
    flip_a_bit(folder / "sims.zarr/train/noise/c.9.0.0")
    stopped = hpcsim("reduce", JOB, "--out", folder, check=False)
    assert stopped.returncode == 1 and "sims.zarr/train chunk 2" in stopped.stderr
    assert (
        "chunk 9 (realization 900 to 999) is damaged"
        in hpcsim("run", JOB, "--out", folder, "--ranks", 2).stdout
    )
    assert checksums(folder) == checksums(unbroken)
    flip_a_bit(folder / "reduced.zarr/train/covariance/c.1.0.0")
    assert "reduced.zarr/train chunk 1" in hpcsim("verify", folder).stdout
    assert checksums(folder) == checksums(unbroken)


@pytest.mark.parametrize("stage", ["simulate", "reduce", "train"])
def test_ctrl_c_leaves_no_process_behind(hpcsim, copy, tmp_path, stage):
    folder = tmp_path / "run" if stage == "simulate" else copy(stage)
    with running(stage, folder) as process:
        wait_for(lambda: has_begun(folder, stage))
        processes = family(process)
        process.send_signal(signal.SIGINT)
        output = process.communicate(timeout=30)[0]
    assert len(processes) >= 3 and process.returncode == 130 and "Traceback" not in output, output
    assert not any(map(is_alive, processes))
    assert f"{stage:9}interrupted" in hpcsim("status", folder).stdout


def test_a_second_run_on_a_folder_is_refused(hpcsim, tmp_path):
    with running("simulate", tmp_path) as process:
        wait_for((tmp_path / "job.toml").exists)
        process.send_signal(signal.SIGSTOP)
        second = hpcsim("run", JOB, "--out", tmp_path, check=False)
    assert second.returncode == 1 and f"in use by process {process.pid}" in second.stderr


@pytest.fixture
def python_without_horovod(tmp_path):
    """A real environment that has every package but Horovod."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    packages = next((tmp_path / "env").glob("lib/*/site-packages"))
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if not path.name.startswith("horovod"):
            (packages / path.name).symlink_to(path)
    scripts = sysconfig.get_path("scripts")
    (tmp_path / "env/bin/mpiexec.gforker").symlink_to(Path(scripts, "mpiexec.gforker"))
    for library in Path(sys.prefix).glob("lib/[lm]*"):
        (tmp_path / "env/lib" / library.name).symlink_to(library)
    return tmp_path / "env/bin/python"


def test_without_horovod_a_local_run_says_so_and_a_launched_one_is_refused(python_without_horovod, copy):
    folder = copy("train")
    command = [python_without_horovod, "-m", "hpcsim", "train", JOB, "--out", folder, "--ranks", "2"]
    launcher = python_without_horovod.with_name("mpiexec.gforker")
    refused = subprocess.run([*command, "--launcher", launcher], capture_output=True, text=True)
    assert refused.returncode == 1 and "hpcsim build-horovod" in refused.stderr
    local = subprocess.run(command, capture_output=True, text=True)
    assert local.returncode == 0 and "Horovod is not built, so one process trains" in local.stdout, (
        local.stderr
    )
    assert load_arrays(folder / "models/paper.safetensors")
