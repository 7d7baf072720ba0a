import os
import shlex
import sys

import psutil
import pytest
import torch

from hpcsim.engine import device
from hpcsim.engine.cluster import launch
from hpcsim.engine.runs.journal import Journal


@pytest.mark.parametrize(
    ("gpus", "rank", "may_share", "expected"),
    [(0, 0, True, None), (2, 1, False, "cuda:1"), (2, 2, False, None), (2, 3, True, "cuda:1")],
)
def test_the_first_ranks_take_a_gpu_each(monkeypatch, gpus, rank, may_share, expected):
    monkeypatch.setattr(device, "count_gpus", lambda: gpus)
    monkeypatch.setenv("SLURM_LOCALID", str(rank))
    monkeypatch.setenv("PMI_RANK", "17")  # which counts all hosts
    assert device.of_this_rank(may_share=may_share) == expected


@pytest.mark.parametrize(("gpus", "launcher", "expected"), [(0, None, 8), (2, None, 2), (2, "srun", 8)])
def test_training_has_a_rank_for_each_gpu_of_this_machine(monkeypatch, gpus, launcher, expected):
    monkeypatch.setattr(launch, "count_gpus", lambda: gpus)
    assert launch.Resources(ranks=8, launcher=launcher).training_ranks == expected


def test_ranks_do_not_inherit_the_batch_scripts_local_id(monkeypatch):
    monkeypatch.setattr(device, "count_gpus", lambda: 2)
    monkeypatch.setenv("SLURM_LOCALID", "0")
    monkeypatch.setattr(os, "environ", launch.Resources(ranks=2).environment(1) | {"PMI_RANK": "1"})
    assert device.of_this_rank() == "cuda:1"


def test_work_on_a_gpu_adds_in_a_fixed_order():
    with device.using("cuda:0"):
        assert torch.are_deterministic_algorithms_enabled()
    assert not torch.are_deterministic_algorithms_enabled()


def test_ranks_leave_no_pipe_open(tmp_path):
    before = psutil.Process().num_fds()
    resources = launch.Resources(ranks=1, launcher="true")
    with launch.Ranks("simulate", tmp_path, resources, Journal(tmp_path, "simulate"), size=1) as ranks:
        ranks.wait(10)
    assert psutil.Process().num_fds() == before


def test_a_lost_ranks_last_words_outlast_tritons_list_of_leaks(tmp_path):
    lines = ["Bus error", "nanobind: leaked 9 functions!", *[' - leaked function "f"'] * 9]
    launcher = shlex.join([sys.executable, "-c", f"print(*{lines}, sep='\\n')"])
    resources = launch.Resources(ranks=1, launcher=launcher)
    with launch.Ranks("train", tmp_path, resources, Journal(tmp_path, "train"), size=1) as ranks:
        ranks.wait(10)
    assert "Its last words: Bus error (log" in str(ranks.lost())
