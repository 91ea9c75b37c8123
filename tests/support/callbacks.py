"""Callbacks that jobs in the tests name, and a reader of TensorBoard's files."""

import json
import math
import random
import struct
from pathlib import Path

import numpy as np
import torch

import raytrain_app

NAME = "tests.support.callbacks"
# This score peaks at step 6, equals its peak at step 10, and passes it at step 14.
SCORES = {2: 0.1, 4: math.nan, 6: 0.5, 8: 0.4, 10: 0.5, 12: 0.3, 14: 0.9, 16: 0.2, 18: 0.2, 20: 0.2}


class Recorder(raytrain_app.Callback):
    """Keeps the steps of all its calls, and a sum of random draws. Rank 0 writes them to recorded.json in the end."""

    def __init__(self):
        self.calls = {"start": [], "step": [], "validation": [], "end": []}
        self.draws = torch.zeros(2)
        self.on_rank_zero = 0

    def on_train_start(self, run):
        self.is_ready = True
        self.calls["start"].append(run.step)

    def on_step_end(self, run):
        assert self.is_ready
        self.calls["step"].append(run.step)
        self.draws += torch.rand(2)
        if run.rank == 0 and run.step % 2:
            self.on_rank_zero += 1

    def on_validation_end(self, run):
        self.calls["validation"].append(run.step)

    def on_train_end(self, run):
        self.calls["end"].append(run.step)
        run.log({"steps_seen": len(self.calls["step"])})
        if run.rank == 0:
            values = self.calls | {"draws": self.draws.tolist(), "on_rank_zero": self.on_rank_zero}
            Path(run.folder, "recorded.json").write_text(json.dumps(values))

    def state_dict(self):
        return {"calls": self.calls, "draws": self.draws, "on_rank_zero": self.on_rank_zero}

    def load_state_dict(self, state_dict):
        self.calls = state_dict["calls"]
        self.draws = state_dict["draws"]
        self.on_rank_zero = state_dict["on_rank_zero"]


def recorded(folder):
    return json.loads((folder / "recorded.json").read_text())


class Scorer(raytrain_app.Callback):
    validation_metrics = ("val/score",)

    def on_validation_end(self, run):
        run.log({"val/score": SCORES.get(run.step, 0.0)})


class Stopper(raytrain_app.Callback):
    """Only the last rank asks for the stop."""

    def __init__(self, hook="on_step_end", step=7):
        self._hook = hook
        self._step = step

    def _stop_if_due(self, hook, run):
        if (hook, run.step, run.rank) == (self._hook, self._step, run.world_size - 1):
            run.stop()

    def on_train_start(self, run):
        self._stop_if_due("on_train_start", run)

    def on_step_end(self, run):
        self._stop_if_due("on_step_end", run)

    def on_validation_end(self, run):
        self._stop_if_due("on_validation_end", run)


stop_at_start = Stopper("on_train_start", 0)
stop_at_validation = Stopper("on_validation_end", 10)
stop_at_5 = Stopper(step=5)


class Meddler(raytrain_app.Callback):
    """Does all that a hook may do to a model, in every hook."""

    def _meddle(self, run):
        model = run.model
        x = torch.randn(8, 5) * torch.tensor([0, 1, 1, 1, 1])
        model.train()
        model(x).sum().backward()
        model.zero_grad()
        model.eval()
        random.random()
        np.random.seed(run.rank)

    on_train_start = on_step_end = on_validation_end = on_train_end = _meddle


class Mover(raytrain_app.Callback):
    """To autograd, this is the same as a trip from a GPU to the CPU and back."""

    def on_step_end(self, run):
        if run.rank == 0:
            run.model.double().float()


class GradientSwitch(raytrain_app.Callback):
    def on_step_end(self, run):
        torch.set_grad_enabled(False)


class DropoutRamp(raytrain_app.Callback):
    def on_step_end(self, run):
        run.model.drop.p = run.step / 50


class ResumableDropoutRamp(DropoutRamp):
    on_train_start = DropoutRamp.on_step_end


def normalised_net():
    layers = [torch.nn.Linear(5, 8), torch.nn.BatchNorm1d(8), torch.nn.Dropout(0.3), torch.nn.Linear(8, 2)]
    return torch.nn.Sequential(*layers)


class Logger(raytrain_app.Callback):
    def on_step_end(self, run):
        if run.step == 3:
            run.log({"rank": run.rank, f"from/{run.rank}": np.float32(0.5), "tensor": torch.tensor([2.0])})
            run.log({"nan": math.nan, "text": "3", "vector": torch.ones(2), "train/loss": 0, 5: 1})
            run.log([1])
        if run.step <= 5:
            run.log({"step_loss": run.metrics["train/loss"]})

    def on_validation_end(self, run):
        run.log(
            {"val/copy": run.metrics["val/loss"], "bias": run.model.second.bias[0], "is_training": run.model.training}
        )


class Raiser(raytrain_app.Callback):
    def on_step_end(self, run):
        if run.step == 2 and run.rank == 1:
            raise ConnectionError("the chat server is down")


class Clipper(raytrain_app.Callback):
    def on_step_end(self, run):
        run.model.first.weight.data.clamp_(-0.1, 0.1)


class Freezer(raytrain_app.Callback):
    def on_step_end(self, run):
        run.model.first.requires_grad_(False)


class Hoarder(Recorder):
    def state_dict(self):
        return super().state_dict() | {"path": Path("x") if self.calls["step"] else None}


class Forgetful(raytrain_app.Callback):
    def state_dict(self):
        return {}


class Demanding(raytrain_app.Callback):
    def __init__(self, every):
        self.every = every


class Misspelt(raytrain_app.Callback):
    def on_epoch_end(self, run):
        pass


def overshoot(prediction, target):
    """A metric that is highest early in a run, when the loss is not at its lowest."""
    return (prediction - target).abs()


def tensorboard_rows(files):
    """Returns the scalars in the contents of event files, as rows. Each record is framed by its length and two CRCs."""
    from tensorboardX.proto.event_pb2 import Event

    rows = []
    for data in files:
        position = 0
        while position < len(data):
            (length,) = struct.unpack_from("<Q", data, position)
            event = Event.FromString(data[position + 12 : position + 12 + length])
            position += length + 16
            if event.HasField("summary"):
                rows.append({"global_step": event.step} | {item.tag: item.simple_value for item in event.summary.value})
    return rows
