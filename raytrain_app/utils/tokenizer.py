"""Text as token ids: UTF-8 bytes, which need no download, or a Hugging Face tokenizer."""

from collections.abc import Sequence

from raytrain_app.integrations.huggingface import from_pretrained

BYTES = "bytes"


class Tokenizer:
    def __init__(self, name: str) -> None:
        self._inner = None if name == BYTES else from_pretrained("AutoTokenizer", name, "task.tokenizer")
        self.end: int | None = 256 if self._inner is None else self._inner.eos_token_id

    def encode(self, text: str, end: bool = False) -> list[int]:
        ids = list(text.encode()) if self._inner is None else self._inner.encode(text, verbose=False)
        return [*ids, self.end] if end and self.end is not None and ids[-1:] != [self.end] else ids

    def decode(self, ids: Sequence[int]) -> str:
        if self._inner is None:
            return bytes(each for each in ids if each < 256).decode(errors="replace")
        return self._inner.decode(ids, skip_special_tokens=True)
