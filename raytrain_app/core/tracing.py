"""Records the torch functions that a user's model or loss calls, for the checks before the first step."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.overrides import TorchFunctionMode

# These read a tensor's shape, type or device, and none of its values. `__get__` is the getter of any such property.
_METADATA_FUNCTIONS = {"__get__", "__len__", "size", "dim", "numel", "is_floating_point"}
# These transpose a tensor, and are properties too.
_TRANSPOSES = {"T", "mT"}


class TorchCall(NamedTuple):
    """One call of a torch function or tensor method."""

    name: str
    # These are the tensors among its arguments, in order.
    tensors: list[Tensor]
    result: Any


class TraceCalls(TorchFunctionMode):
    """A context that passes to `on_call` each call that may read a tensor's values. Nested calls are not seen."""

    def __init__(self, on_call: Callable[[TorchCall], None]) -> None:
        super().__init__()
        self._on_call = on_call

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if reads_values(func):
            self._on_call(TorchCall(_name_of(func), list(_tensors_in([*args, *kwargs.values()])), result))
        return result


def reads_values(function: Any) -> bool:
    """Returns whether a torch function or tensor method may read the values of its arguments."""
    return _name_of(function) not in _METADATA_FUNCTIONS


def _name_of(function: Any) -> str:
    name = getattr(function, "__name__", "")
    is_transpose = name == "__get__" and getattr(function.__self__, "__name__", "") in _TRANSPOSES
    return "transpose" if is_transpose else name


def _tensors_in(values: Sequence[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors_in(value)
