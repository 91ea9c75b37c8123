"""YAML read as its writer meant it.

YAML 1.1 makes `3e-4` a string, `no` a boolean and `010` eight. Here an unquoted scalar stays text until the
schema says what is wanted: `name: no` is a name, and `gpu: no` is false.
"""

import re
from typing import Any

import yaml

from raytrain_app.errors import JobError

MAX_BYTES = 4 << 20
MAX_VALUES = 500_000  # with aliases expanded
MAX_DEPTH = 32

_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NOTHING = ("", "~", "null", "Null", "NULL")
_INTEGER = re.compile(r"[-+]?\d+(_\d+)*")
_FLOAT = re.compile(r"[-+]?(\d+(_\d+)*\.?\d*|\.\d+)([eE][-+]?\d+)?")


class Unquoted(str):
    """A scalar that was written without quotes."""

    def value(self) -> Any:
        if _INTEGER.fullmatch(self) and len(self) < 100:
            return int(self)
        if _FLOAT.fullmatch(self):
            return float(self)
        return _WORDS.get(self.lower(), str(self))


def parse(text: str | bytes, where: str) -> Any:
    """Mappings, lists, None, and strings, of which some are `Unquoted`."""
    if len(text) > MAX_BYTES:
        raise JobError(f"{where} is over {MAX_BYTES >> 20} MiB, too large for a job. Is it the right file?")
    budget = MAX_VALUES

    def convert(node: yaml.Node, depth: int) -> Any:
        nonlocal budget
        budget -= 1
        if budget < 0 or depth > MAX_DEPTH:
            raise RecursionError
        if isinstance(node, yaml.SequenceNode):
            return [convert(item, depth + 1) for item in node.value]
        if isinstance(node, yaml.ScalarNode):
            if node.style:
                return node.value
            return None if node.value in _NOTHING else Unquoted(node.value)
        inherited: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key, item in node.value:
            line = f"{where}, line {key.start_mark.line + 1}"
            if not isinstance(key, yaml.ScalarNode):
                raise JobError(f"{line}: a key must be a plain name. Quote values that hold braces.")
            if key.value in own:
                raise JobError(f"{line}: {key.value} is given twice. Merge the two, or remove one.")
            value = convert(item, depth + 1)
            if key.value != "<<":
                own[key.value] = value
                continue
            for parent in value if isinstance(value, list) else [value]:
                if not isinstance(parent, dict):
                    raise JobError(f"{line}: only a mapping can be merged with <<.")
                inherited = parent | inherited
        return inherited | own

    try:
        root = yaml.compose(text, yaml.BaseLoader)
        return None if root is None else convert(root, 0)
    except RecursionError:
        raise JobError(f"{where} nests over {MAX_DEPTH} deep or has over {MAX_VALUES:,} values. Simplify it.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise JobError(
            f"{where}{line}: not valid YAML ({error.problem}). Check brackets and quotes, and indent with spaces."
        ) from None
    except yaml.YAMLError:
        raise JobError(f"{where} is not text. Save it as UTF-8.") from None


class _Dumper(yaml.SafeDumper):
    def text(self, value: str) -> yaml.ScalarNode:
        misread = not isinstance(Unquoted(value).value(), str)
        return self.represent_scalar("tag:yaml.org,2002:str", value, style="'" if misread else None)

    def items(self, value: list[Any]) -> yaml.SequenceNode:
        flat = not any(isinstance(item, dict | list) for item in value)
        return self.represent_sequence("tag:yaml.org,2002:seq", value, flow_style=flat)


_Dumper.add_representer(str, _Dumper.text)
_Dumper.add_representer(list, _Dumper.items)


def dump(value: Any) -> str:
    """Text that `parse` reads back to the same values."""
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=120)
