"""Undoing whatever a user's code changes when it runs: tensors, Python attributes and random generators."""

import inspect
import random
from collections import deque
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from raytrain_app.core.contract import Task

# A module keeps its members in these dicts, whose names are no part of a member's dotted name.
_MODULE_DICTS = ("_parameters", "_buffers", "_modules")


class Snapshot:
    """A copy of all that the model and the task hold, and of the global random generators.

    A forward pass may change more than buffers. It may count its calls, fill a queue or update a frozen parameter. The
    tensors are copied to the host, so that the snapshot takes no device memory.
    """

    def __init__(self, model: nn.Module, task: Task, device: torch.device) -> None:
        # This has every tensor that was found, under its dotted name.
        self.tensors: dict[str, Tensor] = {}
        self._restore_fns: list[Callable[[], Any]] = []
        self._seen_ids: set[int] = set()

        # A scripted module does not keep these in its attributes.
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            self._save(tensor, name)
        self._save(model, "")
        self._save(task, "task")
        self._save(torch.default_generator, "")
        if device.type == "cuda":
            self._save(torch.cuda.default_generators[device.index or 0], "")
        self._restore_fns.append(partial(random.setstate, random.getstate()))
        self._restore_fns.append(partial(np.random.set_state, np.random.get_state()))

    def restore(self) -> None:
        """Puts everything back, in place. It may be called many times."""
        for restore_fn in self._restore_fns:
            restore_fn()

    def _save(self, value: Any, name: str) -> None:
        if isinstance(value, str | int | float | None) or id(value) in self._seen_ids:
            return
        self._seen_ids.add(id(value))
        if isinstance(value, Tensor):
            self._save_tensor(value, name)
        elif isinstance(value, dict):
            self._save_dict(value, name)
        elif isinstance(value, list | tuple | deque):
            if not isinstance(value, tuple):
                self._restore_fns.append(partial(_restore_sequence, value, list(value)))
            for index, item in enumerate(value):
                self._save(item, f"{name}[{index}]")
        elif _may_hold_state(value):
            self._save(vars(value), name)
        else:
            self._save_leaf(value)

    def _save_tensor(self, tensor: Tensor, name: str) -> None:
        if tensor.layout != torch.strided or tensor.is_meta:
            return
        self.tensors[name] = tensor
        if tensor.is_leaf:
            self._restore_fns.append(partial(tensor.requires_grad_, tensor.requires_grad))
        values = tensor.detach().to("cpu", copy=True)
        self._restore_fns.append(partial(_restore_tensor, tensor, data=tensor.data, values=values))

    def _save_dict(self, items: dict[Any, Any], name: str) -> None:
        self._restore_fns.append(partial(_restore_dict, items, dict(items)))
        for key, item in items.items():
            item_name = name if key in _MODULE_DICTS else f"{name}.{key}".removeprefix(".")
            self._save(item, item_name)

    def _save_leaf(self, value: Any) -> None:
        if isinstance(value, torch.Generator | np.random.RandomState):
            generator: Any = value
            self._restore_fns.append(partial(generator.set_state, generator.get_state()))
        elif isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
            self._restore_fns.append(partial(value.setstate, value.getstate()))
        elif isinstance(value, np.random.Generator):
            self._restore_fns.append(partial(setattr, value.bit_generator, "state", value.bit_generator.state))
        elif isinstance(value, np.ndarray) and value.flags.writeable:
            self._restore_fns.append(partial(np.copyto, value, value.copy()))
        elif isinstance(value, set):
            self._restore_fns.append(partial(_restore_set, value, set(value)))


def _may_hold_state(value: Any) -> bool:
    """Returns whether an object is a task or a callable instance, such as a module or a loss."""
    if isinstance(value, Task):
        return True
    is_code = inspect.isclass(value) or inspect.isroutine(value)
    return callable(value) and not is_code and hasattr(value, "__dict__")


def _restore_tensor(tensor: Tensor, *, data: Tensor, values: Tensor) -> None:
    if tensor.data_ptr() != data.data_ptr() or tensor.shape != data.shape:
        tensor.data = data
    # An unchanged tensor is not written to, because it may be an expanded view or read-only memory.
    values = values.to(data.device)
    if not torch.equal(data, values):
        data.copy_(values)


def _restore_dict(items: dict[Any, Any], saved: Mapping[Any, Any]) -> None:
    for key in items.keys() - saved.keys():
        del items[key]
    for key, item in saved.items():
        if key not in items or items[key] is not item:
            items[key] = item


def _restore_sequence(items: list[Any] | deque[Any], saved: list[Any]) -> None:
    if list(map(id, items)) != list(map(id, saved)):
        items.clear()
        items.extend(saved)


def _restore_set(items: set[Any], saved: set[Any]) -> None:
    items.clear()
    items.update(saved)
