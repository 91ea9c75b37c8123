"""The ways a command ends badly, each with its exit status."""

import difflib
from collections.abc import Iterable, Mapping


class JobError(ValueError):
    """The job or its data is wrong. The message names the cause and the fix."""

    status = 2


class RunFailed(RuntimeError):
    """Training started and could not finish."""

    status = 1


class Diverged(RunFailed):
    """The numbers went bad, as they would again."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped the run. Running it again continues it."""

    status = 130


def suggest_nearest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest of `choices`, or lists them if none is near."""
    choices = list(choices)
    if near := difflib.get_close_matches(word, choices, n=1):
        return f"Did you mean {near[0]}?"
    return f"Choose from: {format_list(choices)}."


def format_differences(was: Mapping[str, object], now: Mapping[str, object], most: int = 8) -> str:
    """An indented line for each key whose value differs. It is empty if none does."""
    keys = [key for key in {**was, **now} if was.get(key) != now.get(key)]
    lines = [f"  {key}: was {was.get(key, 'absent')}, now {now.get(key, 'absent')}" for key in keys[:most]]
    return "\n".join(lines + ([f"  ... and {len(keys) - most} more"] if keys[most:] else []))


def format_list(items: Iterable[object], most: int = 20) -> str:
    texts = [str(item) for item in items]
    rest = f" and {len(texts) - most} more" if len(texts) > most else ""
    return ", ".join(texts[:most]) + rest if texts else "none"
