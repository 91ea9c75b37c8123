"""Turns the value of a module's `get_extra_state` into bytes, and back. Decoding can execute no code.

The bytes are one line of JSON, followed by a safetensors file if the value holds tensors. In the JSON, a value that
JSON has no type for is a list whose first item names its type. Equal values give equal bytes.
"""

import base64
import json
from collections import Counter, OrderedDict, deque
from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from raytrain_app.errors import JobError
from raytrain_app.model_state.sparse import SparseFormat, format_of, from_parts, is_sparse, parts_of

_SEQUENCE_TYPES = {cls.__name__: cls for cls in (list, tuple, torch.Size)}
_SET_TYPES = {cls.__name__: cls for cls in (set, frozenset)}
_MAPPING_TYPES = {cls.__name__: cls for cls in (dict, OrderedDict, Counter)}
# These are NumPy's codes for booleans, numbers, times and strings.
_ARRAY_KINDS = "biufcmMSU"
_SPARSE_PREFIX = "sparse/"


def encode(value: Any, name: str) -> bytes:
    """Raises JobError if the value cannot be stored. `name` is its key in the model's state dict."""
    tensors: dict[str, Tensor] = {}
    line = json.dumps(_to_json(value, name, tensors)).encode() + b"\n"
    return line + safetensors.torch.save(tensors) if tensors else line


def decode(data: bytes, device: torch.device) -> Any:
    """Returns a new copy of the value. The tensors that were on an accelerator are put on `device`."""
    line, _, tensor_file = data.partition(b"\n")
    tensors = safetensors.torch.load(tensor_file) if tensor_file else {}
    return _from_json(json.loads(line), tensors, device)


def have_same_values(first: bytes, second: bytes) -> bool:
    """Returns whether two encoded values are equal, whichever devices their tensors were on."""
    cpu = torch.device("cpu")
    return encode(decode(first, cpu), "") == encode(decode(second, cpu), "")


def bytes_to_tensor(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def tensor_to_bytes(tensor: Tensor) -> bytes:
    return tensor.numpy().tobytes()


def pack_sparse(entries: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Replaces each sparse tensor by its bytes, under `sparse/KEY`, so that a safetensors file can hold them all."""
    packed = {}
    for key, tensor in entries.items():
        if is_sparse(tensor):
            packed[_SPARSE_PREFIX + key] = bytes_to_tensor(encode(tensor, key))
        else:
            packed[key] = tensor
    return packed


def unpack_sparse(entries: Mapping[str, Any]) -> dict[str, Any]:
    """Undoes `pack_sparse`, with the tensors on the CPU. Other entries pass through."""
    unpacked = {}
    for key, value in entries.items():
        if key.startswith(_SPARSE_PREFIX):
            unpacked[key.removeprefix(_SPARSE_PREFIX)] = decode(tensor_to_bytes(value), torch.device("cpu"))
        else:
            unpacked[key] = value
    return unpacked


def require_storable(tensor: Tensor, name: str) -> None:
    """Raises JobError unless a safetensors file can hold this tensor, or the parts of a sparse one."""
    if tensor.is_nested or tensor.is_mkldnn:
        raise JobError(f"task.model: {name} is a nested or MKL-DNN tensor, which cannot be saved. Use a dense tensor.")
    if not _is_storable_type(tensor.dtype):
        raise JobError(
            f"task.model: {name} has the type {tensor.dtype}, which cannot be saved. Use a standard type, such as "
            "float32, or store complex values as real pairs and use torch.view_as_complex."
        )


@cache
def _is_storable_type(dtype: torch.dtype) -> bool:
    try:
        safetensors.torch.load(safetensors.torch.save({"sample": torch.empty(1, dtype=dtype)}))
    except (KeyError, RuntimeError, ValueError, safetensors.SafetensorError):
        return False
    return True


def _to_json(value: Any, name: str, tensors: dict[str, Tensor]) -> Any:
    """Types are matched exactly, because a subclass would come back as its base class."""
    cls = type(value)
    if value is None or cls in (bool, int, float, str):
        return value
    if isinstance(value, Tensor):
        require_storable(value, name)
        if is_sparse(value):
            return ["sparse", format_of(value), [_to_json(part, name, tensors) for part in parts_of(value)]]
        key = str(len(tensors))
        tensors[key] = value.detach().resolve_conj().to("cpu", copy=True).contiguous()
        return ["tensor", key, value.is_cpu]
    if (cls is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in _ARRAY_KINDS:
        array = np.asarray(value)
        return ["array", array.dtype.str, array.shape, _to_base64(array.tobytes()), cls is np.ndarray]
    if cls is bytes:
        return ["bytes", _to_base64(value)]
    if cls is complex:
        return ["complex", value.real, value.imag]
    if cls is torch.dtype:
        return ["dtype", str(value).removeprefix("torch.")]
    if cls in _MAPPING_TYPES.values():
        pairs = [
            [_to_json(key, f"a key of {name}", tensors), _to_json(item, f"{name}[{key!r}]", tensors)]
            for key, item in value.items()
        ]
        return [cls.__name__, pairs]
    if cls is deque or cls in _SEQUENCE_TYPES.values() or cls in _SET_TYPES.values():
        items = [_to_json(item, f"{name}[{index}]", tensors) for index, item in enumerate(value)]
        if cls is deque:
            return ["deque", items, value.maxlen]
        return [cls.__name__, sorted(items, key=json.dumps) if cls in _SET_TYPES.values() else items]
    raise JobError(
        f"task.model: {name} is a {cls.__name__}, which cannot be saved without pickle. Have get_extra_state return "
        "only tensors, NumPy arrays, numbers, strings, bytes and None, in plain dicts, lists, tuples and sets."
    )


def _from_json(node: Any, tensors: dict[str, Tensor], device: torch.device) -> Any:
    match node:
        case ["tensor", key, is_cpu]:
            return tensors[key].to("cpu" if is_cpu else device, copy=True)
        case ["sparse", sparse_format, parts]:
            dense_parts = [_from_json(part, tensors, device) for part in parts]
            return from_parts(SparseFormat(*sparse_format), dense_parts, check=True)
        case ["array", dtype, shape, text, is_array]:
            array = np.frombuffer(base64.b64decode(text), dtype).reshape(shape).copy()
            return array if is_array else array[()]
        case ["bytes", text]:
            return base64.b64decode(text)
        case ["complex", real, imaginary]:
            return complex(real, imaginary)
        case ["dtype", name] if isinstance(getattr(torch, name, None), torch.dtype):
            return getattr(torch, name)
        case ["deque", items, max_length]:
            return deque((_from_json(item, tensors, device) for item in items), max_length)
        case [kind, pairs] if kind in _MAPPING_TYPES:
            mapping = {_from_json(key, tensors, device): _from_json(item, tensors, device) for key, item in pairs}
            return _MAPPING_TYPES[kind](mapping)
        case [kind, items]:
            return (_SEQUENCE_TYPES | _SET_TYPES)[kind]([_from_json(item, tensors, device) for item in items])
    return node


def _to_base64(data: bytes) -> str:
    return base64.b64encode(data).decode()
