"""Gradients averaged by stock DDP, in a way that a failed or idle rank cannot hang."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from raytrain_app.engine.group import Group


class _Parameters(nn.Module):
    """All that DDP sees of the model. Calling it arms DDP's hooks for the next backward."""

    def __init__(self, parameters: Sequence[nn.Parameter]) -> None:
        super().__init__()
        self.all = nn.ParameterList(parameters)

    def forward(self) -> None:
        return None


class Gradients:
    """Each round is `zero`, any number of local backwards, `arm`, at most one more backward, and `complete`.

    The model's forward runs outside DDP, so an exception there leaves DDP untouched. The armed backward overlaps
    with communication as usual. `complete` gives a zero gradient to every parameter that this backward did not
    reach, whether it was unused, failed midway or never ran, so all ranks run the same all-reduces in order.
    """

    def __init__(self, parameters: Sequence[nn.Parameter], group: Group) -> None:
        self.parameters = list(parameters)
        self._used = np.zeros(len(parameters), bool)
        self._waiting: set[int] = set()
        # Only `complete` reaches this one, so DDP always finishes there and never inside a backward that fails.
        self._last = nn.Parameter(parameters[0].new_zeros(1))
        self._zero = parameters[0].new_zeros(())
        self._ddp = None
        for position, parameter in enumerate(parameters):
            parameter.grad = torch.zeros_like(parameter)
            parameter.register_post_accumulate_grad_hook(partial(self._arrived, position))
        if group.size > 1:
            # This is DDP's usual size. Naming it does away with a small first bucket, which costs a collective.
            buckets: dict[str, Any] = {"gradient_as_bucket_view": True, "bucket_cap_mb": 25}
            self._ddp = DistributedDataParallel(_Parameters([self._last, *parameters]), **buckets)
            self._settle()
        # Zeroed in place and never freed, so that `complete` needs no memory just after running out of it.
        self.tensors: list[Tensor] = [p.grad for p in parameters if p.grad is not None]

    def _settle(self) -> None:
        """DDP lays out its buckets by the first backward's order, which decides how sums round. Fix that order."""
        self.arm()
        for parameter in (*reversed(self.parameters), self._last):
            parameter.backward(self._zero.expand_as(parameter))
        self.arm()
        self.complete()

    def _arrived(self, position: int, _: Tensor) -> None:
        self._used[position] = True
        self._waiting.discard(position)

    def zero(self) -> None:
        torch._foreach_zero_(self.tensors)
        self._used[:] = False

    def arm(self) -> None:
        if self._ddp:
            self._waiting = set(range(len(self.parameters)))
            self._ddp()

    def complete(self) -> np.ndarray:
        """Finishes the averaging, and says which parameters this rank's backwards reached."""
        used = self._used.copy()
        if self._ddp:
            missing = [*(self.parameters[position] for position in self._waiting), self._last]
            torch.autograd.backward(missing, [self._zero.expand_as(parameter) for parameter in missing])
        return used

    def squared_norm(self) -> Tensor:
        return torch.stack(torch._foreach_norm(self.tensors)).square().sum()
