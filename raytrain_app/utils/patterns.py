"""Globs on the names of parameters or modules, as `finetune.freeze`, `optim.groups` and `scaling.blocks` take them."""

import difflib
from collections.abc import Collection
from fnmatch import fnmatchcase

from raytrain_app.errors import JobError, format_list

_MAX_NEAR_NAMES = 5


def matching_names(pattern: str, names: Collection[str], *, key: str, kind: str = "parameter") -> list[str]:
    """Returns the names that the glob matches. If there are none, raises a JobError about the job key `key`."""
    matches = [name for name in names if fnmatchcase(name, pattern)]
    if matches:
        return matches
    text = pattern.strip("*.")
    near_names = [name for name in names if text in name]
    near_names = near_names or difflib.get_close_matches(text, names, n=_MAX_NEAR_NAMES, cutoff=0)
    raise JobError(
        f"{key}: {pattern!r} matches no {kind}. A pattern must match a whole name, and * stands for any text. "
        f"The nearest names are: {format_list(near_names, _MAX_NEAR_NAMES)}."
    )
