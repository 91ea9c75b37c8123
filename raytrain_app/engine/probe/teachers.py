"""Keeps a part in evaluation mode while it runs without gradients, although its parameters were never frozen."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from torch import nn

from raytrain_app.engine.modes import TrainingModes
from raytrain_app.engine.parallel.replica import Replica


class Teachers:
    """The probe finds these parts once, and checkpoints hold their names, so a restart cannot change their modes."""

    def __init__(self, replica: Replica, modes: TrainingModes) -> None:
        self._model = replica.task_runner.model
        self._trained_parameters = replica.trained_parameters
        self._modes = modes
        # This is false until the probe has looked for teachers, or a checkpoint has named them.
        self.are_known = False
        self._flags_by_part: dict[nn.Module, np.ndarray] = {}

    def set_parts(self, parts: Collection[nn.Module]) -> None:
        if parts or self._flags_by_part:
            self._modes.apply(frozen_parts=parts)
        self._flags_by_part = {part: self.parameter_flags(part) for part in parts}

    def parameter_flags(self, part: nn.Module) -> np.ndarray:
        """Returns a flag for each trained parameter of the model, which is true if the part has it."""
        part_ids = {id(parameter) for parameter in part.parameters()}
        return np.array([id(parameter) in part_ids for parameter in self._trained_parameters])

    def record_step(self, used_parameters: np.ndarray | None) -> None:
        """Puts a part into training mode once it has had a gradient, as a backbone does after its warm-up."""
        if used_parameters is None:
            return
        remaining = [part for part, flags in self._flags_by_part.items() if not used_parameters[flags].any()]
        if len(remaining) < len(self._flags_by_part):
            self.set_parts(remaining)

    def state_dict(self) -> dict[str, Any]:
        names = [name for name, module in self._model.named_modules() if module in self._flags_by_part]
        return {"names": names, "are_known": self.are_known}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self.set_parts([module for name, module in self._model.named_modules() if name in state_dict["names"]])
        self.are_known = state_dict.get("are_known", True)
