"""Gradients averaged by stock DDP, in a way that a failed or idle rank cannot hang."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from raytrain_app.engine.parallel.group import Group

_BUCKET_MB = 25.0  # DDP's usual size. Naming it does away with a small first bucket, which costs a collective
_SWAP_BYTES = 8 << 20  # above this, the ring is as fast and needs no second copy


class _Parameters(nn.Module):
    """All that DDP sees of the model. Calling it arms DDP's hooks for the next backward."""

    def __init__(self, parameters: Sequence[nn.Parameter]) -> None:
        super().__init__()
        self.all = nn.ParameterList(parameters)

    def forward(self) -> None:
        return None


def _swap(received: dict[tuple[int, int], Tensor], bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """Sums a bucket between two ranks in one exchange, where gloo's ring takes several. Both get the same bits."""
    own = bucket.buffer()
    if (key := (bucket.index(), len(own))) not in received:  # while DDP settles, so never when memory is short
        received[key] = torch.empty_like(own)
    sizes = [len(own) * (rank != dist.get_rank()) for rank in range(2)]
    exchange = dist.all_to_all_single(received[key], own, sizes, sizes, async_op=True)
    return exchange.get_future().then(lambda done: own.add_(done.value()[0]))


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
        self.divisor = group.size  # of the sum over ranks
        for position, parameter in enumerate(parameters):
            parameter.grad = torch.zeros_like(parameter)
            parameter.register_post_accumulate_grad_hook(partial(self._arrived, position))
        if group.size > 1:
            buckets: dict[str, Any] = {"gradient_as_bucket_view": True, "bucket_cap_mb": _BUCKET_MB}
            self._ddp = DistributedDataParallel(_Parameters([self._last, *parameters]), **buckets)
            if group.size == 2 and self._zero.is_cpu and sum(each.nbytes for each in parameters) <= _SWAP_BYTES:
                self._ddp.register_comm_hook({}, _swap)
                self.divisor = 1
            self._settle()
        # Never freed, so that `complete` needs no memory just after running out of it.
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

    def zero(self, local_backwards: bool = True) -> None:
        if local_backwards or not self._ddp:
            torch._foreach_zero_(self.tensors)
        else:  # DDP writes each gradient over `tensors` itself, which saves two passes over them
            for parameter in self.parameters:
                parameter.grad = None
        self._used[:] = False

    def arm(self) -> None:
        if self._ddp:
            self._waiting = set(range(len(self.parameters)))
            self._ddp()

    def complete(self) -> np.ndarray:
        """Finishes the averaging, and says which parameters this rank's backwards reached."""
        used = self._used.copy()
        if self._ddp:
            for position in self._waiting:
                if self.parameters[position].grad is None:
                    self.parameters[position].grad = self.tensors[position].zero_()
            missing = [*(self.parameters[position] for position in self._waiting), self._last]
            torch.autograd.backward(missing, [self._zero.expand_as(parameter) for parameter in missing])
        return used

    def squared_norm(self) -> Tensor:
        return torch.stack(torch._foreach_norm(self.tensors)).square().sum()
