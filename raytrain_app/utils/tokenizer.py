"""Converts between text and token ids, for both preparation and inference."""

import hashlib
from collections.abc import Sequence
from functools import cached_property
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

from raytrain_app.errors import JobError
from raytrain_app.integrations.hub import tokenizer_revision
from raytrain_app.integrations.huggingface import from_pretrained
from raytrain_app.integrations.tokenizer_files import files_in
from raytrain_app.utils.chat_messages import Chat, parse_messages
from raytrain_app.utils.chat_template import ChatTemplate

# This is the name of the built-in tokenizer, which needs no download. Its tokens are the bytes of the text in UTF-8.
BYTE_TOKENIZER = "bytes"
_NUM_BYTE_VALUES = 256


class Tokenizer:
    """The built-in byte tokenizer, or the Hugging Face tokenizer of the given name."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._pretrained: Any = None
        # The byte tokenizer ends a sequence with the first id that is not a byte. A pretrained one may have no such id.
        self.eos_token_id: int | None = _NUM_BYTE_VALUES
        self.bos_token_id: int | None = None
        self.pad_token_id: int | None = None
        if name != BYTE_TOKENIZER:
            self._pretrained = from_pretrained("AutoTokenizer", name, "task.tokenizer")
            self.eos_token_id = self._pretrained.eos_token_id
            self.bos_token_id = self._pretrained.bos_token_id
            self.pad_token_id = self._pretrained.pad_token_id

    def encode(self, text: str, add_eos: bool = False) -> list[int]:
        """Returns the ids of the text. With `add_eos`, they end in the end-of-sequence token, if there is one."""
        ids = list(text.encode()) if self._pretrained is None else self._pretrained.encode(text, verbose=False)
        if not add_eos or self.eos_token_id is None:
            return ids
        if ids and ids[-1] == self.eos_token_id:
            return ids
        return [*ids, self.eos_token_id]

    def encode_row(self, text: str, add_eos: bool = False) -> list[int]:
        """Like `encode`, but the tokenizer adds no start or end token that the text already has."""
        if self.is_plain(text):
            return self.encode(text, add_eos)
        if add_eos and self._eos_absorbs_spaces:
            # trl appends the end token to the text, where such a token swallows the white space before it.
            text = text.rstrip()
        ids = self.encode(text, add_eos)
        if self._adds_bos and ids[:2] == [self.bos_token_id] * 2:
            ids = ids[1:]
        if self.adds_eos and ids[-2:] == [self.eos_token_id] * 2:
            ids = ids[:-1]
        return ids

    def is_plain(self, text: str) -> bool:
        """Returns True if `encode_row` is sure to give the same ids as `encode`. It does not tokenize the text."""
        if self._adds_bos and text.lstrip().startswith(self._pretrained.bos_token):
            return False
        if self.adds_eos and text.rstrip().endswith(self._pretrained.eos_token):
            return False
        return not (self._eos_absorbs_spaces and text[-1:].isspace())

    def encode_chat(self, messages: Any, add_generation_prompt: bool) -> list[int]:
        """Returns the ids of a conversation in the chat template, as preparation gives them for a row of `messages`."""
        template = self.chat_template
        try:
            chat = template.adapt(Chat(parse_messages(messages, "messages").messages))
            return template.encode(chat, add_generation_prompt)
        except ValueError as error:
            raise JobError(f"Cannot encode the conversation: {error}.") from None

    def decode(self, ids: Sequence[int]) -> str:
        """Returns the text of the ids, without any special tokens."""
        if self._pretrained is not None:
            return self._pretrained.decode(ids, skip_special_tokens=True)
        data = bytes(token_id for token_id in ids if token_id < _NUM_BYTE_VALUES)
        return data.decode(errors="replace")

    @property
    def has_chat_template(self) -> bool:
        return bool(getattr(self._pretrained, "chat_template", None))

    @cached_property
    def chat_template(self) -> ChatTemplate:
        if not self.has_chat_template:
            raise JobError(
                f"Conversations need a chat template, and the tokenizer {self._name} has none. Set task.tokenizer to "
                "one that has, such as an instruction-tuned model's, or give prompt and completion as strings."
            )
        return ChatTemplate(self._pretrained)

    @cached_property
    def adds_eos(self) -> bool:
        """Whether the tokenizer puts its end token after every text by itself."""
        return self._added_ids[-1:] == [self.eos_token_id] and self.encode("a")[-1] == self.eos_token_id

    @cached_property
    def _adds_bos(self) -> bool:
        return self._added_ids[:1] == [self.bos_token_id] and self.encode("a")[0] == self.bos_token_id

    @cached_property
    def _added_ids(self) -> list[int]:
        return self.encode("")

    @cached_property
    def _eos_absorbs_spaces(self) -> bool:
        added_tokens = getattr(self._pretrained, "added_tokens_decoder", {})
        return bool(getattr(added_tokens.get(self.eos_token_id), "lstrip", False))


def tokenizer_fingerprint(name: str) -> str:
    """Returns a text that changes whenever the tokenizer of this name does. It does not load the tokenizer."""
    if name == BYTE_TOKENIZER:
        return name
    content = _hash_tokenizer_files(Path(name)) if Path(name).is_dir() else tokenizer_revision(name)
    versions = [found.version for library in ("transformers", "tokenizers") for found in distributions(name=library)]
    return f"{content} {' '.join(versions)}"


def _hash_tokenizer_files(folder: Path) -> str:
    digest = hashlib.sha256()
    for file in files_in(folder):
        digest.update(str(file.relative_to(folder)).encode())
        with file.open("rb") as stream:
            digest.update(hashlib.file_digest(stream, "sha256").digest())
    return digest.hexdigest()
