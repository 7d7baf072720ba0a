"""Data-parallel Adam that can be stopped after any epoch and carried on with any number of ranks."""

import math
from collections.abc import Sequence
from pathlib import Path

import torch

from hpcsim.engine.arrays import load_arrays, save_arrays
from hpcsim.engine.errors import UserError
from hpcsim.engine.files import write_json
from hpcsim.engine.horovod import Team
from hpcsim.engine.lesson import Lesson, Model, Schedule
from hpcsim.engine.run import Run
from hpcsim.engine.streams import stream

BETAS, EPSILON = (0.9, 0.999), 1e-8
VALIDATION_BATCH = 2048


def learning_rate(schedule: Schedule, step: int, steps_per_epoch: int) -> float:
    if not schedule.anneal:
        return schedule.learning_rate
    cosine = (1 + math.cos(math.pi * (step - 1) / (schedule.max_epochs * steps_per_epoch))) / 2
    return schedule.learning_rate * min(step / steps_per_epoch, 1) * cosine


class Trainer:
    """All weights are views of one vector, so that a step takes one exchange and one update."""

    def __init__(self, lesson: Lesson, team: Team, device: torch.device) -> None:
        self.lesson, self.schedule, self.team, self.device = lesson, lesson.schedule, team, device
        self.parameters = list(lesson.network.to(device).parameters())
        self.weights = torch.nn.utils.parameters_to_vector(self.parameters).detach()
        torch.nn.utils.vector_to_parameters(self.weights, self.parameters)
        self.best = self.weights.clone()
        self.mean, self.square = torch.zeros_like(self.weights), torch.zeros_like(self.weights)
        self.train = [tensor.to(device) for tensor in lesson.train]
        self.validation = [tensor.to(device) for tensor in lesson.validation]
        self.losses: dict[str, list[float]] = {"train_loss": [], "validation_loss": []}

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

    def resume(self, checkpoint: Path) -> None:
        if found := load_arrays(checkpoint):
            arrays, self.losses = found
            for name, tensor in self.state.items():
                tensor.copy_(torch.from_numpy(arrays[name]))
        for name, tensor in self.state.items():
            self.team.broadcast(tensor, name)

    def save(self, checkpoint: Path) -> None:
        save_arrays(checkpoint, {name: t.cpu().numpy() for name, t in self.state.items()}, self.losses)

    def _adam(self, gradient: torch.Tensor, step: int, rate: float) -> None:
        """Written out, because the first step of torch.optim imports a compiler, which takes seconds."""
        if limit := self.schedule.max_gradient_norm:
            gradient *= (limit / gradient.norm()).clamp(max=1)
        self.mean.lerp_(gradient, 1 - BETAS[0])
        self.square.mul_(BETAS[1]).addcmul_(gradient, gradient, value=1 - BETAS[1])
        scale = self.square.sqrt().div_(math.sqrt(1 - BETAS[1] ** step)).add_(EPSILON)
        self.weights.mul_(1 - rate * self.schedule.weight_decay)
        self.weights.addcdiv_(self.mean, scale, value=-rate / (1 - BETAS[0] ** step))

    def _share_of_loss(self, data: Sequence[torch.Tensor], batch: torch.Tensor) -> torch.Tensor:
        share = batch[self.team.rank :: self.team.size]
        if len(share) == 0:  # more ranks than samples in the last batch
            return 0 * self.lesson.loss(*(tensor[:1] for tensor in data)).sum()
        return self.lesson.loss(*(tensor.index_select(0, share) for tensor in data)).sum()

    def run_epoch(self) -> None:
        counts = len(self.train[0]), len(self.validation[0])
        order = stream(self.schedule.seed, "train", "order", self.epochs).permutation(counts[0])
        batches = torch.from_numpy(order).to(self.device).split(self.schedule.batch_size)
        totals = torch.zeros(2, dtype=torch.float64, device=self.device)
        for step, batch in enumerate(batches, self.epochs * len(batches) + 1):
            loss = self._share_of_loss(self.train, batch)
            parts = torch.autograd.grad(loss / len(batch), self.parameters)
            gradient = torch.cat([part.reshape(-1) for part in parts])
            self.team.sum(gradient, "gradient")
            self._adam(gradient, step, learning_rate(self.schedule, step, len(batches)))
            totals[0] += loss.detach()
        with torch.no_grad():
            for batch in torch.arange(counts[1], device=self.device).split(VALIDATION_BATCH * self.team.size):
                totals[1] += self._share_of_loss(self.validation, batch)
        self.team.sum(totals, "losses")
        if not totals.isfinite().all():
            raise UserError(f"The loss is not finite in epoch {self.epochs + 1}. Lower the learning rate.")
        for losses, total, count in zip(self.losses.values(), totals.tolist(), counts, strict=True):
            losses.append(total / count)
        if self.epochs_since_best == 0:
            self.best.copy_(self.weights)

    def best_model(self) -> Model:
        self.weights.copy_(self.best)
        state = {name: tensor.cpu().numpy() for name, tensor in self.lesson.network.state_dict().items()}
        return Model(state, **self.losses)


def _train(run: Run, name: str, team: Team, device: torch.device) -> None:
    torch.manual_seed(run.job.seed % 2**63)
    trainer = Trainer(run.study.lesson(name, run.reduced), team, device)
    checkpoint = run.model_records(name) / "checkpoint.safetensors"
    trainer.resume(checkpoint)
    if team.rank == 0:
        print(f"{name}: from epoch {trainer.epochs}, on {team.size} x {device.type}")
    while not trainer.is_finished:
        trainer.run_epoch()
        if team.rank == 0:
            trainer.save(checkpoint)
            progress = {"epochs": trainer.epochs, "max_epochs": trainer.schedule.max_epochs}
            write_json(checkpoint.with_name("progress.json"), progress)
            losses = ", ".join(f"{key} {values[-1]:.5f}" for key, values in trainer.losses.items())
            print(f"{name}: epoch {trainer.epochs}, {losses}")
    if team.rank == 0:
        notes = trainer.losses | {"settings": run.products[f"models/{name}"].values}
        save_arrays(run.model_path(name), trainer.best_model().state, notes)
        checkpoint.unlink()


def train_all(run: Run, names: Sequence[str], size: int) -> None:
    team = Team(size)
    torch.set_flush_denormal(True)
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    device = torch.device("cuda", team.local_rank % gpus) if gpus else torch.device("cpu")
    for name in names:
        _train(run, name, team, device)
    team.close()
