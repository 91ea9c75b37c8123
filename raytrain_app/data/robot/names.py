"""Reads what a dataset calls the dimensions of its state and action, and matches such names with each other.

Names are evidence and never a requirement, so names that cannot be understood count as none. A name that belongs to a
group, such as one of several columns, is stored as `group/name`.
"""

import json
import math
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from raytrain_app.data.formats.lerobot_meta import Metadata
from raytrain_app.errors import format_list

Names = Sequence[str] | None
_Key = tuple[str, ...]

# These words say where a value is stored, or that it is a position. They do not say which joint it belongs to.
_FILLER_WORDS = {
    *("observation", "observations", "obs", "state", "states", "action", "actions"),
    *("pos", "position", "positions", "qpos", "main", "leader", "follower"),
    *("target", "cmd", "command", "commanded", "desired", "measured", "present"),
    # Unitree's names are those of C++ constants, such as `kLeftElbow`.
    "k",
}
# A name that has only these words and numbers, such as `motor_3`, says no more than a position does.
_GENERIC_WORDS = {"motor", "motors", "joint", "joints", "dim", "axis", "dof", "value", "j", "q", "a", "s"}
_RATE_WORDS = {
    *("vel", "velocity", "velocities", "qvel", "speed", "delta", "twist"),
    *("dx", "dy", "dz", "droll", "dpitch", "dyaw", "drx", "dry", "drz", "vx", "vy", "vz", "wx", "wy", "wz"),
}
_EULER_WORDS = {"roll", "pitch", "yaw", "euler", "rpy"}
_ANGLE_WORDS = {*_EULER_WORDS, "heading", "theta", "rx", "ry", "rz"}
_GRIPPER_WORDS = {"gripper", "grip", "finger", "jaw", "claw"}
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\d_A-Z]+|\d+")


def read_names(
    metadata: Metadata, columns: Mapping[str, Sequence[str]], widths: Mapping[str, int]
) -> dict[str, list[str]]:
    """Returns the names of each vector that has one for every dimension. `columns` lists what each is made of."""
    features = _as_dict(metadata.info.get("features"))
    modality = _read_modality(metadata)
    names_by_vector = {}
    for vector, column_names in columns.items():
        names: list[str] = []
        for column in column_names:
            feature = _as_dict(features.get(column))
            own_names = _flatten(feature.get("names"))
            width = widths[vector] if len(column_names) == 1 else _declared_width(feature) or len(own_names)
            width = min(width, widths[vector])
            if len(own_names) != width:
                own_names = []
            if all(map(is_generic, own_names)):
                own_names = _modality_names(modality, column, width) or own_names
            if len(column_names) > 1:
                own_names = [f"{column}/{name}" for name in own_names or range(width)]
            names += own_names
        if len(names) == widths[vector]:
            names_by_vector[vector] = names
    return names_by_vector


def column_widths(metadata: Metadata, columns: Sequence[str], total_width: int) -> list[tuple[str, int]]:
    """Returns the columns of one vector with their widths, or nothing if the declared widths do not add up."""
    features = _as_dict(metadata.info.get("features"))
    widths = [_declared_width(_as_dict(features.get(column))) for column in columns]
    if widths.count(0) == 1:
        widths[widths.index(0)] = total_width - sum(widths)
    if len(columns) == 1:
        widths = [total_width]
    return list(zip(columns, widths, strict=True)) if sum(widths) == total_width and min(widths) > 0 else []


def match_names(names: Names, others: Names) -> dict[int, int]:
    """Returns the position in `others` of each name that has exactly one match there.

    Exact matches come first. Then words such as `action` and `pos` are ignored, and then the groups are too.
    """
    matches: dict[int, int] = {}
    for make_key in (_words, _meaningful_words, _ungrouped_words):
        own_positions = _unique_keys(names or (), make_key, excluded=set(matches))
        other_positions = _unique_keys(others or (), make_key, excluded=set(matches.values()))
        for key, position in own_positions.items():
            if key in other_positions:
                matches[position] = other_positions[key]
    return matches


def is_generic(name: str) -> bool:
    return all(word.isdigit() or word in _GENERIC_WORDS for word in _meaningful_words(name))


