"""Copying the next batch to the GPU while the GPU computes this one."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from raytrain_app.core.batch import Batch
from raytrain_app.core.contract import to_device
from raytrain_app.engine.memory import is_oom


class _DeviceCopy(NamedTuple):
    """A tensor on the device, and the array that it was copied from. Holding the array keeps its `id` unique."""

    array: np.ndarray
    tensor: Tensor


class DevicePrefetcher:
    """Copies one batch ahead, on a CUDA stream of its own. On any other device it does nothing."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._copies: list[_DeviceCopy] = []

    def start(self, batch: Batch) -> None:
        """Starts to copy a batch, in place of any earlier one.

        If memory runs out, nothing is kept. The batch is then copied in its own step, where the guard can recover.
        """
        self.clear()
        if self._stream is None:
            return
        try:
            with torch.cuda.stream(self._stream):
                self._copies = [_DeviceCopy(array, to_device(array, self._device)) for array in _arrays_of(batch)]
        except Exception as error:
            if not is_oom(error):
                raise

    def pop(self, batch: Batch) -> dict[int, Tensor]:
        """Returns the copies of this batch's arrays, if there are any, by the `id` of each array.

        They are handed over only once, because the model may write to them and a retry needs the original values.
        """
        array_ids = {id(array) for array in _arrays_of(batch)}
        tensors = {id(copy.array): copy.tensor for copy in self._copies if id(copy.array) in array_ids}
        if tensors and self._stream is not None:
            compute_stream = torch.cuda.current_stream(self._device)
            compute_stream.wait_stream(self._stream)
            for tensor in tensors.values():
                # Otherwise the allocator could reuse the memory while the compute stream is still reading it.
                tensor.record_stream(compute_stream)
            self.clear()
        return tensors

    def clear(self) -> None:
        self._copies = []


def _arrays_of(batch: Batch) -> list[np.ndarray]:
    return [*batch.inputs.values(), *batch.masks.values()]
