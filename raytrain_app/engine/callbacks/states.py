"""The callbacks' state. It is kept in encoded form, apart from the callbacks, and changes only when all ranks agree.

A rank may be lost after a hook has run on some ranks only. The others then go back to this state, and the next group
calls the hook again. No step is therefore counted twice, or not at all.
"""

import hashlib
from collections.abc import Mapping, Sequence

import torch

from raytrain_app.core.callback import Callback, overrides
from raytrain_app.errors import JobError
from raytrain_app.model_state.encoding import decode, encode

# A float64 holds this many bytes of a digest exactly, so the digest can travel in an all-reduce.
_DIGEST_BYTES = 6

EncodedStates = dict[str, bytes]


class CallbackStates:
    """Knows each callback by its class's name, so that a resumed job may add, remove or reorder them."""

    def __init__(self, callbacks: Sequence[Callback], device: torch.device) -> None:
        self._device = device
        self._callbacks: dict[str, Callback] = {}
        for position, callback in enumerate(callbacks):
            if overrides(callback, "state_dict"):
                name = type(callback).__name__
                earlier_namesakes = sum(type(other).__name__ == name for other in callbacks[:position])
                self._callbacks[f"{name}-{earlier_namesakes}"] = callback
        self.agreed = self.read()
        # This is true if the callbacks themselves may hold another state than `agreed`.
        self.needs_restoring = False

    def read(self) -> EncodedStates:
        """Returns what the callbacks hold now. Raises JobError if that cannot be stored."""
        return {name: _encode_state(callback) for name, callback in self._callbacks.items()}

    def restore(self) -> None:
        """Gives the callbacks the agreed state, unless they have it. This runs the user's code, which may raise."""
        if self.needs_restoring:
            for name, callback in self._callbacks.items():
                callback.load_state_dict(decode(self.agreed[name], self._device))
            self.needs_restoring = False

    def replace(self, states: Mapping[str, bytes]) -> None:
        """Takes a stored state, which `restore` hands on. A callback that it lacks keeps its own."""
        self.agreed = {name: states.get(name, data) for name, data in self.agreed.items()}
        self.needs_restoring = True


def digest_of(states: EncodedStates) -> int:
    digest = hashlib.sha256()
    for data in states.values():
        digest.update(data)
    return int.from_bytes(digest.digest()[:_DIGEST_BYTES])


def _encode_state(callback: Callback) -> bytes:
    name = f"{type(callback).__name__}.state_dict()"
    state_dict = callback.state_dict()
    try:
        return encode(state_dict, name)
    except JobError as error:
        # The encoder words its advice for a model's extra state.
        message = str(error).removeprefix("task.model: ").replace("get_extra_state", "state_dict")
        raise JobError(f"callbacks: {message}") from None