def is_rate(name: str) -> bool:
    return not _RATE_WORDS.isdisjoint(_words(name))


def is_angle(name: str) -> bool:
    return not _ANGLE_WORDS.isdisjoint(_words(name))


def is_euler_angle(name: str) -> bool:
    return not _EULER_WORDS.isdisjoint(_words(name))


def is_gripper(name: str) -> bool:
    """`gripper_roll` is the gripper's orientation, and not its opening."""
    return not _GRIPPER_WORDS.isdisjoint(_words(name)) and not is_angle(name)


def format_ranges(numbers: Sequence[int]) -> str:
    """Formats numbers with the consecutive ones as ranges, as in "0-2, 5"."""
    group_starts = np.flatnonzero(np.diff(numbers) != 1) + 1
    groups = np.split(np.array(numbers), group_starts)
    return format_list(f"{group[0]}-{group[-1]}" if len(group) > 1 else group[0] for group in groups)


def format_dimensions(dimensions: Sequence[int], names: Names) -> str:
    """Returns text such as "dimension 3 (roll)" or "dimensions 0-2"."""
    noun = "dimension" if len(dimensions) == 1 else "dimensions"
    labels = f" ({format_list((names[dimension] for dimension in dimensions), 4)})" if names else ""
    return f"{noun} {format_ranges(dimensions)}{labels}"


def _words(name: str) -> _Key:
    return tuple(word.casefold() for word in _WORD.findall(name))


def _meaningful_words(name: str) -> _Key:
    return tuple(word for word in _words(name) if word not in _FILLER_WORDS)


def _ungrouped_words(name: str) -> _Key:
    """A number means nothing without its group. A velocity is not the position of the same name."""
    own_name = name.rpartition("/")[2]
    if own_name.isdigit() or is_rate(name) != is_rate(own_name):
        return ()
    return _meaningful_words(own_name)


def _unique_keys(names: Sequence[str], make_key: Callable[[str], _Key], excluded: set[int]) -> dict[_Key, int]:
    keys = {position: make_key(name) for position, name in enumerate(names) if position not in excluded}
    counts = Counter(keys.values())
    return {key: position for position, key in keys.items() if key and counts[key] == 1}


def _flatten(names: Any) -> list[str]:
    """Takes a list, nested lists, a dict of lists such as `{"motors": [...]}`, or a dict from name to position."""
    if isinstance(names, str):
        return [names]
    if isinstance(names, list):
        return [name for entry in names for name in _flatten(entry)]
    if not isinstance(names, dict):
        return []
    if all(isinstance(position, int) for position in names.values()):
        return sorted(names, key=names.__getitem__)
    if all(key.isdecimal() for key in names):
        return _flatten([names[key] for key in sorted(names, key=int)])
    if len(names) == 1:
        return _flatten(list(names.values()))
    return [f"{group}/{name}" for group, members in names.items() for name in _flatten(members)]


def _declared_width(feature: Mapping[str, Any]) -> int:
    shape = feature.get("shape")
    is_valid = isinstance(shape, list) and all(isinstance(size, int) for size in shape)
    return math.prod(feature["shape"]) if is_valid else 0


def _read_modality(metadata: Metadata) -> dict[str, Any]:
    """Reads GR00T's meta/modality.json, which names slices of the columns."""
    file = metadata.root / "meta/modality.json"
    if not file.is_file():
        return {}
    try:
        return _as_dict(json.loads(file.read_bytes()))
    except (ValueError, RecursionError):
        return {}


def _modality_names(modality: Mapping[str, Any], column: str, width: int) -> list[str]:
    """Returns names such as `left_arm/0`, or none if no slice belongs to the column."""
    names: dict[int, str] = {}
    for vector, default_column in (("state", "observation.state"), ("action", "action")):
        for group, value in _as_dict(modality.get(vector)).items():
            entry = _as_dict(value)
            start = entry.get("start")
            end = entry.get("end")
            if (entry.get("original_key") or default_column) != column:
                continue
            if isinstance(start, int) and isinstance(end, int) and 0 <= start < end <= width:
                names |= {position: f"{group}/{position - start}" for position in range(start, end)}
    return [names.get(position, str(position)) for position in range(width)] if names else []


def _as_dict(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
