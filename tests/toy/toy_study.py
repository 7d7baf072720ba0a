"""A third study, which knows hpcsim only through its Protocol: the slope of a noisy line."""

import numpy as np
import pandas as pd
import torch
import xarray as xr

from hpcsim.engine.job import Job, Settings, recorded
from hpcsim.engine.report.page import Page, Section
from hpcsim.engine.streams import stream
from hpcsim.engine.study import Group, Study, Table, Variable
from hpcsim.engine.training.lesson import Lesson, Schedule
from hpcsim.engine.training.model import Context

X = np.linspace(-1, 1, 16)


class Simulation(Settings):
    realizations: int = 400
    features: int = 16  # the data, padded with zeros


class Training(Settings):
    max_epochs: int = 30
    batch_size: int = 32


class ToyJob(Job):
    simulation: Simulation = Simulation()
    training: Training = Training()


def network(features):
    return torch.nn.Linear(features, 1)


def centred(data, features):
    return np.pad(data - data.mean(axis=1, keepdims=True), ((0, 0), (0, features - len(X)))).astype("f4")


class Slope:
    def __init__(self, model):
        self.features = model.context.notes["features"]
        self.network = model.load_into(network(self.features))

    def apply(self, data):
        slope = self.network(torch.from_numpy(centred(data[None], self.features))).item()
        return xr.Dataset({"slope": slope}, attrs={"assumptions": ["It is a line."], "cautions": []})

    def apply_files(self, files, options):
        return self.apply(np.loadtxt(files[0]))


class ToyStudy(Study):
    job_type = ToyJob

    def __init__(self, job):
        self.job, self.features = job, job.simulation.features

    def _group(self, name, width):
        variables = {
            "slope": Variable({}, "float32", "1"),
            name: Variable({name + "_point": width}, "float32", "1"),
        }
        count = self.job.simulation.realizations
        settings = {"seed": self.job.seed, "simulation": recorded(self.job.simulation)}
        return [Group("train", settings, [Table("realization", count, min(count // 4, 1000), variables)])]

    def simulated(self):
        return self._group("data", len(X))

    def simulate(self, group, axis, rows):
        draws = np.array(
            [stream(self.job.seed, group, "line", row).standard_normal(2 + len(X)) for row in rows]
        )
        return {"slope": draws[:, 0], "data": draws[:, :1] * X + 5 * draws[:, 1:2] + 0.1 * draws[:, 2:]}

    def reduced(self):
        return self._group("centred", self.features)

    def reduce(self, group, axis, rows, sims):
        data, slope = (sims.read(group, name, rows) for name in ("data", "slope"))
        return {"slope": slope, "centred": centred(data, self.features)}

    def models(self):
        return {"line": recorded(self.job.training)}

    def lesson(self, model, reduced):
        net, (held, *spans) = network(self.features), reduced.spans("train", "slope")

        def pieces(spans):
            return lambda: (
                [reduced.read("train", name, rows) for name in ("centred", "slope")] for rows in spans
            )

        return Lesson(
            network=net,
            loss=lambda data, slope: (net(data)[:, 0] - slope) ** 2,
            train=pieces(spans),
            validation=pieces([held]),
            schedule=Schedule(learning_rate=0.05, seed=0, anneal=True, **self.job.training.model_dump()),
        )

    def context(self, model, sims):
        return Context(notes={"features": self.features})

    def report(self, results):
        metrics = pd.DataFrame(
            {"metric": ["rms"], "value": [min(results.model("line").validation_loss) ** 0.5]}
        )
        return Page(
            title="Slopes", headline="Done.", sections=[Section("Scores", [metrics])], metrics=metrics
        )

    @staticmethod
    def estimator(model, sources):
        return Slope(model)

    @staticmethod
    def page(result):
        slope = float(result.slope)
        return Page(
            title="A slope",
            headline=f"{slope:.2f}",
            sections=[],
            assumptions=result.assumptions,
            result={"slope": slope},
        )
