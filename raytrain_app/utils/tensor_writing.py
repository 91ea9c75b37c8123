"""Writes a safetensors file one tensor at a time.

The library builds a whole file in memory, twice over, and holds the interpreter's lock while it does so. This module
writes the tensors' own memory, so a background write takes next to no memory and lets training go on.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import Protocol

import safetensors.torch
import torch
from torch import Tensor

from raytrain_app.utils.storage import Location

# The file begins with the length of its JSON header, in this many bytes.
LENGTH_BYTES = 8
_CHUNK_BYTES = 16 << 20


class LazyTensor(Protocol):
    """A tensor whose values are read while they are being written."""

    @property
    def shape(self) -> torch.Size: ...

    @property
    def dtype(self) -> torch.dtype: ...

    @property
    def nbytes(self) -> int: ...

    @property
    def read_elements(self) -> Callable[[int, int], Tensor]: ...


def write_tensors(
    file: Location,
    tensors: Mapping[str, Tensor | LazyTensor],
    *,
    on_bytes: Callable[[memoryview], None],
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Writes the file atomically. The tensors must be on the host. `on_bytes` gets the file's bytes, in order."""

    def chunks() -> Iterator[memoryview]:
        for chunk in _file_chunks(tensors, metadata):
            on_bytes(chunk)
            yield chunk

    file.write_chunks(chunks())


def _file_chunks(
    tensors: Mapping[str, Tensor | LazyTensor], metadata: Mapping[str, str] | None
) -> Iterator[memoryview]:
    # The widest types come first, so that every tensor is aligned for a reader that maps the file.
    ordered = sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize)
    entries: dict[str, object] = {"__metadata__": dict(metadata)} if metadata else {}
    offset = 0
    for name, tensor in ordered:
        offsets = [offset, offset + tensor.nbytes]
        entries[name] = {"dtype": _code_of(tensor.dtype), "shape": list(tensor.shape), "data_offsets": offsets}
        offset += tensor.nbytes
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % LENGTH_BYTES)
    yield memoryview(len(header).to_bytes(LENGTH_BYTES, "little") + header)
    for _, tensor in ordered:
        yield from _tensor_chunks(tensor)


def _tensor_chunks(tensor: Tensor | LazyTensor) -> Iterator[memoryview]:
    size = tensor.shape.numel()
    step = _CHUNK_BYTES // tensor.dtype.itemsize
    if isinstance(tensor, Tensor):
        tensor = tensor.detach().resolve_conj().resolve_neg().contiguous().as_strided([size], [1])
    for start in range(0, size, step):
        stop = min(size, start + step)
        elements = tensor[start:stop] if isinstance(tensor, Tensor) else tensor.read_elements(start, stop)
        yield elements.view(torch.uint8).numpy().data


@cache
def _code_of(dtype: torch.dtype) -> str:
    """Asks the library, by having it write a file with one empty tensor of this type."""
    file = safetensors.torch.save({"empty": torch.empty(0, dtype=dtype)})
    return str(json.loads(file[LENGTH_BYTES:])["empty"]["dtype"])
