"""Brings a conversation, however it was stored, into the form that chat templates expect.

A `ValueError` says what is wrong with the conversation.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

Message = dict[str, Any]

# ShareGPT has its own names for a message's keys and for two of the roles.
_SHAREGPT_KEYS = {"from": "role", "value": "content"}
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
# An assistant's message needs no content if it has one of these.
_CONTENT_SUBSTITUTES = ("tool_calls", "reasoning_content", "reasoning", "thinking")
# A JSON schema may have null as the value of these keys.
_NULLABLE_SCHEMA_KEYS = ("default", "const")
_MAX_REPR_LENGTH = 60


@dataclass(frozen=True)
class Chat:
    """All that a chat template is given for one row."""

    messages: list[Message]
    tools: list[Any] | None = None
    # These are the row's `chat_template_kwargs`.
    variables: dict[str, Any] = field(default_factory=dict)


class ParsedMessages(NamedTuple):
    messages: list[Message]
    # Whether a tool call had a null argument that was taken to be Arrow's, and removed.
    lost_null_argument: bool


def holds_messages(value: Any) -> bool:
    """Returns whether the value is a list of messages or a JSON string of one, judging by the first message."""
    try:
        messages = _from_json(value, "")
        first = _from_json(messages[0], "") if isinstance(messages, list) and messages else None
    except ValueError:
        return False
    return isinstance(first, Mapping) and ("role" in first or "from" in first)


def parse_messages(value: Any, name: str) -> ParsedMessages:
    """Returns the messages that a value holds. `name` is the value's column, for errors."""
    items = _from_json(value, name)
    if not isinstance(items, list | tuple) or not items:
        raise ValueError(f"{name} is {_show(items)}, and must be a list of one or more messages")
    stored = [_from_json(item, name) for item in items]
    for message in stored:
        if not isinstance(message, Mapping):
            raise ValueError(f"{name} holds {_show(message)}, which is not a message with a role and a content")

    # Arrow gives all the dicts of a column the same keys, and fills in nulls. A null key of a message gives that away.
    # Otherwise a null inside a tool call is an argument's real value.
    is_filled = any(value is None and key != "content" for message in stored for key, value in message.items())
    lost_null_argument = is_filled and any(_has_null_argument(message) for message in stored)
    if is_filled:
        stored = _without_nulls(stored)
    return ParsedMessages([_parse_message(message, name) for message in stored], lost_null_argument)


def parse_tools(value: Any) -> list[Any] | None:
    """Returns a row's tools. An empty list gives None, because some templates would announce that there are tools."""
    tools = _from_json(value or None, "tools")
    if not tools:
        return None
    if not isinstance(tools, list):
        raise ValueError(f"tools is {_show(tools)}, and must be a list of JSON schemas")
    tools = [_from_json(tool, "tools") for tool in tools]
    is_filled = _without_nulls(tools, kept_keys=_NULLABLE_SCHEMA_KEYS) != tools
    return _without_nulls(tools) if is_filled else tools


def parse_variables(value: Any) -> dict[str, Any]:
    """Returns a row's `chat_template_kwargs`."""
    variables = _from_json(value or {}, "chat_template_kwargs")
    if not isinstance(variables, Mapping):
        raise ValueError(f"chat_template_kwargs is {_show(variables)}, and must be a dict")
    return _without_nulls(variables)


def content_texts(message: Message) -> list[str]:
    """Returns the text of each part of a message's content."""
    content = message.get("content")
    if _is_list_of_parts(content):
        return [part["text"] for part in message["content"]]
    return [content] if isinstance(content, str) else []


def function_of(tool_or_call: Any) -> Mapping[str, Any]:
    """Returns the dict with the function's name, which a tool or a tool call may have under `function`."""
    function = tool_or_call.get("function") or tool_or_call if isinstance(tool_or_call, Mapping) else None
    return function if isinstance(function, Mapping) else {}


def _parse_message(stored: Mapping[str, Any], name: str) -> Message:
    message = {key: value for key, value in stored.items() if value is not None}
    if "role" not in message:
        message = {_SHAREGPT_KEYS.get(key, key): value for key, value in message.items()}
    role = message.get("role")
    if not isinstance(role, str):
        raise ValueError(f"a message in {name} has no role: {_show(stored)}")
    message["role"] = _SHAREGPT_ROLES.get(role, role)

    if "tool_calls" in message:
        message["tool_calls"] = _from_json(message["tool_calls"] or [], "tool_calls")
        if not isinstance(message["tool_calls"], list):
            raise ValueError(f"tool_calls is {_show(message['tool_calls'])}, and must be a list")
        # Many templates test only whether the key is there.
        if not message["tool_calls"]:
            del message["tool_calls"]

    content = message.get("content")
    if content is None:
        if not any(key in message for key in _CONTENT_SUBSTITUTES):
            raise ValueError(f"a message in {name} has no content: {_show(stored)}")
    elif role == "tool" and not _is_list_of_parts(content):
        # A tool's result may be any JSON value.
        pass
    elif isinstance(content, list):
        message["content"] = [_parse_part(part, name) for part in content]
    elif not isinstance(content, str):
        raise ValueError(f"a message in {name} has the content {_show(content)}, which is not text")
    return message


def _is_list_of_parts(content: Any) -> bool:
    return isinstance(content, list) and all(isinstance(part, Mapping) and "type" in part for part in content)


def _parse_part(part: Any, name: str) -> dict[str, str]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if isinstance(part, Mapping) and part.get("type") in ("text", None) and isinstance(part.get("text"), str):
        return {"type": "text", "text": part["text"]}
    raise ValueError(f"a message in {name} has the part {_show(part)}, and only text can be read")


def _has_null_argument(message: Mapping[str, Any]) -> bool:
    calls = message.get("tool_calls")
    arguments = [function_of(call).get("arguments") for call in calls] if isinstance(calls, list) else []
    return _without_nulls(arguments) != arguments


def _without_nulls(value: Any, kept_keys: tuple[str, ...] = ()) -> Any:
    """Removes the keys whose value is null from dicts at any depth, apart from `kept_keys`."""
    if isinstance(value, Mapping):
        kept = {key: item for key, item in value.items() if item is not None or key in kept_keys}
        return {key: _without_nulls(item, kept_keys) for key, item in kept.items()}
    if isinstance(value, list):
        return [_without_nulls(item, kept_keys) for item in value]
    return value


def _from_json(value: Any, name: str) -> Any:
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        raise ValueError(f"{name} holds the string {_show(value)}, which is not valid JSON") from None


def _show(value: Any) -> str:
    return repr(value)[:_MAX_REPR_LENGTH]
