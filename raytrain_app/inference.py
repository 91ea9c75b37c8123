"""A trained model, opened without Ray, wandb or the dataset."""

import os
from typing import Any, Literal

import torch
from torch import nn

from raytrain_app.contract import Task
from raytrain_app.errors import JobError
from raytrain_app.export import export_of, read_meta, read_weights
from raytrain_app.spec import DataSpec
from raytrain_app.storage import Location
from raytrain_app.tasks import find_task


class Trained:
    """`model` is the `nn.Module`, in evaluation mode, and `meta` is the export's meta.json."""

    def __init__(self, task: Task, model: nn.Module, meta: dict[str, Any]) -> None:
        self._task = task
        self.model = model
        self.meta = meta

    def predict(self, **inputs: Any) -> Any:
        with torch.no_grad():
            return self._task.predict(self.model, **inputs)


def load(
    path: str | os.PathLike[str], *, weights: Literal["ema", "model"] | None = None, device: str = "cpu"
) -> Trained:
    """Opens a run's `best/`, else its `final/`, or one of those folders itself. EMA weights are preferred."""
    folder = export_of(Location.of(path))
    meta = read_meta(folder)
    task_class, settings = find_task(meta["task"])
    task = task_class(settings, DataSpec.model_validate(meta["data"]))
    model = task.build_model().float()
    try:
        model.load_state_dict(read_weights(folder, meta, weights))
    except RuntimeError as error:
        raise JobError(f"The weights in {folder} do not fit the model. Has its code changed?\n{error}") from None
    return Trained(task, model.to(device).eval(), meta)
