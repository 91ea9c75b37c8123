"""Puts back the state of a user's optimiser, from the JSON and the tensors that `custom_state.py` describes."""

import random
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from raytrain_app.errors import JobError
from raytrain_app.model_state.encoding import decode, tensor_to_bytes
from raytrain_app.model_state.stored import load_into, read_whole

MAPPINGS: dict[str, Any] = {cls.__name__: cls for cls in (dict, OrderedDict, Counter, defaultdict)}
COLLECTIONS: dict[str, Any] = {cls.__name__: cls for cls in (list, tuple, set, frozenset, deque, torch.Size)}
_NUMBERED_KINDS = {*MAPPINGS, *COLLECTIONS, "tensor", "encoded", "constant", "generator", "object"}
DEFAULT_FACTORIES = {cls.__name__: cls for cls in (dict, list, set, int, float)}


class Decoder:
    def __init__(
        self,
        parameters: Mapping[str, nn.Parameter],
        objects: Mapping[str, Any],
        entries: Mapping[str, Any],
        skipped: Collection[str],
    ) -> None:
        self._skipped = skipped
        self._skipped_items: list[Any] = []
        self._parameters = parameters
        self._objects = objects
        self._entries = entries
        self._device = next(iter(parameters.values())).device
        self._storages: dict[str, Tensor] = dict(parameters)
        self._seen: dict[int | str | None, Any] = {}

    def decode(self, node: Any) -> Any:
        match node:
            case ["id", name]:
                return id(self._parameters[name])
            case ["parameter", name]:
                return self._parameters[name]
            case ["device", is_with_parameters]:
                return self._device if is_with_parameters else torch.device("cpu")
            case ["type", name]:
                return DEFAULT_FACTORIES[name]
            case ["same", number] if number not in self._seen:
                return self.decode(next(_nodes_numbered(number, self._skipped_items)))
            case ["same", number]:
                return self._seen[number]
            case [kind, number, *details]:
                self._seen[number] = self._decode_new(kind, number, details)
                return self._seen[number]
        return node

    def _decode_new(self, kind: str, number: int | str | None, details: list[Any]) -> Any:
        """A value that can contain itself is noted as seen before its contents are decoded."""
        node: list[Any] = [kind, *details]
        match node:
            case ["tensor", view]:
                return self._decode_tensor(view)
            case ["encoded", name]:
                return decode(tensor_to_bytes(read_whole(self._entries[name]).cpu()), self._device)
            case ["constant", place]:
                return self._find(place)
            case ["generator", place, state]:
                _set_generator_state(self._find(place), self.decode(state))
                return self._find(place)
            case ["object", place, pairs]:
                self._seen[number] = self._find(place)
                vars(self._find(place)).update((name, self.decode(item)) for name, item in pairs)
                return self._find(place)
            case ["list" | "deque", items, max_length]:
                sequence = [] if kind == "list" else deque[Any](maxlen=max_length)
                self._seen[number] = sequence
                sequence.extend([self.decode(item) for item in items])
                return sequence
            case [_, default_factory, pairs] if kind in MAPPINGS:
                mapping = defaultdict(self.decode(default_factory)) if kind == "defaultdict" else MAPPINGS[kind]()
                self._seen[number] = mapping
                for key, item in pairs:
                    if isinstance(key, list) and key[0] in ("parameter", "id") and key[1] in self._skipped:
                        self._skipped_items.append(item)
                        continue
                    decoded_key = self.decode(key)
                    mapping[decoded_key] = self.decode(item)
                return mapping
        items, _ = details
        return COLLECTIONS[kind]([self.decode(item) for item in items])

    def _decode_tensor(self, view: Mapping[str, Any]) -> Tensor:
        name = view["storage"]
        if name not in self._storages:
            device = self._device if view["is_with_parameters"] else "cpu"
            stored = self._entries[name]
            self._storages[name] = torch.empty(stored.shape, dtype=torch.uint8, device=device)
            load_into(self._storages[name], stored)
        base = self._storages[name]
        tensor = base.new_empty(0, dtype=getattr(torch, view["dtype"]))
        offset = (byte_offset(base) + view["byte_offset"]) // tensor.element_size()
        tensor.set_(base.untyped_storage(), offset, view["shape"], view["stride"])
        if view["is_parameter"]:
            return nn.Parameter(tensor, requires_grad=view["requires_grad"])
        return tensor.requires_grad_(view["requires_grad"])

    def _find(self, place: str) -> Any:
        if place not in self._objects:
            raise JobError(
                f"optim.name: the stored optimiser has an object at {place}, and the one that the factory now builds "
                "has none. Restore its code, or use a new run.name and run.init_from."
            )
        return self._objects[place]


def _nodes_numbered(number: int | str, node: Any) -> Iterator[Any]:
    """Finds the value that was first met in a skipped item, and that a later one shares, such as a dtype."""
    match node:
        case [str(kind), found, _, *_] if found == number and kind in _NUMBERED_KINDS:
            yield node
        case list():
            for child in node:
                yield from _nodes_numbered(number, child)


def byte_offset(tensor: Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.element_size()


def _set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state.cpu() if isinstance(state, Tensor) else state)
