"""A trained model, opened without Ray, wandb or the dataset."""

import os
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

import numpy as np
import torch
from torch import nn

from raytrain_app.config import live
from raytrain_app.core.contract import Task, seed_everything
from raytrain_app.core.spec import DataSpec
from raytrain_app.errors import JobError
from raytrain_app.export import find_export, read_meta, read_weights
from raytrain_app.tasks import find_task
from raytrain_app.utils.storage import Location


class TrainedModel:
    """`model` is the `nn.Module`, in evaluation mode, and `meta` is the export's meta.json."""

    def __init__(self, task: Task, model: nn.Module, meta: dict[str, Any]) -> None:
        self.task = task
        self.model = model
        self.meta = meta

    def predict(self, **inputs: Any) -> Any:
        with torch.no_grad():
            return self.task.predict(self.model, **inputs)


def load(
    path: str | os.PathLike[str],
    *,
    weights: Literal["ema", "model"] | None = None,
    model: Any = None,
    task: type[Task] | None = None,
    device: str = "cpu",
) -> TrainedModel:
    """Opens a run's `best/`, else its `final/`, or one of those folders itself. EMA weights are preferred.

    `model`, a factory or a module, and `task`, a class, stand in for objects that were passed to `train`.
    """
    folder = find_export(Location.of(path))
    meta = read_meta(folder)
    section = dict(meta["task"])
    # Losses and metrics that were live objects are not needed to predict.
    needed = live.names_in([section["use"], section["model"], section["model_args"]])
    objects: dict[str, Any] = {name: _not_stored for name in live.names_in(section) if name not in needed}
    section |= {
        key: live.replace_objects(given, objects)
        for key, given in (("model", model), ("use", task))
        if given is not None
    }
    with live.registered(objects), _seeded(meta["seed"]):
        task_class, settings = find_task(section)
        built = task_class(settings, DataSpec.model_validate(meta["data"]))
        module = built.rebuild_model(meta["model"]).float()
    try:
        module.load_state_dict(read_weights(folder, meta, weights))
    except RuntimeError as error:
        raise JobError(f"The weights in {folder} do not fit the model. Has its code changed?\n{error}") from None
    return TrainedModel(built, module.to(device).eval(), meta)


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """What a model draws at random and does not save must come out as in training. The caller's state is kept."""
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    seed_everything(seed)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])


def _not_stored(*_: Any) -> None:
    raise JobError("This was a Python object passed to raytrain_app.train, and it was not stored with the run.")
