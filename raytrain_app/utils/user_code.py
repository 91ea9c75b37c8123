"""Describes an exception from the user's own code by its message and one frame, in place of a traceback."""

import re
import sysconfig
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from raytrain_app.errors import JobError, RunFailed

# Python's tracebacks and faulthandler's dumps both give a frame in this form.
_FRAME = re.compile(r'^  File "(?P<path>.+)", line \d+.*$', re.MULTILINE)
_PACKAGE_FOLDER = f"{Path(__file__).parents[1]}/"
_CALLER_FOLDERS = (f"{_PACKAGE_FOLDER}engine/", f"{_PACKAGE_FOLDER}commands/")
_STANDARD_LIBRARY = f"{sysconfig.get_path('stdlib')}/"
_MAX_EXCEPTION_LENGTH = 600


class Frame(NamedTuple):
    # This is the frame's line in the traceback, with its indent.
    text: str
    path: str

    @property
    def is_installed(self) -> bool:
        return "/site-packages/" in self.path or "/dist-packages/" in self.path

    @property
    def is_framework(self) -> bool:
        """Whether the frame is in this package, torch or Python. A frozen or compiled module has no full path."""
        is_standard_library = self.path.startswith(_STANDARD_LIBRARY) and not self.is_installed
        is_in_file = Path(self.path).is_absolute()
        return is_standard_library or not is_in_file or self.path.startswith(_PACKAGE_FOLDER) or "/torch/" in self.path


def is_user_file(path: str) -> bool:
    frame = Frame(text="", path=path)
    return not (frame.is_framework or frame.is_installed)


def parse_frames(text: str) -> list[Frame]:
    """Returns the frames of a formatted traceback or stack dump, in its order."""
    return [Frame(text=match[0], path=match["path"]) for match in _FRAME.finditer(text)]


def most_telling_frame(innermost_first: Sequence[Frame]) -> Frame:
    """Prefers the user's own files to an installed model library, and that to torch and this package."""
    return min(innermost_first, key=lambda frame: (frame.is_framework, frame.is_installed))


def find_model_frame(innermost_first: Sequence[Frame]) -> Frame | None:
    """Returns the most telling frame that the engine or a command has called, unless all are the framework's.

    The frames further out only say who started the work, such as Ray or the `raytrain` script.
    """
    called_frames = takewhile(lambda frame: not frame.path.startswith(_CALLER_FOLDERS), innermost_first)
    frames = [frame for frame in called_frames if not frame.is_framework]
    return most_telling_frame(frames) if frames else None


def summarise_traceback(text: str) -> str:
    """Returns the last exception of a formatted traceback, and on a further line its most telling frame."""
    frames = parse_frames(text)
    if not frames:
        return text
    # The innermost frame's source follows it, indented. The exception begins at the first line that is not.
    _, _, after_frames = text.rpartition(frames[-1].text)
    exception = re.split(r"\n(?=\S)", after_frames, maxsplit=1)[-1].rstrip()
    if len(exception) > _MAX_EXCEPTION_LENGTH:
        exception = f"{exception[:_MAX_EXCEPTION_LENGTH]} ..."
    return f"{exception}\n{most_telling_frame(frames[::-1]).text}"


@contextmanager
def explain_user_errors() -> Iterator[None]:
    """Raises JobError in place of an exception that passed through the user's code. Any other is left as it is."""
    try:
        yield
    except (JobError, RunFailed):
        raise
    except (Exception, SystemExit) as error:
        text = "".join(traceback.format_exception(error, chain=False))
        if not any(is_user_file(frame.path) for frame in parse_frames(text)):
            raise
        raise JobError(f"The job's code raised {summarise_traceback(text)}") from error
