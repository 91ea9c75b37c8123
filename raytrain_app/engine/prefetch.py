"""Copying the next batch to the GPU while it computes this one."""

import numpy as np
import torch
from torch import Tensor

from raytrain_app.core.batch import Batch
from raytrain_app.core.contract import to_device
from raytrain_app.engine.memory import is_oom


class DevicePrefetcher:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._staged: list[tuple[np.ndarray, Tensor]] = []

    def start(self, batch: Batch) -> None:
        """Without memory to spare it stages nothing, and the batch is copied in its own step, under the guard."""
        self.clear()
        if self._stream is None:
            return
        try:
            with torch.cuda.stream(self._stream):
                arrays = (*batch.inputs.values(), *batch.masks.values())
                self._staged = [(values, to_device(values, self._device)) for values in arrays]
        except Exception as error:
            if not is_oom(error):
                raise

    def claim(self, batch: Batch) -> dict[int, Tensor]:
        """The copies of this batch's arrays, by their `id`. They are handed over once, as a model may write to them."""
        own = {id(values) for values in (*batch.inputs.values(), *batch.masks.values())}
        ready = {id(values): tensor for values, tensor in self._staged if id(values) in own}
        if ready and self._stream is not None:
            current = torch.cuda.current_stream(self._device)
            current.wait_stream(self._stream)
            for tensor in ready.values():
                tensor.record_stream(current)
            self.clear()
        return ready

    def clear(self) -> None:
        self._staged = []
