"""Turns a row's conversation into token ids and masks, and names what the chat template leaves out of it."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from raytrain_app.data.formats.sequences.columns import Record, WarnFn
from raytrain_app.utils.chat_messages import (
    Chat,
    Message,
    content_texts,
    function_of,
    holds_messages,
    parse_messages,
    parse_tools,
    parse_variables,
)
from raytrain_app.utils.chat_template import AnswersNotFound, ChatTemplate, common_prefix_length

_TEXT_ROLES = ("system", "developer", "user", "assistant")
_KNOWN_ROLES = (*_TEXT_ROLES, "tool", "ipython", "function", "observation", "environment")
# Other trainers weight a message, or leave it out of the loss, by these keys.
_LOSS_KEYS = ("weight", "loss", "loss_mask", "train", "training")
_WORD = re.compile(r"\w+")
# A message's last word is looked for in this many of its last characters.
_TAIL_LENGTH = 40


def encode_conversation(
    template: ChatTemplate, texts: Mapping[str, Any], column: str, trains_on_answers: bool, warn: WarnFn
) -> Record:
    """Returns the `input_ids` of the conversation in a column, with `assistant_masks` if only the answers count."""
    chat = _build_chat(template, _read_messages(texts, column, warn), texts, warn)
    if not trains_on_answers:
        return {"input_ids": np.array(template.encode(chat), np.int64)}
    return _mark_assistant(template, chat, warn)


def encode_chat_completion(
    template: ChatTemplate, texts: Mapping[str, Any], trains_on_answers: bool, warn: WarnFn
) -> Record:
    """Returns the `input_ids` of a prompt and a completion that are conversations, with masks for the answers."""
    prompt = _read_messages(texts, "prompt", warn)
    if isinstance(texts["completion"], str) and not holds_messages(texts["completion"]):
        raise ValueError("completion is a string, and must be a list of messages, as prompt is")
    completion = _read_messages(texts, "completion", warn)
    chat = _build_chat(template, [*prompt, *completion], texts, warn)
    input_ids = template.encode(chat)
    if not trains_on_answers:
        return {"input_ids": np.array(input_ids, np.int64)}
    prompt_ids = template.encode(replace(chat, messages=chat.messages[: len(prompt)]), add_generation_prompt=True)
    record = mark_completion(prompt_ids, input_ids, warn)
    if any(message["role"] != "assistant" for message in completion):
        # A tool's result or a further question is not an answer, although it is in the completion.
        record |= _mark_assistant(template, chat, warn)
    return record


def mark_completion(prompt_ids: list[int], input_ids: list[int], warn: WarnFn) -> Record:
    """Returns the ids with a `completion_mask`. As in trl, the completion starts where they leave the prompt's ids."""
    prompt_length = common_prefix_length(prompt_ids, input_ids)
    if prompt_length < len(prompt_ids):
        warn(
            "The prompt alone gives other tokens than it does before its completion, so the model will be prompted "
            "with tokens that it was not trained on. Everything from the first difference on counts as the completion. "
            "End the prompt where a token ends, for example by moving its last space to the completion."
        )
    is_completion = np.arange(len(input_ids)) >= prompt_length
    return {"input_ids": np.array(input_ids, np.int64), "completion_mask": is_completion}


def _mark_assistant(template: ChatTemplate, chat: Chat, warn: WarnFn) -> Record:
    try:
        marked = template.encode_with_answers(chat)
    except AnswersNotFound:
        raise ValueError(
            "the assistant's turns cannot be told from the rest in what the chat template makes of it. Put "
            "{% generation %} marks in the template, or set task.train_on to all"
        ) from None
    input_ids = np.array(marked.input_ids, np.int64)
    answer_ids = input_ids[marked.is_answer].tolist()
    if answer_ids and not template.ends_with_control_token(answer_ids):
        warn(
            "The last answer's trained tokens do not end in a special token, so the model may not learn to stop. End "
            "each turn of the chat template with one, inside any {% generation %} marks, or set task.train_on to all."
        )
    for message in chat.messages:
        if message["role"] not in _KNOWN_ROLES:
            warn(
                f"The role {message['role']!r} is not known, and is not taken to be the assistant. If its messages "
                "are answers, rename it to assistant, or set task.train_on to all."
            )
    return {"input_ids": input_ids, "assistant_masks": marked.is_answer}


def _read_messages(texts: Mapping[str, Any], column: str, warn: WarnFn) -> list[Message]:
    parsed = parse_messages(texts[column], column)
    if parsed.lost_null_argument:
        warn(
            "Null arguments of tool calls are left out, because Arrow fills in a null for every argument that only "
            f"other calls have. Store {column} as a JSON string to keep each call exactly as it was written."
        )
    for message in parsed.messages:
        for key in _LOSS_KEYS:
            is_default = message.get(key) in (None, message["role"] == "assistant")
            if not is_default:
                warn(
                    f"The key {key} of a message is not read. To train on the last answer alone, split the "
                    "conversation into prompt and completion."
                )
    return parsed.messages


def _build_chat(template: ChatTemplate, messages: list[Message], texts: Mapping[str, Any], warn: WarnFn) -> Chat:
    tools = parse_tools(texts.get("tools"))
    variables = parse_variables(texts.get("chat_template_kwargs"))
    chat = template.adapt(Chat(messages, tools=tools, variables=variables))
    text = template.render(chat)
    source = template.source(chat)
    for part in _left_out(chat, text, source):
        warn(f"The chat template leaves out {part}. Set task.tokenizer to one whose template does not.")
    if "strftime_now" in source and "date_string" not in variables:
        warn(
            "The chat template reads the clock, so rows that are prepared on another day may differ, and the run "
            "would not resume on them. Keep data.cache, or put a fixed date in the template of task.tokenizer."
        )
    return chat


def _left_out(chat: Chat, text: str, source: str) -> list[str]:
    """Describes each part of the row that has no effect on `text`, which the template `source` rendered from it."""
    parts = [f"{key} of chat_template_kwargs" for key in chat.variables if key not in source and key != "chat_template"]
    if chat.tools and "tools" not in source:
        parts.append("the column tools")
    for message in chat.messages:
        names = [function_of(call).get("name") for call in message.get("tool_calls", ())]
        if names and ("tool_calls" not in source or any(str(name) not in text for name in names)):
            parts.append("tool calls")
        # Only the last word is looked for, because a template may trim a message, escape it or drop its reasoning.
        words = _WORD.findall(" ".join(content_texts(message))[-_TAIL_LENGTH:])
        is_verbatim = message["role"] in _TEXT_ROLES
        if words and (is_verbatim or words[-1].isascii()) and words[-1] not in text:
            parts.append(f"messages of the role {message['role']!r}")
    return parts
