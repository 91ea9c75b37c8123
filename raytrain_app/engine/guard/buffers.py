"""Saving and restoring a model's buffers, which a forward pass changes even if no update follows it."""

from typing import NamedTuple

import torch
from torch import Tensor, nn


class BufferSlot(NamedTuple):
    """Where a buffer is registered. A model may assign a new tensor to a buffer, so it is looked up on every use."""

    module: nn.Module
    name: str

    def get(self) -> Tensor | None:
        return self.module._buffers[self.name]

    def set(self, tensor: Tensor | None) -> None:
        self.module._buffers[self.name] = tensor

    @property
    def is_persistent(self) -> bool:
        return self.name not in self.module._non_persistent_buffers_set


class _SavedBuffer(NamedTuple):
    """The tensor that was in a slot, and a copy of the values that it had."""

    tensor: Tensor
    values: Tensor


class Buffers:
    """All buffers of a model, such as BatchNorm's running statistics."""

    def __init__(self, model: nn.Module) -> None:
        # A scripted module's `_buffers` is no dict, and can be iterated only through its methods.
        self._slots = [BufferSlot(module, name) for module in model.modules() for name, _ in module._buffers.items()]
        self._persistent_slots = [slot for slot in self._slots if slot.is_persistent]
        # A buffer that starts with infinities in it, such as an attention mask, is meant to have them.
        self._finite_slots = [slot for slot in self._persistent_slots if _is_finite_float(slot.get())]
        self._saved: list[_SavedBuffer | None] = []

    def persistent(self) -> list[Tensor]:
        """Returns the buffers that are part of the model's `state_dict`."""
        return _tensors_in(self._persistent_slots)

    def expected_finite(self) -> list[Tensor]:
        """Returns the buffers in which a NaN or an infinity is a fault."""
        return [tensor for tensor in _tensors_in(self._finite_slots) if tensor.numel()]

    def save(self) -> None:
        self._saved = [_save(slot) for slot in self._slots]

    @torch.no_grad()
    def restore(self) -> None:
        """Puts the buffers back as they were at the last `save`. It may be called many times for one `save`."""
        for slot, saved in zip(self._slots, self._saved, strict=True):
            if _is_resized_cache(slot, saved):
                continue
            if saved is None:
                slot.set(None)
            elif saved.tensor.is_contiguous():
                saved.tensor.resize_(saved.values.shape)
                saved.tensor.copy_(saved.values)
                slot.set(saved.tensor)
            else:
                # The tensor may be an expanded view, which cannot be written to.
                slot.set(saved.values.clone())


def _save(slot: BufferSlot) -> _SavedBuffer | None:
    tensor = slot.get()
    if tensor is None:
        return None
    return _SavedBuffer(tensor, tensor.detach().clone())


def _is_resized_cache(slot: BufferSlot, saved: _SavedBuffer | None) -> bool:
    """Returns whether a non-persistent buffer has been created or resized since it was saved.

    Such a buffer is a cache whose module remembers its new size, so undoing the change would break the module.
    """
    tensor = slot.get()
    if tensor is None or slot.is_persistent:
        return False
    return saved is None or tensor.shape != saved.values.shape


def _is_finite_float(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.is_floating_point() and bool(tensor.isfinite().all())


def _tensors_in(slots: list[BufferSlot]) -> list[Tensor]:
    tensors = [slot.get() for slot in slots]
    return [tensor for tensor in tensors if tensor is not None]
