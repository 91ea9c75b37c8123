"""Writes and reads a run's `base/`, which holds the frozen tensors that have no lasting source.

Each file is written atomically, and is named after its tensors' checksums. A killed or repeated write therefore cannot
spoil a file that a checkpoint or an export refers to.
"""

import hashlib
import json
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace

import safetensors.torch
import torch
from torch import Tensor

from raytrain_app.errors import JobError
from raytrain_app.model_state.base.checksums import checksum
from raytrain_app.model_state.base.record import BaseRecord
from raytrain_app.model_state.deferred.tensor import values_of
from raytrain_app.utils.storage import Location
from raytrain_app.utils.tensor_stream import DamagedTensors, stream_tensors

FOLDER = "base"
# Writing a file takes three times its size in memory. A larger tensor has a file to itself.
_FILE_BYTES = 32 << 20
_NAME_LENGTH = 16


def plan_files(tensors: Mapping[str, Tensor], checksums: Mapping[str, str]) -> dict[str, str]:
    """Returns the name of the file for each tensor."""
    groups: list[list[str]] = []
    room = 0
    for name, tensor in tensors.items():
        if not groups or tensor.nbytes > room:
            groups.append([])
            room = _FILE_BYTES
        groups[-1].append(name)
        room -= tensor.nbytes
    files: dict[str, str] = {}
    for group in groups:
        digest = hashlib.sha256(json.dumps({name: checksums[name] for name in group}).encode())
        files |= dict.fromkeys(group, f"{digest.hexdigest()[:_NAME_LENGTH]}.safetensors")
    return files


def write_stored(
    folder: Location, record: BaseRecord, tensors: Mapping[str, Tensor], before_each_file: Callable[[], None]
) -> None:
    for file_name in dict.fromkeys(record.stored.values()):
        before_each_file()
        names = [name for name, each in record.stored.items() if each == file_name]
        values = {name: values_of(tensors[name]) for name in names}
        copies = {name: values[name].to("cpu", copy=True, memory_format=torch.contiguous_format) for name in names}
        (folder / file_name).write_bytes(safetensors.torch.save(copies))


def read_stored(folder: Location, record: BaseRecord, names: Collection[str]) -> Iterator[tuple[str, Tensor]]:
    """Yields the named tensors, each after verifying it. Raises JobError if any of the record's files is missing."""
    for file_name in dict.fromkeys(record.stored.values()):
        file = folder / file_name
        if not file.is_file():
            raise JobError(
                f"{file} is missing. It holds frozen weights of this run that have no other source. "
                f"Copy the run's {FOLDER}/ folder to {folder}, or use the run's own folder."
            )
        unread = {name for name in names if record.stored[name] == file_name}
        try:
            for name, tensor in stream_tensors(file) if unread else ():
                if name in unread and checksum(tensor) == record.tensors[name]:
                    unread.remove(name)
                    yield name, tensor
            if unread:
                raise DamagedTensors(f"{file} does not match its checksums")
        except DamagedTensors as error:
            raise JobError(f"{error}. It holds frozen weights of this run. Restore it from a copy.") from None


def read_one_stored(folder: Location, record: BaseRecord, name: str) -> Tensor:
    """Returns one verified tensor, and looks at no file but its own."""
    ((_, tensor),) = read_stored(folder, replace(record, stored={name: record.stored[name]}), [name])
    return tensor
