"""A model's buffers, which a forward pass changes even when its step is then refused."""

import torch
from torch import Tensor, nn


class Buffers:
    """Buffers are looked up by module and name each time, since a model may assign new tensors to them."""

    def __init__(self, model: nn.Module) -> None:
        self._slots = [(module, name) for module in model.modules() for name in module._buffers]
        self._persistent = [(m, name) for m, name in self._slots if name not in m._non_persistent_buffers_set]
        # A buffer that starts with infinities in it, such as an attention mask, is meant to have them.
        self._watched = [
            (module, name)
            for module, name in self._persistent
            if (tensor := module._buffers[name]) is not None and tensor.is_floating_point() and tensor.isfinite().all()
        ]
        self._saved: list[tuple[Tensor, Tensor] | None] = []

    def persistent(self) -> list[Tensor]:
        return _present(self._persistent)

    def watched(self) -> list[Tensor]:
        return [tensor for tensor in _present(self._watched) if tensor.numel()]

    def save(self) -> None:
        tensors = (module._buffers[name] for module, name in self._slots)
        self._saved = [None if tensor is None else (tensor, tensor.detach().clone()) for tensor in tensors]

    @torch.no_grad()
    def restore(self) -> None:
        for (module, name), saved in zip(self._slots, self._saved, strict=True):
            now = module._buffers[name]
            grown = now is not None and (saved is None or now.shape != saved[1].shape)
            if grown and name in module._non_persistent_buffers_set:
                continue  # a cache, whose module remembers its new size
            if saved and not saved[0].is_contiguous():  # it may be an expanded view, which cannot be written to
                module._buffers[name] = saved[1].clone()
            else:
                module._buffers[name] = saved[0].resize_(saved[1].shape).copy_(saved[1]) if saved else None


def _present(slots: list[tuple[nn.Module, str]]) -> list[Tensor]:
    return [tensor for module, name in slots if (tensor := module._buffers[name]) is not None]
