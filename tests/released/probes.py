"""A user's task and models that write down what the engine hands them. Each is given a folder for its notes."""

import json
from pathlib import Path

import numpy as np
import torch
from torch import nn

from raytrain_app import Chunks, Sequences, Table, Task, TaskSettings, Term, Tokens
from tests.released.signatures import describe_instance, describe_value


def _note(folder, name, describe):
    """Keeps the first note of each name."""
    file = Path(folder, f"{name}.json")
    if not file.exists():
        file.write_text(json.dumps(describe()))


class ProbeSettings(TaskSettings):
    reads: str
    notes: str


class ProbeTask(Task):
    Settings = ProbeSettings
    default_model = staticmethod(lambda: nn.Linear(1, 1))

    def __init__(self, settings, data):
        super().__init__(settings, data)
        kind = {"table": "target", "chunks": "action", "sequences": "foundation"}[settings.reads]
        self.terms = [Term("probe", kind)]
        self._column = "shift_labels" if kind == "foundation" else kind

    @classmethod
    def layout(cls, settings):
        return {
            "table": Table(("x", "target"), {"target": Tokens("target")}, ("timestep",)),
            "chunks": Chunks(3, {"policy": 1.0, "wam": 1.0}, 2, 16),
            "sequences": Sequences(),
        }[settings.reads]

    def losses(self, model, samples):
        _note(self.settings.notes, "data", self._describe_data)
        _note(self.settings.notes, "validation" if samples.validating else "training", lambda: _describe(samples))
        values = samples[self._column].float()
        return {"probe": model(values[..., None])[..., 0].square()}

    def picture(self, model, samples):
        _note(self.settings.notes, "picture", lambda: {"columns": describe_value(dict(samples))})

    def _describe_data(self):
        data = self.data
        parts = {"DataSpec": data, "Column": next(iter(data.columns.values()))}
        for robot in data.robots.values():
            parts |= {"Robot": robot, "Normaliser": robot.state}
        described = {name: describe_instance(part) for name, part in parts.items()}
        return described | {"values": data.model_dump(mode="json")}


def _describe(samples):
    noise = samples.noise
    draws = [noise.uniform(), noise.uniform(2), noise.normal(2), noise.on_host()]
    return {
        "Samples": describe_instance(samples),
        "columns": describe_value(dict(samples)),
        "masks": describe_value(samples.masks),
        "embodiment": samples.embodiment.tolist(),
        "groups": {str(robot): rows.tolist() for robot, rows in samples.groups.items()},
        "validating": samples.validating,
        "host": describe_instance(samples.host) | {"rows": len(samples.host)},
        "host arrays": {
            group: describe_value(getattr(samples.host, group))
            for group in ("inputs", "masks", "tokens", "tags", "lengths")
        },
        "moved": describe_value(samples.move(np.arange(3))),
        "noise": describe_instance(noise),
        "draws": [{"is": describe_value(each), "values": each[:3].tolist()} for each in draws],
    }


class _Spy(nn.Module):
    """Notes its factory's arguments and its first call. `answer` makes an output of the right shape from the inputs."""

    def __init__(self, notes, offered, answer):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(()))
        self._notes, self._answer = notes, answer
        _note(notes, "offered", lambda: describe_value(offered))

    def forward(self, *arguments, **keywords):
        # A user's `forward` takes only these, so not even an addition may pass.
        call = {"arguments": describe_value(arguments), "keywords": describe_value(sorted(keywords.items()))}
        _note(self._notes, "call", lambda: call)
        return self._answer(self.gain, *arguments, **keywords)


def supervised(x_shape, target_shape, notes):
    offered = {"x_shape": x_shape, "target_shape": target_shape}
    return _Spy(notes, offered, lambda gain, x, timestep: gain * x[:, : target_shape[0]])


def diffusion(target_shape, x_shape, spatial_dim, notes):
    offered = {"target_shape": target_shape, "x_shape": x_shape, "spatial_dim": spatial_dim}
    return _Spy(notes, offered, lambda gain, noised, time, conditioned: gain * noised)


def causal_lm(vocab_size, notes):
    return _Spy(notes, {"vocab_size": vocab_size}, lambda gain, ids: gain * nn.functional.one_hot(ids, vocab_size))


def policy(embodiments, horizon, inputs, notes):
    offered = {"embodiments": embodiments, "horizon": horizon, "inputs": inputs}
    return _Spy(notes, offered, lambda gain, observation, actions, time, states: (gain * actions, gain * states))
