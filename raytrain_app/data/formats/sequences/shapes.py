"""Picks the columns that hold a row's text, and turns them into token ids and masks, as trl's SFTTrainer does."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from raytrain_app.data.formats.sequences.chats import encode_chat_completion, encode_conversation, mark_completion
from raytrain_app.data.formats.sequences.columns import ANSWER_MASKS, EXPLICIT_LABELS, Record, WarnFn
from raytrain_app.errors import JobError
from raytrain_app.utils.chat_messages import holds_messages
from raytrain_app.utils.tokenizer import Tokenizer

# One row's strings and conversations, by column. It lacks the columns in which the row has none.
Texts = Mapping[str, Any]

# Each shape of a row is named by its columns. In a row with several, the first of these wins.
INPUT_IDS = ("input_ids",)
_PROMPT_COMPLETION = ("prompt", "completion")
_MESSAGES = ("messages",)
_CONVERSATIONS = ("conversations",)
_TEXT = ("text",)
SHAPES = (INPUT_IDS, _PROMPT_COMPLETION, _MESSAGES, _CONVERSATIONS, _TEXT)
_CHAT_OPTIONS = ("tools", "chat_template_kwargs")

Shape = tuple[str, ...]

_MAX_LOADED_TOKENIZERS = 4
_MAX_REPR_LENGTH = 60


@lru_cache(_MAX_LOADED_TOKENIZERS)
def _load_tokenizer(name: str, fingerprint: str) -> Tokenizer:
    """The fingerprint is part of the key, so that a process loads a tokenizer again once its files have changed."""
    return Tokenizer(name)


@dataclass
class RowEncoder:
    """Tokenizes the rows of one block. It loads the tokenizer only when a row needs it."""

    tokenizer_name: str
    tokenizer_fingerprint: str
    trains_on_answers: bool
    stand_in: Tokenizer | None = None

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return self.stand_in or _load_tokenizer(self.tokenizer_name, self.tokenizer_fingerprint)

    @cached_property
    def optional_tokenizer(self) -> Tokenizer | None:
        """The tokenizer, or None if it cannot be loaded. Rows of token ids can do without it."""
        try:
            return self.tokenizer
        except JobError:
            return None

    def shape_of(self, record: Record, texts: Texts) -> Shape:
        if "input_ids" in record:
            return INPUT_IDS
        shapes = [shape for shape in SHAPES if all(name in texts for name in shape)]
        if isinstance(texts.get("text"), str):
            # Beside text, a column with one of the other names may be mere metadata, or the text's raw material.
            shapes = [shape for shape in shapes if shape == _TEXT or self._can_encode(shape, texts)]
        if shapes:
            return shapes[0]
        if "prompt" in texts or "completion" in texts:
            raise ValueError("it has only one of prompt and completion")
        raise ValueError("it has no input_ids, text, messages, or prompt and completion")

    def encode(self, shape: Shape, record: Record, texts: Texts, warn: WarnFn) -> Record:
        """Returns the row's `input_ids`, with a mask of the answers if the row marks them and only they count."""
        if shape == INPUT_IDS:
            self._warn_of_unmarked_answers(record, texts, warn)
            return {}
        is_chat = _is_chat(shape, texts)
        for name in sorted(set(texts).difference(shape, _CHAT_OPTIONS if is_chat else ())):
            is_copy = name == "prompt" and _repeats_a_message(texts[name], texts[shape[0]])
            if texts[name] and not is_copy:
                warn(
                    f"The column {name} is not read, because rows that have it are read from {' and '.join(shape)}. "
                    "Remove the column that is not meant."
                )
        if not is_chat:
            return self._encode_strings(shape, texts, warn)
        template = self.tokenizer.chat_template
        if shape == _PROMPT_COMPLETION:
            return encode_chat_completion(template, texts, self.trains_on_answers, warn)
        return encode_conversation(template, texts, shape[0], self.trains_on_answers, warn)

    def _can_encode(self, shape: Shape, texts: Texts) -> bool:
        if all(holds_messages(texts[name]) for name in shape):
            return self.tokenizer.has_chat_template
        return shape == _PROMPT_COMPLETION and all(isinstance(texts[name], str) for name in shape)

    def _encode_strings(self, shape: Shape, texts: Texts, warn: WarnFn) -> Record:
        for name in shape:
            _check_string(name, texts[name], shape)
        text = "".join(texts[name] for name in shape)
        input_ids = self.tokenizer.encode_row(text, add_eos=True)
        if shape == _TEXT and text.lstrip().startswith("[") and holds_messages(text):
            warn(
                "text holds a conversation as JSON, and is read as plain text. Name it messages to apply the template."
            )
        if shape == _TEXT or not self.trains_on_answers:
            return {"input_ids": np.array(input_ids, np.int64)}
        prompt_ids = self.tokenizer.encode_row(texts["prompt"])
        if self.tokenizer.adds_eos and input_ids[: len(prompt_ids)] != prompt_ids:
            prompt_ids = prompt_ids[:-1]
        return mark_completion(prompt_ids, input_ids, warn)

    def _warn_of_unmarked_answers(self, record: Record, texts: Texts, warn: WarnFn) -> None:
        if not self.trains_on_answers or any(name in record for name in (*EXPLICIT_LABELS, *ANSWER_MASKS)):
            return
        for name in ("completion", "messages", "conversations"):
            if name in texts:
                warn(
                    f"Rows have both input_ids and {name}. Only input_ids is read, so the prompts are trained on too. "
                    "Remove input_ids or add a completion_mask, or set task.train_on to all if that is meant."
                )


def _is_chat(shape: Shape, texts: Texts) -> bool:
    if shape == _PROMPT_COMPLETION:
        # A completion that is a string may be an answer in JSON, so the prompt decides.
        return not isinstance(texts["prompt"], str) or all(holds_messages(texts[name]) for name in shape)
    if shape == _TEXT:
        return isinstance(texts["text"], list) and holds_messages(texts["text"])
    return True


def _repeats_a_message(value: Any, messages: Any) -> bool:
    """Many datasets of conversations have a copy of the first question in a column `prompt`."""
    return isinstance(messages, list) and any(
        isinstance(message, Mapping) and message.get("content") == value for message in messages
    )


def _check_string(name: str, value: Any, shape: Shape) -> None:
    if not isinstance(value, str):
        expected = "a string or a list of messages" if shape == _TEXT else "a string, as prompt is"
        raise ValueError(f"{name} is {repr(value)[:_MAX_REPR_LENGTH]}, and must be {expected}")
    try:
        value.encode()
    except UnicodeError:
        raise ValueError(f"{name} holds half of a surrogate pair, which is not a character") from None
