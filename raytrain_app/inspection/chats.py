"""Lets training's own converter read conversations without a model, by standing in for the model's chat template."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from raytrain_app.utils.chat_messages import Chat, Message, content_texts, function_of
from raytrain_app.utils.chat_template import ChatTemplate, MarkedIds
from raytrain_app.utils.tokenizer import BYTE_TOKENIZER, Tokenizer


class StandInTokenizer(Tokenizer):
    """The byte tokenizer, with a template that takes every conversation and leaves nothing out."""

    def __init__(self) -> None:
        super().__init__(BYTE_TOKENIZER)
        self.has_read_chats = False

    @property
    def has_chat_template(self) -> bool:
        return True

    @cached_property
    def chat_template(self) -> ChatTemplate:
        self.has_read_chats = True
        return _PlainTemplate(tokenizer=None)


class _PlainTemplate(ChatTemplate):
    """Writes each message as a line, and takes the text's bytes for its tokens."""

    def source(self, chat: Chat) -> str:
        """A template is taken to use whatever its source names."""
        return " ".join(["tools", "tool_calls", *chat.variables])

    def adapt(self, chat: Chat) -> Chat:
        return chat

    def render(self, chat: Chat, add_generation_prompt: bool = False) -> str:
        return "".join(map(_render_message, chat.messages))

    def encode(self, chat: Chat, add_generation_prompt: bool = False) -> list[int]:
        try:
            return list(self.render(chat).encode())
        except UnicodeError:
            raise ValueError("a message holds half of a surrogate pair, which is not a character") from None

    def encode_with_answers(self, chat: Chat) -> MarkedIds:
        lengths = [len(self.encode(replace(chat, messages=[message]))) for message in chat.messages]
        is_answer = [message["role"] == "assistant" for message in chat.messages]
        return MarkedIds(self.encode(chat), np.repeat(is_answer, lengths))

    def ends_with_control_token(self, ids: object) -> bool:
        return True


def _render_message(message: Message) -> str:
    function_names = [str(function_of(call).get("name")) for call in message.get("tool_calls", ())]
    return " ".join([message["role"], *content_texts(message), *function_names]) + "\n"
