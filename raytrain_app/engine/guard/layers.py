"""Recognising the calls in a forward pass at which one row's values reach the other rows, or a weight's gradient.

The guard watches calls and not modules, so that `functional.batch_norm` counts as much as `nn.BatchNorm1d` does.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

# A NaN or an infinity in the input of one of these, or in its output's gradient, reaches its weight's gradient.
# That does not hold for an embedding, which ignores the gradient of its padding.
_WEIGHTED_LAYERS = frozenset(
    {
        *("linear", "matmul", "__matmul__", "mm"),
        *("conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"),
        *("layer_norm", "group_norm", "rms_norm", "batch_norm", "instance_norm"),
    }
)
_REDUCTIONS = frozenset({"mean", "sum", "var", "std", "var_mean", "std_mean"})


class Call(NamedTuple):
    """A call of a torch function whose first argument is a tensor."""

    function: Any
    args: Sequence[Any]
    kwargs: Mapping[str, Any]

    @property
    def input(self) -> Tensor:
        return self.args[0]

    @property
    def is_norm(self) -> bool:
        return self.function is functional.batch_norm or self.function is functional.instance_norm

    @property
    def running_mean(self) -> Tensor | None:
        return self._argument(1, "running_mean") if self.is_norm else None

    @property
    def running_var(self) -> Tensor | None:
        return self._argument(2, "running_var") if self.is_norm else None

    @property
    def normalises_by_batch(self) -> bool:
        return self.function is functional.batch_norm and self.kwargs["training"]

    @property
    def updates_running_statistics(self) -> bool:
        return self.running_var is not None and bool(self.kwargs.get("training") or self.kwargs.get("use_input_stats"))

    @property
    def has_trained_weight(self) -> bool:
        if getattr(self.function, "__name__", "") not in _WEIGHTED_LAYERS:
            return False
        others = (*self.args[1:], *self.kwargs.values())
        return any(isinstance(other, torch.nn.Parameter) and other.requires_grad for other in others)

    @property
    def reduces_first_axis(self) -> bool:
        """Whether this is a sum, mean or variance along the first axis, as in a home-made BatchNorm."""
        if getattr(self.function, "__name__", "") not in _REDUCTIONS:
            return False
        axes = self._argument(1, "dim")
        return 0 in axes if isinstance(axes, Sequence) else axes in (0, None)

    def run(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    def _argument(self, position: int, name: str) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name)


class CallMode(TorchFunctionMode):
    """A context in which `run` takes over the torch calls whose first argument is a tensor."""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        call = Call(func, args, kwargs or {})
        return self.run(call) if args and isinstance(args[0], Tensor) else call.run()

    def run(self, call: Call) -> Any:
        raise NotImplementedError


class LoneRowNorm(CallMode):
    """Lets BatchNorm take the batch of one that it would refuse, by normalising it with the running statistics."""

    def run(self, call: Call) -> Any:
        if not call.normalises_by_batch or call.input.numel() != call.input.shape[1]:
            return call.run()
        args = call.args
        if call.running_var is None:
            # The row is then its own mean.
            zeros = torch.zeros(call.input.numel(), device=call.input.device)
            args = (call.input * 0, zeros, zeros + 1)
        return call.function(*args, **{**call.kwargs, "training": False})


def has_rows(tensor: Any, row_count: int) -> bool:
    """Returns whether a tensor's first axis may run over the rows, alone or merged with a later axis such as time."""
    if not isinstance(tensor, Tensor) or not tensor.is_floating_point():
        return False
    if tensor.is_nested or tensor.layout != torch.strided or not tensor.ndim or not tensor.numel():
        return False
    return len(tensor) % row_count == 0
