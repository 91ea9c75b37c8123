"""Turns an exception from the user's own code into a message that says where it was raised."""

import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from raytrain_app.errors import JobError, RunFailed

_LIBRARY_FOLDERS = [
    Path(__file__).parents[1],
    *(Path(sysconfig.get_path(name)) for name in ("stdlib", "platstdlib", "purelib", "platlib")),
]


@contextmanager
def explain_user_errors() -> Iterator[None]:
    """Raises JobError in place of an exception that passed through the user's code. Any other is left as it is."""
    try:
        yield
    except (JobError, RunFailed):
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        user_frames = [frame for frame in frames if _is_user_file(frame.filename)]
        if not user_frames:
            raise
        frame = user_frames[-1]
        place = f"{frame.filename}, line {frame.lineno}"
        raise JobError(f"{frame.name} raised {type(error).__name__}: {error} ({place}). Fix that code.") from error


def _is_user_file(file_name: str) -> bool:
    path = Path(file_name)
    # Frozen and compiled modules give a name that is not a full path.
    if not path.is_absolute() or "site-packages" in path.parts:
        return False
    return not any(path.is_relative_to(folder) for folder in _LIBRARY_FOLDERS)
