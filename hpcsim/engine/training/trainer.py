"""Data-parallel AdamW that can be stopped after any epoch and carried on with any number of ranks."""

import math
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch.optim.lr_scheduler import ChainedScheduler, CosineAnnealingLR, LinearLR

from hpcsim.engine.arrays import load_arrays, save_arrays
from hpcsim.engine.errors import UserError
from hpcsim.engine.files import write_json
from hpcsim.engine.horovod import Communicator
from hpcsim.engine.streams import stream
from hpcsim.engine.training.batches import Batches
from hpcsim.engine.training.lesson import Lesson
from hpcsim.engine.training.model import Model


class Trainer:
    """All weights are views of one vector, so that a step takes one exchange and one update.

    `folder` takes the checkpoint, from which a new trainer carries on, and the samples' scratch files.
    """

    def __init__(self, lesson: Lesson, communicator: Communicator, device: str, folder: Path) -> None:
        self.lesson, self.schedule, self.communicator, self.device = (
            lesson,
            lesson.schedule,
            communicator,
            device,
        )
        self.checkpoint = folder / "checkpoint.safetensors"
        self.parameters = list(lesson.network.to(device).parameters())
        self.weights = torch.nn.utils.parameters_to_vector(self.parameters).detach()
        torch.nn.utils.vector_to_parameters(self.weights, self.parameters)
        self.best = self.weights.clone()
        self.mean, self.square = torch.zeros_like(self.weights), torch.zeros_like(self.weights)
        self.losses: dict[str, list[float]] = {"train_loss": [], "validation_loss": []}
        self.train = Batches(lesson.train, folder / "train.samples", self.schedule.batch_size)
        self.validation = Batches(
            lesson.validation, folder / "validation.samples", lesson.at_once * communicator.size
        )
        self._resume()
        self._start_optimizer()

    @property
    def state(self) -> dict[str, torch.Tensor]:
        return {"weights": self.weights, "best": self.best, "mean": self.mean, "square": self.square}

    @property
    def epochs(self) -> int:
        return len(self.losses["train_loss"])

    @property
    def epochs_since_best(self) -> int:
        losses = self.losses["validation_loss"]
        return len(losses) - 1 - losses.index(min(losses)) if losses else 0

    @property
    def is_finished(self) -> bool:
        patience = self.schedule.patience or math.inf
        return self.epochs >= self.schedule.max_epochs or self.epochs_since_best >= patience

    def _resume(self) -> None:
        if self.communicator.rank == 0:
            self.train.write()
            self.validation.write()
        if found := load_arrays(self.checkpoint):
            arrays, self.losses = found
            for name, tensor in self.state.items():
                tensor.copy_(torch.from_numpy(arrays[name]))
        for name, tensor in self.state.items():  # which also makes the others wait for the files
            self.communicator.broadcast(tensor, name)

    def _start_optimizer(self) -> None:
        schedule, steps = self.schedule, len(self.train)
        self.optimizer = torch.optim.AdamW(
            [self.weights],
            lr=schedule.learning_rate,
            betas=(0.9, schedule.square_decay),
            weight_decay=schedule.weight_decay,
            fused=True,
        )
        done = torch.tensor(float(self.epochs * steps), device=self.device)
        self.optimizer.state[self.weights] = {"step": done, "exp_avg": self.mean, "exp_avg_sq": self.square}
        self.scheduler = None
        if schedule.anneal:
            warm_up = LinearLR(self.optimizer, 1 / steps, total_iters=steps - 1)
            self.scheduler = ChainedScheduler(
                [warm_up, CosineAnnealingLR(self.optimizer, schedule.max_epochs * steps)]
            )
            with warnings.catch_warnings(action="ignore"):  # that the optimiser has not stepped yet
                for _ in range(self.epochs * steps):
                    self.scheduler.step()

    def _save(self) -> None:
        save_arrays(self.checkpoint, {name: t.cpu().numpy() for name, t in self.state.items()}, self.losses)
        progress = {"epochs": self.epochs, "max_epochs": self.schedule.max_epochs}
        write_json(self.checkpoint.with_name("progress.json"), progress)

    def _loss(self, share: Sequence[np.ndarray]) -> torch.Tensor:
        if len(share[0]) == 0:  # more ranks than samples in the last batch
            return torch.stack([0 * parameter.sum() for parameter in self.parameters]).sum()
        return self.lesson.loss(*(torch.from_numpy(array).to(self.device) for array in share)).sum()

    def run_epoch(self) -> None:
        own = slice(self.communicator.rank, None, self.communicator.size)
        totals = torch.zeros(2, dtype=torch.float64, device=self.device)
        for size, share in self.train.epoch(own, stream(self.schedule.seed, "train", "order", self.epochs)):
            gradients = []
            for start in range(0, max(len(share[0]), 1), self.lesson.at_once):
                loss = self._loss([array[start : start + self.lesson.at_once] for array in share])
                parts = torch.autograd.grad(loss / size, self.parameters)
                gradients.append(torch.cat([part.reshape(-1) for part in parts]))
                totals[0] += loss.detach()
            self.weights.grad = sum(gradients[1:], start=gradients[0])
            self.communicator.sum(self.weights.grad, "gradient")
            if self.schedule.max_gradient_norm:
                torch.nn.utils.clip_grad_norm_(self.weights, self.schedule.max_gradient_norm)
            self.optimizer.step()
            if self.scheduler:
                self.scheduler.step()
        with torch.no_grad():
            for _, share in self.validation.epoch(own):
                totals[1] += self._loss(share)
        self.communicator.sum(totals, "losses")
        if not totals.isfinite().all():
            raise UserError(f"The loss is not finite in epoch {self.epochs + 1}. Lower the learning rate.")
        counts = self.train.count, self.validation.count
        for losses, total, count in zip(self.losses.values(), totals.tolist(), counts, strict=True):
            losses.append(total / count)
        if self.epochs_since_best == 0:
            self.best.copy_(self.weights)

    def finish(self, name: str) -> Model:
        """Train to the end. Rank 0 saves a checkpoint after each epoch, and tells of it."""
        if self.communicator.rank == 0:
            print(
                f"{name}: from epoch {self.epochs}, on {self.communicator.size} x {self.device.partition(':')[0]}"
            )
        while not self.is_finished:
            self.run_epoch()
            if self.communicator.rank == 0:
                self._save()
                losses = ", ".join(f"{key} {values[-1]:.5f}" for key, values in self.losses.items())
                print(f"{name}: epoch {self.epochs}, {losses}")
        return self.model()

    def model(self) -> Model:
        """With the best weights so far."""
        self.weights.copy_(self.best)
        state = {key: tensor.cpu().numpy() for key, tensor in self.lesson.network.state_dict().items()}
        return Model(state, self.losses["train_loss"], self.losses["validation_loss"])

    def tidy(self) -> None:
        """Once the model is stored."""
        self.communicator.sum(torch.zeros(1), "done")  # no rank looks at the files any more
        if self.communicator.rank == 0:
            for path in (self.checkpoint, self.train.path, self.validation.path):
                path.unlink(missing_ok=True)
