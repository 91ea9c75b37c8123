"""Reads a safetensors file one tensor at a time, from a disk or from object storage.

The library reads a whole file into memory, or maps a local one. A fine-tuned model's base is too large for a second
copy, and most of a checkpoint is the optimiser's state, which only a resuming run needs.
"""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import Any

import pyarrow as pa
import safetensors.torch
import torch
from torch import Tensor

from raytrain_app.utils.storage import Location
from raytrain_app.utils.tensor_writing import LENGTH_BYTES

_BUFFER_BYTES = 16 << 20


class DamagedTensors(Exception):
    """A safetensors file is missing, cut short or altered."""


def _keep_all(names: list[str]) -> Mapping[str, str]:
    return {name: name for name in names}


def stream_tensors(
    file: Location, *, sha256: str | None = None, choose: Callable[[list[str]], Mapping[str, str]] = _keep_all
) -> Iterator[tuple[str, Tensor]]:
    """Yields names and tensors. `choose` maps each wanted name in the file to the name to yield.

    The file's checksum is known only at its end, so DamagedTensors may be raised after the last tensor.
    """
    if not file.is_file():
        raise DamagedTensors(f"{file} is missing")
    with file.open() as raw:
        reader = _Reader(raw, str(file))
        entries = reader.read_header()
        new_names = choose(list(entries))
        for name, entry in entries.items():
            if name in new_names:
                yield new_names[name], reader.read_tensor(entry)
            else:
                reader.skip(entry)
    if reader.remaining or sha256 not in (None, reader.digest.hexdigest()):
        raise DamagedTensors(f"{file} does not match its checksum")


class _Reader:
    """Reads a file from its start to its end, and hashes all that it reads."""

    def __init__(self, raw: pa.NativeFile, name: str) -> None:
        self.digest = hashlib.sha256()
        self.remaining = raw.size()
        self._stream = pa.BufferedInputStream(raw, _BUFFER_BYTES)
        self._damage = DamagedTensors(f"{name} is cut short or altered")

    def read_header(self) -> dict[str, Any]:
        """Returns each tensor's entry, in the order of their values in the file."""
        length = int.from_bytes(b"".join(self._chunks(LENGTH_BYTES)), "little")
        try:
            entries = json.loads(b"".join(self._chunks(length)))
            entries.pop("__metadata__", None)
            for entry in entries.values():
                start, end = entry["data_offsets"]
                entry["size"] = int(end - start)
            return dict(sorted(entries.items(), key=lambda item: item[1]["data_offsets"]))
        except (ValueError, KeyError, TypeError, AttributeError):
            raise self._damage from None

    def read_tensor(self, entry: Mapping[str, Any]) -> Tensor:
        self._require(entry["size"])
        try:
            tensor = torch.empty(entry["shape"], dtype=dtype_of(entry["dtype"]))
        except (KeyError, TypeError, RuntimeError, safetensors.SafetensorError):
            raise self._damage from None
        if tensor.nbytes != entry["size"]:
            raise self._damage
        start = 0
        for chunk in self._chunks(entry["size"]):
            part = torch.frombuffer(bytearray(chunk), dtype=torch.uint8)
            tensor.view(-1).view(torch.uint8)[start : start + len(part)] = part
            start += len(part)
        return tensor

    def skip(self, entry: Mapping[str, Any]) -> None:
        for _ in self._chunks(entry["size"]):
            pass

    def _chunks(self, size: int) -> Iterator[bytes]:
        self._require(size)
        while size:
            chunk = self._stream.read(min(size, _BUFFER_BYTES))
            if not chunk:
                raise self._damage
            self.digest.update(chunk)
            self.remaining -= len(chunk)
            size -= len(chunk)
            yield chunk

    def _require(self, size: int) -> None:
        if not 0 <= size <= self.remaining:
            raise self._damage


@cache
def dtype_of(code: str) -> torch.dtype:
    """Asks the library, by having it read a file with one empty tensor of this type."""
    header = json.dumps({"empty": {"dtype": code, "shape": [0], "data_offsets": [0, 0]}}).encode()
    return safetensors.torch.load(len(header).to_bytes(LENGTH_BYTES, "little") + header)["empty"].dtype
