"""Converts between text and token ids, for both preparation and inference."""

from collections.abc import Sequence
from typing import Any

from raytrain_app.integrations.huggingface import from_pretrained

# This is the name of the built-in tokenizer, which needs no download. Its tokens are the bytes of the text in UTF-8.
BYTE_TOKENIZER = "bytes"
_NUM_BYTE_VALUES = 256


class Tokenizer:
    """The built-in byte tokenizer, or the Hugging Face tokenizer of the given name."""

    def __init__(self, name: str) -> None:
        self._pretrained: Any = None
        # The byte tokenizer ends a sequence with the first id that is not a byte. A pretrained one may have no such id.
        self.eos_token_id: int | None = _NUM_BYTE_VALUES
        if name != BYTE_TOKENIZER:
            self._pretrained = from_pretrained("AutoTokenizer", name, "task.tokenizer")
            self.eos_token_id = self._pretrained.eos_token_id

    def encode(self, text: str, add_eos: bool = False) -> list[int]:
        """Returns the ids of the text. With `add_eos`, they end in the end-of-sequence token, if there is one."""
        ids = list(text.encode()) if self._pretrained is None else self._pretrained.encode(text, verbose=False)
        if not add_eos or self.eos_token_id is None:
            return ids
        if ids and ids[-1] == self.eos_token_id:
            return ids
        return [*ids, self.eos_token_id]

    def decode(self, ids: Sequence[int]) -> str:
        """Returns the text of the ids, without any special tokens."""
        if self._pretrained is not None:
            return self._pretrained.decode(ids, skip_special_tokens=True)
        data = bytes(token_id for token_id in ids if token_id < _NUM_BYTE_VALUES)
        return data.decode(errors="replace")
