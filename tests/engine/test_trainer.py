import copy

import numpy as np
import pytest
import torch
from kills import JOB

from hpcsim.engine import horovod
from hpcsim.engine.arrays import load_arrays
from hpcsim.engine.errors import UserError
from hpcsim.engine.lesson import Lesson, Schedule
from hpcsim.engine.trainer import Trainer

needs_horovod = pytest.mark.skipif(not horovod.is_built(), reason="Horovod is not built")


def trainer(device="cpu", sign=1, **schedule):
    torch.manual_seed(0)
    network, x = torch.nn.Linear(3, 1).double(), torch.randn(64, 3).double()
    y = x.sum(dim=1)
    lesson = Lesson(
        network=network,
        loss=lambda x, y: (network(x)[:, 0] - y) ** 2,
        train=[x, y],
        validation=[x, sign * y],
        schedule=Schedule(
            **{"learning_rate": 0.01, "batch_size": 64, "max_epochs": 50, "seed": 0} | schedule
        ),
    )
    return Trainer(lesson, horovod.Team(1), torch.device(device))


def finish(trainer):
    while not trainer.is_finished:
        trainer.run_epoch()
    return trainer


def test_the_update_is_torchs_adamw():
    ours = trainer(weight_decay=0.1, max_gradient_norm=2.0)
    network, (x, y) = copy.deepcopy(ours.lesson.network), ours.train
    optimizer = torch.optim.AdamW(network.parameters(), lr=0.01, weight_decay=0.1)
    for _ in range(50):
        optimizer.zero_grad()
        ((network(x)[:, 0] - y) ** 2).mean().backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 2.0)
        optimizer.step()
    np.testing.assert_allclose(finish(ours).best_model().state["weight"], network.weight.detach(), atol=1e-7)


def test_it_stops_after_its_patience_and_keeps_the_best_weights():
    stopped = finish(trainer(sign=-1, patience=4))
    first = finish(trainer(sign=-1, max_epochs=1))
    assert stopped.epochs == 5
    np.testing.assert_array_equal(stopped.best_model().state["weight"], first.best_model().state["weight"])


def test_a_loss_that_is_not_finite_stops_it():
    with pytest.raises(UserError, match="not finite"):
        finish(trainer(learning_rate=1e200))


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="torch sees no GPU")
def test_a_gpu_gives_the_cpus_weights():
    states = [finish(trainer(device)).best_model().state["weight"] for device in ("cpu", "cuda")]
    np.testing.assert_allclose(*states, atol=1e-9)


@needs_horovod
def test_two_horovod_ranks_equal_one_process_after_50_steps(hpcsim, copy):
    folder, states = copy("train"), []
    for ranks in (1, 2):  # 1,595 training samples in batches of 161 are 10 steps an epoch
        sets = ["--set", "training.max_epochs=5", "--set", "training.paper.batch_size=161"]
        hpcsim("train", JOB, "--out", folder, "--ranks", ranks, "--redo", *sets)
        assert f"on {ranks} x " in (folder / "logs/train.log").read_text()
        state, notes = load_arrays(folder / "models/paper.safetensors")
        assert np.argmin(notes["validation_loss"]) == 4
        states.append(state)
        (folder / "models/paper.safetensors").unlink()
    for name, values in states[0].items():
        np.testing.assert_allclose(values, states[1][name], atol=1e-5, rtol=0)
