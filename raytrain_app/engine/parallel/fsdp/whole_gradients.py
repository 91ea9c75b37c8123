"""The gradients of the trained parameters that stay whole, such as scalars. They are summed once in a round."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from raytrain_app.engine.parallel.group import lost_peer_errors
from raytrain_app.model_state.shards import is_sharded


class WholeGradients:
    """Keeps them in one buffer for each dtype, and counts their arrivals in `gradient_counts`."""

    def __init__(self, parameters: Sequence[nn.Parameter], gradient_counts: np.ndarray) -> None:
        self._parameters = {index: parameter for index, parameter in enumerate(parameters) if not is_sharded(parameter)}
        self._gradient_counts = gradient_counts
        self._buffers = []
        # These are the parameters' `.grad`, by their indices.
        self.gradients: dict[int, Tensor] = {}
        for dtype in dict.fromkeys(parameter.dtype for parameter in self._parameters.values()):
            members = {index: parameter for index, parameter in self._parameters.items() if parameter.dtype == dtype}
            sizes = [parameter.numel() for parameter in members.values()]
            buffer = torch.zeros(sum(sizes), dtype=dtype, device=parameters[0].device)
            self._buffers.append(buffer)
            for (index, parameter), part in zip(members.items(), buffer.split(sizes), strict=True):
                self.gradients[index] = part.view(parameter.shape).detach()
                parameter.register_post_accumulate_grad_hook(partial(self._count, index))
        self.zero()

    def zero(self) -> None:
        for buffer in self._buffers:
            buffer.zero_()
        for index, parameter in self._parameters.items():
            parameter.grad = self.gradients[index]

    def all_reduce(self) -> None:
        """Every rank must call it, once all are idle."""
        for buffer in self._buffers:
            with lost_peer_errors():
                dist.all_reduce(buffer)

    def _count(self, index: int, _parameter: Tensor) -> None:
        self._gradient_counts[index] += 1
