"""Checks the structure of chat rows, and of rows with a prompt and a completion."""

from collections.abc import Iterator, Sequence
from typing import Any

from raytrain_app.data.formats.records import Rows
from raytrain_app.errors import JobError

CHAT_COLUMNS = ("messages", "conversations", "conversation")
PAIR_COLUMNS = ("prompt", "completion")

# ShareGPT's files use the second name of each pair.
_ROLE_KEYS = ("role", "from")
_CONTENT_KEYS = ("content", "value")


def text_row_errors(rows: Rows, columns: Sequence[str]) -> Iterator[JobError]:
    """Yields an error for each value of `columns` that no chat template or tokenizer could take."""
    for name in columns:
        if name not in rows.table.column_names:
            yield JobError(f"{rows.origin} has no column {name}, which the first file has. Give it that column too.")
            continue
        for position, value in enumerate(rows.python_values(name)):
            is_plain_text = name in PAIR_COLUMNS and isinstance(value, str)
            if not is_plain_text and (problem := _chat_problem(value)):
                yield rows.error(position, f"{name} {problem}")


def _chat_problem(messages: Any) -> str | None:
    if messages is None:
        return "is null"
    if not isinstance(messages, list):
        return "is not a list of messages"
    if not messages:
        return "has no messages"
    for number, message in enumerate(messages):
        if not isinstance(message, dict):
            return f"has {type(message).__name__} as message {number}, in place of a role and a content"
        if not any(isinstance(message.get(key), str) for key in _ROLE_KEYS):
            return f"has no role in message {number}"
        has_content = any(isinstance(message.get(key), str | list) for key in _CONTENT_KEYS)
        if not has_content and not message.get("tool_calls"):
            return f"has no content in message {number}"
    return None
