"""Short runs of a given model in the test's own process, to see what the checks of the model make of it."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from raytrain_app.config.schema import TaskSettings
from raytrain_app.core.contract import Task
from raytrain_app.core.metrics import Term
from raytrain_app.engine.loop import Trainer
from raytrain_app.engine.trainer_io import TrainerIO
from raytrain_app.utils.storage import Location
from tests.support import toys


class Run(NamedTuple):
    trainer: Trainer
    warnings: list[str]

    @property
    def model(self):
        return self.trainer.state.model


def squared_error(model, samples):
    return (model(samples["x"][:, 1:]) - samples["y"]).square().mean(dim=1)


class FunctionTask(Task):
    """Has one token for each sample. Its model maps four values to five."""

    terms = (Term("fit", "sample"),)

    def __init__(self, factory, loss_fn=squared_error, metric_fn=None):
        super().__init__(TaskSettings(use="toy"), toys.SPEC)
        self.build_model = factory
        self._loss_fn = loss_fn
        self._metric_fn = metric_fn
        self.metrics = (Term("score", "sample"),) if metric_fn else ()

    @classmethod
    def layout(cls, settings):
        raise AssertionError("these tests make their own batches")

    def losses(self, model, samples):
        losses = {"fit": self._loss_fn(model, samples)}
        if samples.validating and self._metric_fn:
            losses["val/score"] = self._metric_fn(model, samples)
        return losses


def make_batch(step, size=12, codes=None):
    return replace(toys.make_batch(step, size, codes), masks={}, tokens={"sample": np.ones(size, np.int64)})


def train(task, *, steps=3, batch_fn=make_batch, folder=None, resumes_version_1=False, **sections):
    """Trains or resumes through `Trainer.run`, with a validation after every step."""
    metrics = []
    io = TrainerIO(
        batches=lambda steps_taken: map(batch_fn, range(steps_taken, steps)),
        validation=lambda: [batch_fn(1000)],
        send_metrics=metrics.append,
        folder=folder and Location.of(folder),
        resumes_version_1=resumes_version_1,
    )
    sections["train"] = {"steps": steps, "validate_every": 1} | sections.get("train", {})
    trainer = Trainer(task, toys.make_job(**sections), torch.device("cpu"), io)
    assert trainer.run()
    return Run(trainer, [warning for sent in metrics for warning in sent.warnings])
