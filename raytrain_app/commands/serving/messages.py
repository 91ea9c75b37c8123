"""openpi's messages: msgpack maps, in which a NumPy array is a map of its bytes, its type and its shape."""

from collections.abc import Mapping
from typing import Any

import msgpack
import numpy as np

from raytrain_app.errors import JobError

# These are NumPy's kinds for booleans, integers, floats and text. Any other could hold pointers to Python objects.
_PLAIN_KINDS = "biufU"


def pack(message: Mapping[str, Any]) -> bytes:
    return bytes(msgpack.packb(message, default=_encode_array))


def unpack(frame: bytes | str) -> dict[str, Any]:
    """Returns a client's observation. A map within it is flattened, so that `images: {top: ...}` is `images/top`."""
    if isinstance(frame, str):
        raise JobError("The message is a text frame. Send a msgpack map in a binary frame.")
    try:
        message = msgpack.unpackb(frame)
    except ValueError as error:
        raise JobError(f"The message is not valid msgpack ({str(error) or type(error).__name__}).") from None
    if not isinstance(message, dict) or _is_encoded(message):
        raise JobError("The message must be a map, with keys such as observation/state.")
    observation: dict[str, Any] = {}
    for key, value in message.items():
        if isinstance(value, dict) and not _is_encoded(value):
            observation |= {f"{key}/{inner_key}": inner_value for inner_key, inner_value in value.items()}
        else:
            observation[str(key)] = value
    return {key: _decode(key, value) if _is_encoded(value) else value for key, value in observation.items()}


def _encode_array(array: np.ndarray) -> dict[bytes, Any]:
    return {b"__ndarray__": True, b"data": array.tobytes(), b"dtype": array.dtype.str, b"shape": array.shape}


def _is_encoded(value: Any) -> bool:
    return isinstance(value, dict) and (b"__ndarray__" in value or b"__npgeneric__" in value)


def _decode(key: str, encoded: Mapping[bytes, Any]) -> Any:
    try:
        dtype = np.dtype(str(encoded[b"dtype"]))
        if dtype.kind not in _PLAIN_KINDS:
            raise ValueError(f"its type is {dtype}, and only numbers and text are accepted")
        if b"__npgeneric__" in encoded:
            return dtype.type(encoded[b"data"]).item()
        return np.frombuffer(encoded[b"data"], dtype).reshape(encoded[b"shape"])
    except KeyError as error:
        raise JobError(f"{key} is an array without its {error.args[0].decode()}.") from None
    except (TypeError, ValueError, OverflowError, SyntaxError) as error:
        raise JobError(f"{key} is not a valid array: {error}.") from None
