"""Finds the tensors that a model holds in any way, and the parameters that something else depends on."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from raytrain_app.model_state.deferred.tensor import byte_range

# `nn.Module` keeps its own bookkeeping in these attributes.
_MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))


def held_tensors(model: nn.Module) -> set[Tensor]:
    return {*model.parameters(), *model.buffers(), *_attribute_tensors(model)}


def entangled_parameters(model: nn.Module) -> set[nn.Parameter]:
    """Returns the parameters that a plain attribute holds too, and the trained ones that share memory with any tensor.

    Sharding puts new parameters in the modules, so such an attribute or view would keep the first values for ever.
    """
    entangled = set(_attribute_tensors(model))
    ranges = [(span, tensor) for tensor in held_tensors(model) if (span := byte_range(tensor))]
    ranges.sort(key=lambda each: each[0])
    for position, (span, tensor) in enumerate(ranges):
        for later in range(position + 1, len(ranges)):
            other_span, other = ranges[later]
            if other_span.owner != span.owner or other_span.start >= span.stop:
                break
            if tensor.requires_grad or other.requires_grad:
                entangled |= {tensor, other}
    return {parameter for parameter in model.parameters() if parameter in entangled}


def _attribute_tensors(model: nn.Module) -> Iterator[Tensor]:
    """Yields the tensors in plain attributes, in their lists and dicts, and in the unregistered modules there."""
    seen = {id(module) for module in model.modules()}

    def within(value: Any) -> Iterator[Tensor]:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, nn.Module | dict | list | tuple | set) and id(value) not in seen:
            seen.add(id(value))
            members = vars(value) if isinstance(value, nn.Module) else value
            for member in members.values() if isinstance(members, dict) else members:
                yield from within(member)

    for module in model.modules():
        for key in vars(module).keys() - _MODULE_ATTRIBUTES:
            yield from within(vars(module)[key])
