import copy

import numpy as np
import pytest
import torch
from kills import JOB

from hpcsim.engine import horovod
from hpcsim.engine.arrays import load_arrays
from hpcsim.engine.errors import UserError
from hpcsim.engine.training.lesson import Lesson, Schedule
from hpcsim.engine.training.trainer import Trainer

needs_horovod = pytest.mark.skipif(not horovod.is_built(), reason="Horovod is not built")


X = torch.randn(64, 3, generator=torch.Generator().manual_seed(0)).double()
Y = X.sum(dim=1)


@pytest.fixture
def trainer(tmp_path_factory):
    def make(device="cpu", sign=1, folder=None, **schedule):
        torch.manual_seed(0)
        network = torch.nn.Linear(3, 1).double()
        lesson = Lesson(
            network=network,
            loss=lambda x, y: (network(x)[:, 0] - y) ** 2,
            train=lambda: [[X.numpy(), Y.numpy()]],
            validation=lambda: [[X.numpy(), sign * Y.numpy()]],
            schedule=Schedule(
                **{"learning_rate": 0.01, "batch_size": 64, "max_epochs": 50, "seed": 0} | schedule
            ),
        )
        return Trainer(lesson, horovod.Communicator(1), device, folder or tmp_path_factory.mktemp("training"))

    return make


def test_the_update_is_that_of_a_plain_torch_loop(trainer):
    ours = trainer(weight_decay=0.1, max_gradient_norm=2.0)
    network = copy.deepcopy(ours.lesson.network)
    optimizer = torch.optim.AdamW(network.parameters(), lr=0.01, weight_decay=0.1)
    for _ in range(50):
        optimizer.zero_grad()
        ((network(X)[:, 0] - Y) ** 2).mean().backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 2.0)
        optimizer.step()
    np.testing.assert_allclose(ours.finish("").state["weight"], network.weight.detach(), atol=1e-7)


def test_the_rate_warms_up_and_follows_a_cosine_also_after_a_stop(trainer, tmp_path):
    def recording():
        one = trainer(folder=tmp_path, batch_size=16, max_epochs=3, anneal=True)
        one.optimizer.register_step_pre_hook(
            lambda optimizer, *_: rates.append(optimizer.param_groups[0]["lr"])
        )
        return one

    rates, step = [], np.arange(1, 13)
    first = recording()
    first.run_epoch()
    first._save()
    resumed = recording().finish("")
    np.testing.assert_allclose(
        rates, 0.01 * np.minimum(step / 4, 1) * (1 + np.cos(np.pi * (step - 1) / 12)) / 2
    )
    assert resumed.train_loss == trainer(batch_size=16, max_epochs=3, anneal=True).finish("").train_loss


def test_it_stops_after_its_patience_and_keeps_the_best_weights(trainer):
    stopped, first = trainer(sign=-1, patience=4).finish(""), trainer(sign=-1, max_epochs=1).finish("")
    assert len(stopped.train_loss) == 5
    np.testing.assert_array_equal(stopped.state["weight"], first.state["weight"])


def test_a_loss_that_is_not_finite_stops_it(trainer):
    with pytest.raises(UserError, match="not finite"):
        trainer(learning_rate=1e200).finish("")


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="torch sees no GPU")
def test_a_gpu_gives_the_cpus_weights(trainer):
    np.testing.assert_allclose(
        *(trainer(device).finish("").state["weight"] for device in ("cpu", "cuda")), atol=1e-9
    )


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
