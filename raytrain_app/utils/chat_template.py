"""Applies a Hugging Face tokenizer's chat template, and finds the tokens that the assistant wrote.

A `ValueError` says why a conversation cannot be used.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from raytrain_app.utils.chat_messages import Chat, Message, content_texts

_GENERATION_MARK = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
# This stands in for an answer, to show where the template puts it. No real answer starts or ends like it.
_PLACEHOLDER = "\ue000answer\ue001"
# A template that expects a string prints a list of parts with this in it.
_PRINTED_PART = re.compile(r"""["']type["']: ?["']text["']""")
_LAST_WORD = re.compile(r"\S+\Z")
_MAX_REASON_LENGTH = 200


class AnswersNotFound(ValueError):
    """The template has no generation marks, and renders turns in a way that hides where an answer is."""


class MarkedIds(NamedTuple):
    input_ids: list[int]
    is_answer: np.ndarray


class _Span(NamedTuple):
    start: int
    end: int


class ChatTemplate:
    """The chat template of a transformers tokenizer."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def source(self, chat: Chat) -> str:
        """Returns the Jinja text that renders this conversation. A tokenizer may have another one for tools."""
        return self._tokenizer.get_chat_template(chat.variables.get("chat_template"), chat.tools)

    def adapt(self, chat: Chat) -> Chat:
        """Makes each content a string, unless the template understands lists of parts and messages without content."""
        if all(isinstance(message.get("content"), str) for message in chat.messages):
            return chat
        plain_chat = replace(chat, messages=[_with_string_content(message) for message in chat.messages])
        text = self._try_render(chat)
        plain_text = self._try_render(plain_chat)
        if text is None or plain_text is None:
            return plain_chat if text is None else chat
        prints_parts = len(_PRINTED_PART.findall(text)) > len(_PRINTED_PART.findall(plain_text))
        parts = [part.strip() for message in chat.messages for part in content_texts(message)]
        loses_parts = any(part in plain_text and part not in text for part in parts)
        return plain_chat if prints_parts or loses_parts else chat

    def render(self, chat: Chat, add_generation_prompt: bool = False) -> str:
        return self._apply(chat, tokenize=False, add_generation_prompt=add_generation_prompt)

    def encode(self, chat: Chat, add_generation_prompt: bool = False) -> list[int]:
        return self._tokenize(self.render(chat, add_generation_prompt))["input_ids"]

    def encode_with_answers(self, chat: Chat) -> MarkedIds:
        """Returns the ids, and marks the assistant's turns, each without its header and with its end-of-turn token."""
        has_offsets = getattr(self._tokenizer, "is_fast", False)
        if has_offsets and _GENERATION_MARK.search(self.source(chat)):
            encoding = self._apply(
                chat, return_dict=True, return_assistant_tokens_mask=True, tokenizer_kwargs={"verbose": False}
            )
            return MarkedIds(encoding["input_ids"], np.array(encoding["assistant_masks"], bool))

        text = self.render(chat)
        encoding = self._tokenize(text, return_offsets_mapping=has_offsets)
        input_ids = encoding["input_ids"]
        is_answer = np.zeros(len(input_ids), bool)
        offsets = np.array(encoding.get("offset_mapping", []), int).reshape(-1, 2)
        for turn, message in enumerate(chat.messages):
            if message["role"] != "assistant":
                continue
            span = self._answer_span(chat, turn, text)
            if has_offsets:
                # As in transformers, a token counts if any of its characters does.
                is_answer |= (offsets[:, 1] > span.start) & (offsets[:, 0] < span.end)
            else:
                first = common_prefix_length(self._tokenize(text[: span.start])["input_ids"], input_ids)
                stop = common_prefix_length(self._tokenize(text[: span.end])["input_ids"], input_ids)
                is_answer[first:stop] = True
        return MarkedIds(input_ids, is_answer)

    def ends_with_control_token(self, ids: Sequence[int]) -> bool:
        """Returns whether the last token that is not white space is a control token, such as the end of a turn."""
        for token_id in reversed(ids):
            if token := self._tokenizer.decode([token_id]).strip():
                return token in self._control_tokens
        return False

    @cached_property
    def _control_tokens(self) -> set[str]:
        """The special and added tokens, with one of which a template normally ends a turn."""
        return {token.strip() for token in self._tokenizer.get_added_vocab() if token.strip()}

    def _answer_span(self, chat: Chat, turn: int, text: str) -> _Span:
        """Returns where one of the assistant's turns is in `text`, which is the whole conversation."""
        start = self._start_after_prompt(chat, turn, text)
        end = self._end_of_prefix(chat, turn, text)
        if start is None or end is None:
            # The template has no generation prompt, always writes one, or treats the last turn specially, as those do
            # that drop the reasoning of earlier turns.
            content = self._content_span(chat, turn, text)
            start = content.start if start is None else start
            ends = (end, self._end_of_control_token(text, content.end))
            end = min((found for found in ends if found is not None), default=None)
            if end is None:
                end = self._end_of_closing_words(chat, turn, text, content.end)
        if end < start:
            raise AnswersNotFound
        return _Span(start, end)

    def _start_after_prompt(self, chat: Chat, turn: int, text: str) -> int | None:
        """Returns where the model would begin to generate this turn, if the template's generation prompt shows that."""
        earlier = replace(chat, messages=chat.messages[:turn])
        prompt = self._try_render(earlier, add_generation_prompt=True)
        if prompt is None or not text.startswith(prompt) or prompt == self._try_render(earlier):
            return None
        return len(prompt)

    def _end_of_prefix(self, chat: Chat, turn: int, text: str) -> int | None:
        """Returns where this turn ends, if the template renders it the same way when it is the last."""
        so_far = self._try_render(replace(chat, messages=chat.messages[: turn + 1]))
        return len(so_far) if so_far is not None and text.startswith(so_far) else None

    def _end_of_control_token(self, text: str, content_end: int) -> int | None:
        """Returns the end of the control token that follows a turn's content, with any line breaks after it."""
        rest = text[content_end:].lstrip()
        end_token = max((token for token in self._control_tokens if rest.startswith(token)), key=len, default=None)
        if end_token is None:
            return None
        return len(text) - len(rest.removeprefix(end_token).lstrip("\n"))

    def _end_of_closing_words(self, chat: Chat, turn: int, text: str, content_end: int) -> int:
        """Returns the end of the whole words that follow a turn's content both in `text` and when it is the last."""
        so_far = self._try_render(replace(chat, messages=chat.messages[: turn + 1])) or ""
        shared = text[content_end : common_prefix_length(so_far, text)]
        # The next turn's header may begin with the same characters as the end of the conversation does.
        return content_end + len(_LAST_WORD.sub("", shared).rstrip(" "))

    def _content_span(self, chat: Chat, turn: int, text: str) -> _Span:
        """Returns the part of `text` that changes when this turn is replaced by a placeholder."""
        # Some templates refuse a tool's result that follows no call, so the second stand-in keeps the turn's calls.
        for kept in ({"role": "assistant"}, chat.messages[turn]):
            messages = list(chat.messages)
            messages[turn] = kept | {"content": _PLACEHOLDER}
            other_text = self._try_render(replace(chat, messages=messages))
            if other_text is not None:
                break
        if other_text is None or other_text.count(_PLACEHOLDER) != 1:
            raise AnswersNotFound
        before, _, after = other_text.partition(_PLACEHOLDER)
        start = common_prefix_length(before, text)
        end = len(text) - common_prefix_length(after[::-1], text[start:][::-1])
        # If more than this turn has changed, the span may take in what someone else said.
        if _said_by_others(chat, turn, text[start:end], other_text[start : len(other_text) - len(text) + end]):
            raise AnswersNotFound
        return _Span(start, end)

    def _tokenize(self, text: str, **options: Any) -> Any:
        # The template writes the start token itself.
        return self._tokenizer(text, add_special_tokens=False, verbose=False, **options)

    def _try_render(self, chat: Chat, add_generation_prompt: bool = False) -> str | None:
        try:
            return self.render(chat, add_generation_prompt)
        except ValueError:
            return None

    def _apply(self, chat: Chat, **options: Any) -> Any:
        try:
            result = self._tokenizer.apply_chat_template(chat.messages, tools=chat.tools, **options, **chat.variables)
            if isinstance(result, str):
                # This raises for half of a surrogate pair, which JSON can hold and a tokenizer cannot.
                result.encode()
        except Exception as error:
            # A template is a program, and can raise anything.
            reason = str(error)[:_MAX_REASON_LENGTH]
            raise ValueError(f"the chat template of task.tokenizer fails on it ({reason})") from None
        return result


def common_prefix_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """Returns for how many items two strings, or two lists, agree from their start."""
    for position, (item, other_item) in enumerate(zip(first, second, strict=False)):
        if item != other_item:
            return position
    return min(len(first), len(second))


def _said_by_others(chat: Chat, turn: int, span_text: str, placeholder_span_text: str) -> bool:
    """Returns whether a span holds another message's content, both with the turn's content and with the placeholder."""
    around_placeholder = placeholder_span_text.replace(_PLACEHOLDER, "")
    others = [message for position, message in enumerate(chat.messages) if position != turn]
    texts = [text.strip() for message in others for text in content_texts(message)]
    return any(text and text in span_text and text in around_placeholder for text in texts)


def _with_string_content(message: Message) -> Message:
    content = message.get("content")
    if content is None or content == [] or content_texts(message):
        return message | {"content": "".join(content_texts(message))}
    return message
