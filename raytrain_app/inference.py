"""Loads a trained model for inference. This needs neither Ray, wandb nor the dataset."""

import os
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

import numpy as np
import torch
from torch import nn

from raytrain_app.config import live
from raytrain_app.config.finetune import Finetune
from raytrain_app.core.contract import Task, seed_everything
from raytrain_app.core.spec import DataSpec
from raytrain_app.errors import JobError
from raytrain_app.export import find_export, read_meta
from raytrain_app.finetune.adapt import adapt
from raytrain_app.model_state.exported import load_state, read_state
from raytrain_app.tasks import find_task
from raytrain_app.utils.storage import Location


class Trained:
    """What `load` returns. `model` is the `nn.Module` in evaluation mode, and `meta` is the export's meta.json."""

    def __init__(self, task: Task, model: nn.Module, meta: dict[str, Any]) -> None:
        self.task = task
        self.model = model
        self.meta = meta

    def predict(self, **inputs: Any) -> Any:
        """Calls the task's `predict` without gradients. The task decides which inputs it takes."""
        with torch.no_grad():
            return self.task.predict(self.model, **inputs)


def load(
    path: str | os.PathLike[str],
    *,
    weights: Literal["ema", "model"] | None = None,
    model: Any = None,
    task: type[Task] | None = None,
    device: str = "cpu",
) -> Trained:
    """Loads a run's `best/`, or its `final/` if it has no `best/`. `path` may also be one of those two folders.

    It loads the EMA weights if there are any, unless `weights` chooses. A run does not store the Python objects that
    were passed to `train`, so pass them again here: `model` is a factory or a module, and `task` is a class.
    """
    folder = find_export(Location.of(path))
    meta = read_meta(folder)
    task_section = dict(meta["task"])
    live_objects = _placeholders_for_unused_objects(task_section)
    if model is not None:
        task_section["model"] = live.replace_objects(model, live_objects)
    if task is not None:
        task_section["use"] = live.replace_objects(task, live_objects)

    # A model may draw random values that it does not save. The run's seed makes them come out as in training.
    with live.registered(live_objects), _temporary_seed(meta["seed"]):
        task_class, settings = find_task(task_section)
        task_instance = task_class(settings, DataSpec.model_validate(meta["data"]))
        module = task_instance.rebuild_model(meta["model"]).float()
        adapt(module, Finetune.model_validate(meta.get("finetune", {})))
    state = read_state(folder, meta, device=torch.device(device), weights=weights)
    try:
        load_state(module, state)
    except RuntimeError as error:
        raise JobError(f"The weights in {folder} do not fit the model. Has its code changed?\n{error}") from None
    return Trained(task_instance, module.to(device).eval(), meta)


def _placeholders_for_unused_objects(task_section: dict[str, Any]) -> dict[str, Any]:
    """Returns a placeholder for each Python object that `train` was passed and prediction does not need.

    These are losses and metrics. The task looks them up when it is built, but `predict` never calls them.
    """
    needed_names = live.names_in([task_section["use"], task_section["model"], task_section["model_args"]])
    return {name: _raise_not_stored for name in live.names_in(task_section) if name not in needed_names}


def _raise_not_stored(*_: Any) -> None:
    raise JobError("This was a Python object passed to raytrain_app.train, and it was not stored with the run.")


@contextmanager
def _temporary_seed(seed: int) -> Iterator[None]:
    """Seeds the CPU's random generators, and gives them back their earlier states afterwards."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    torch_state = torch.get_rng_state()
    seed_everything(seed)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_rng_state(torch_state)
