"""Saving and restoring the Python state that modules expose through `get_extra_state` and `set_extra_state`."""

import math
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from raytrain_app.errors import JobError
from raytrain_app.model_state.encoding import decode, encode
from raytrain_app.model_state.exported import modules_with_extra_state
from raytrain_app.model_state.sparse import parts_of


class ExtraState:
    """The extra state of all of a model's modules. Values are kept encoded, so they share no memory with the model."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self.modules = modules_with_extra_state(model)
        # These are the keys of the states that this rank has seen a forward pass change.
        self.changing_names: set[str] = set()
        self._device = device
        self._saved: dict[str, bytes] = {}
        self._saved_nonfinite_kinds: dict[str, set[str]] = {}

    def read(self) -> dict[str, bytes]:
        """Returns each module's state by its key in the state dict. Raises JobError if one cannot be stored."""
        return {name: encode(module.get_extra_state(), name) for name, module in self.modules.items()}

    def write(self, states: Mapping[str, bytes]) -> None:
        for name, data in states.items():
            self.modules[name].set_extra_state(decode(data, self._device))

    def save(self) -> None:
        for name, module in self.modules.items():
            value = module.get_extra_state()
            self._saved[name] = encode(value, name)
            self._saved_nonfinite_kinds[name] = _nonfinite_kinds(value)

    def changed_names(self) -> list[str]:
        """Returns the keys of the states that differ from those at the last `save`."""
        names = [name for name in self._saved if self._differs(name)]
        self.changing_names.update(names)
        return names

    def restore(self) -> None:
        for name in self.changed_names():
            self.write({name: self._saved[name]})

    def has_become_nonfinite(self) -> bool:
        """Returns whether a state has gained its first NaN or infinity since the last `save`."""
        return any(
            _nonfinite_kinds(self.modules[name].get_extra_state()) - saved_kinds
            for name, saved_kinds in self._saved_nonfinite_kinds.items()
        )

    def _differs(self, name: str) -> bool:
        with suppress(JobError):
            return encode(self.modules[name].get_extra_state(), name) != self._saved[name]
        return True


def _nonfinite_kinds(value: Any) -> set[str]:
    """Returns which of "nan" and "inf" a value holds. A Python float may rightly be infinite, as a best loss is."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple | deque):
        return {kind for item in value for kind in _nonfinite_kinds(item)}
    if isinstance(value, float | np.floating):
        return {"nan"} if math.isnan(value) else set()
    if isinstance(value, np.ndarray) and value.dtype.kind in "fc":
        found = {"nan": bool(np.isnan(value).any()), "inf": bool(np.isinf(value).any())}
    elif isinstance(value, Tensor) and value.element_size() > 1:
        values = parts_of(value)[-1]
        found = {"nan": bool(values.isnan().any()), "inf": bool(values.isinf().any())}
    else:
        return set()
    return {kind for kind, is_found in found.items() if is_found}
