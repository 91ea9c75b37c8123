"""The texts of a batch's `error` tag, which say why samples could not be read.

Most such samples are dropped. A mistake in the job, such as a transform that returns the wrong shape, must stop the
run instead. It travels in the same tag, so that all ranks stop together at the step that the sample belongs to.
"""

from raytrain_app.errors import RunFailed
from raytrain_app.redaction import redact

_FATAL_PREFIX = "<fatal> "
_MAX_REASON_LENGTH = 300


class ReadFailed(RunFailed):
    """The user's code cannot read, and neither a sample nor the model is to blame."""


def fatal(message: str) -> str:
    """Returns the text that makes the run stop with this message, which should name the fix."""
    return _FATAL_PREFIX + message


def fatal_message(text: str) -> str | None:
    """Reverses `fatal`. Returns None for the text of a sample that is only dropped."""
    return text.removeprefix(_FATAL_PREFIX) if text.startswith(_FATAL_PREFIX) else None


def tidy(text: str) -> str:
    """Returns the text as one line of valid Unicode without secrets. A reason to drop a sample is also kept short."""
    line = redact(" ".join(text.encode(errors="backslashreplace").decode().split()))
    if line.startswith(_FATAL_PREFIX) or len(line) <= _MAX_REASON_LENGTH:
        return line or "no reason was given"
    return f"{line[:_MAX_REASON_LENGTH]} ..."
