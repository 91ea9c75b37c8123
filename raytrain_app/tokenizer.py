"""Text as token ids: UTF-8 bytes, which need no download, or a Hugging Face tokenizer."""

from collections.abc import Sequence
from typing import Any

from raytrain_app.errors import JobError

BYTES = "bytes"


def import_transformers(key: str) -> Any:
    try:
        import transformers
    except ImportError:
        raise JobError(f"{key} names something from Hugging Face. Run `pip install transformers`.") from None
    return transformers


def from_hub(auto_class: str, name: str, key: str, **options: Any) -> Any:
    """`transformers.{auto_class}.from_pretrained`, with errors that name the job's `key`."""
    loader = getattr(import_transformers(key), auto_class)
    try:
        return loader.from_pretrained(name, trust_remote_code=False, **options)
    except (OSError, ValueError) as error:
        reason = str(error).partition("\n")[0][:200]
        raise JobError(f"{key}: cannot load {name} ({reason}). Give a Hugging Face name or a model's folder.") from None


class Tokenizer:
    def __init__(self, name: str) -> None:
        self._inner = None if name == BYTES else from_hub("AutoTokenizer", name, "task.tokenizer")
        self.end: int | None = 256 if self._inner is None else self._inner.eos_token_id

    def encode(self, text: str, end: bool = False) -> list[int]:
        ids = list(text.encode()) if self._inner is None else self._inner.encode(text, verbose=False)
        return [*ids, self.end] if end and self.end is not None and ids[-1:] != [self.end] else ids

    def decode(self, ids: Sequence[int]) -> str:
        if self._inner is None:
            return bytes(each for each in ids if each < 256).decode(errors="replace")
        return self._inner.decode(ids, skip_special_tokens=True)
