"""Chooses the columns of a robot's state and action, where their names make that clear."""

import re
from collections.abc import Sequence

from raytrain_app.data.formats.lerobot_rows import VectorColumns

# These are the defaults of a source's keys.
DEFAULT_COLUMNS = {"state": ["observation.state"], "action": ["action"]}
# These are other names of a whole vector.
_WHOLE_VECTOR = {
    "state": r"(obs(ervations?)?[./_])?(robot_)?(states?|proprio|qpos|agent_pos|joint_(states?|pos|positions?))",
    "action": r"actions?",
}
# A vector may instead be stored in parts, such as `action.left_arm` and `action.right_arm`.
_PART = {"state": r"(obs(ervations?)?[./_])?states?[./].+", "action": r"actions?[./].+"}


def choose_columns(names: Sequence[str]) -> VectorColumns:
    """Returns the columns of `state` and `action` among these numeric ones. A vector that is unclear gets none."""
    return {vector: _columns_of(vector, names) for vector in DEFAULT_COLUMNS}


def _columns_of(vector: str, names: Sequence[str]) -> list[str]:
    if DEFAULT_COLUMNS[vector][0] in names:
        return DEFAULT_COLUMNS[vector]
    if whole := _matching(_WHOLE_VECTOR[vector], names):
        return whole if len(whole) == 1 else []
    return _matching(_PART[vector], names)


def _matching(pattern: str, names: Sequence[str]) -> list[str]:
    return [name for name in names if re.fullmatch(pattern, name, re.IGNORECASE)]
