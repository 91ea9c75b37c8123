"""Reads YAML as its writer meant it, and writes YAML that reads back the same.

YAML 1.1 makes `3e-4` a string, `no` a boolean and `010` eight. Here an unquoted scalar stays text until the schema
says which type is wanted, so `name: no` is a name and `gpu: no` is false.
"""

import re
from typing import Any

import yaml

from raytrain_app.errors import JobError

MAX_BYTES = 4 << 20
# A value counts once for every alias that repeats it, because a small file can expand to a huge job.
MAX_VALUES = 500_000
MAX_DEPTH = 32

_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NULLS = ("", "~", "null", "Null", "NULL")
_MERGE_KEY = "<<"
_INTEGER = re.compile(r"[-+]?\d+(_\d+)*")
_FLOAT = re.compile(r"[-+]?(\d+(_\d+)*\.?\d*|\.\d+)([eE][-+]?\d+)?")
# Python refuses to convert a very long string of digits to an int, so such a number is read as a float.
_MAX_INTEGER_LENGTH = 99


class PlainScalar(str):
    """A scalar that was written without quotes, which YAML calls plain. Its type has not been decided yet."""

    def inferred_value(self) -> int | float | bool | str:
        """Returns the number or the boolean that the text spells, or else the text as an ordinary string."""
        if _INTEGER.fullmatch(self) and len(self) <= _MAX_INTEGER_LENGTH:
            return int(self)
        if _FLOAT.fullmatch(self):
            return float(self)
        return _BOOLEANS.get(self.lower(), str(self))


def parse(text: str | bytes, origin: str) -> Any:
    """Returns nested dicts and lists whose leaves are None, strings and `PlainScalar`s.

    `origin` names the file or the override in error messages.
    """
    if len(text) > MAX_BYTES:
        raise JobError(f"{origin} is over {MAX_BYTES >> 20} MiB, too large for a job. Is it the right file?")
    try:
        root = yaml.compose(text, yaml.BaseLoader)
        if root is None:
            return None
        return _NodeConverter(origin).convert(root, depth=0)
    except RecursionError:
        message = f"{origin} nests over {MAX_DEPTH} deep or has over {MAX_VALUES:,} values. Simplify it."
        raise JobError(message) from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise JobError(
            f"{origin}{line}: not valid YAML ({error.problem}). Check brackets and quotes, and indent with spaces."
        ) from None
    except yaml.YAMLError:
        raise JobError(f"{origin} is not text. Save it as UTF-8.") from None


class _NodeConverter:
    """Converts PyYAML's nodes to Python values. Each use of an alias gets a separate copy."""

    def __init__(self, origin: str) -> None:
        self._origin = origin
        self._value_count = 0

    def convert(self, node: yaml.Node, depth: int) -> Any:
        self._value_count += 1
        if self._value_count > MAX_VALUES or depth > MAX_DEPTH:
            # PyYAML itself raises this error on very deep nesting, so `parse` handles both in one place.
            raise RecursionError
        if isinstance(node, yaml.SequenceNode):
            return [self.convert(item, depth + 1) for item in node.value]
        if isinstance(node, yaml.ScalarNode):
            return _convert_scalar(node)
        return self._convert_mapping(node, depth)

    def _convert_mapping(self, node: yaml.Node, depth: int) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        explicit: dict[str, Any] = {}
        for key_node, value_node in node.value:
            file_and_line = f"{self._origin}, line {key_node.start_mark.line + 1}"
            if not isinstance(key_node, yaml.ScalarNode):
                raise JobError(f"{file_and_line}: a key must be a plain name. Quote values that hold braces.")
            key = key_node.value
            if key in explicit:
                raise JobError(f"{file_and_line}: {key} is given twice. Merge the two, or remove one.")
            value = self.convert(value_node, depth + 1)
            if key != _MERGE_KEY:
                explicit[key] = value
                continue
            parents = value if isinstance(value, list) else [value]
            for parent in parents:
                if not isinstance(parent, dict):
                    raise JobError(f"{file_and_line}: only a mapping can be merged with <<.")
                # In a YAML merge, an earlier parent wins over a later one.
                merged = parent | merged
        return merged | explicit


def _convert_scalar(node: yaml.ScalarNode) -> str | None:
    is_plain = not node.style
    if not is_plain:
        return node.value
    if node.value in _NULLS:
        return None
    return PlainScalar(node.value)


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.ScalarNode:
        """Quotes text that `parse` would take for a number or a boolean. PyYAML would leave `1e3` unquoted."""
        needs_quotes = not isinstance(PlainScalar(text).inferred_value(), str)
        return self.represent_scalar("tag:yaml.org,2002:str", text, style="'" if needs_quotes else None)

    def represent_items(self, items: list[Any]) -> yaml.SequenceNode:
        """Writes a list of scalars in brackets, and any other list with one item to a line."""
        is_flat = not any(isinstance(item, dict | list) for item in items)
        return self.represent_sequence("tag:yaml.org,2002:seq", items, flow_style=is_flat)


_Dumper.add_representer(str, _Dumper.represent_text)
_Dumper.add_representer(list, _Dumper.represent_items)


def dump(value: Any) -> str:
    """Returns YAML that `parse` reads back to the same values."""
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=120)
