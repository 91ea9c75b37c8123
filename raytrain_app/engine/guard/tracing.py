"""Watching one pass to see in which rows a NaN or an infinity begins, before it spreads to other rows or to weights."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from raytrain_app.engine.guard.layers import Call, CallMode, has_rows


class RowTracer(CallMode):
    """Notes the rows that are not finite in the inputs of a model's layers, and in the gradients of their outputs."""

    def __init__(self, row_count: int) -> None:
        super().__init__()
        self._row_count = row_count
        # These two have a tensor of flags for each tensor that the pass computed, in that order. Nothing is read from
        # the device until the pass is over.
        self._input_flags: list[Tensor] = []
        self._gradient_flags: list[Tensor] = []
        # This has a flag for each call that mixes rows, which is true if its input was not finite.
        self._mixed_flags: list[Tensor] = []
        self._is_forward_over = False

    def run(self, call: Call) -> Any:
        # What follows the backward pass is the guard's own sum of the gradients, which says nothing about the rows.
        self._is_forward_over |= call.function is Tensor.backward
        if self._is_forward_over:
            return call.run()

        is_layer = call.has_trained_weight or call.normalises_by_batch
        mixes_rows = call.normalises_by_batch or call.reduces_first_axis
        if (is_layer or mixes_rows) and has_rows(call.input, self._row_count):
            self._input_flags.append(_flag_rows(call.input, self._row_count))
        # A layer may mix only some of the rows, as the head of one embodiment does.
        if mixes_rows and has_rows(call.input, 1):
            self._mixed_flags.append(_flag_rows(call.input, 1))

        output = call.run()
        if is_layer and has_rows(output, self._row_count) and output.requires_grad:
            output.register_hook(self._note_gradient)
        return output

    def clear(self) -> None:
        self._input_flags.clear()
        self._gradient_flags.clear()
        self._mixed_flags.clear()

    def has_mixed_bad_rows(self) -> bool:
        """Returns whether a layer such as BatchNorm met a value that is not finite, and so spoilt sound rows."""
        return bool(self._mixed_flags) and bool(_read(self._mixed_flags).any())

    def suspects(self) -> np.ndarray | None:
        """Flags the bad rows of the first tensor that had any. Returns None if none had, or if all its rows were bad.

        This is only a guess. A model may put its rows on any axis and in any order, and a mask's infinity is harmless.
        """
        if not self._input_flags and not self._gradient_flags:
            return None
        for flags in _read([*self._input_flags, *self._gradient_flags]):
            if flags.any():
                return None if flags.all() else flags
        return None

    def _note_gradient(self, gradient: Tensor) -> None:
        if has_rows(gradient, self._row_count):
            self._gradient_flags.append(_flag_rows(gradient, self._row_count))


def _flag_rows(tensor: Tensor, row_count: int) -> Tensor:
    # Zero times a value is a NaN unless the value is finite. On the CPU, this is much faster than `isfinite`.
    return torch.isnan((tensor.detach() * 0).reshape(row_count, -1).sum(dim=1))


def _read(flags: list[Tensor]) -> np.ndarray:
    return torch.stack([item.to(flags[0].device) for item in flags]).cpu().numpy()
