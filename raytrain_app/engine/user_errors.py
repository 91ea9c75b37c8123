"""Describing an exception from a user's code in two lines, in place of its traceback."""

import re

_FRAME = re.compile(r'^  File "(?P<path>[^"]+)", line \d+.*$', re.MULTILINE)
_LIBRARY_FOLDERS = ("/site-packages/", "/dist-packages/", "/raytrain_app/")
_MAX_MESSAGE_LENGTH = 600


def summarise_traceback(traceback: str) -> str:
    """Returns the last exception of a formatted traceback, and the innermost frame that is in the user's own code."""
    frames = list(_FRAME.finditer(traceback))
    if not frames:
        return traceback
    # The innermost frame's source follows it, indented. The exception begins at the first line that is not.
    lines = traceback[frames[-1].end() :].splitlines()
    start = next((index for index, line in enumerate(lines) if line and not line.startswith(" ")), 0)
    exception = "\n".join(lines[start:])[:_MAX_MESSAGE_LENGTH]

    user_frames = [frame for frame in frames if not any(folder in frame["path"] for folder in _LIBRARY_FOLDERS)]
    innermost_frame = (user_frames or frames)[-1]
    return f"{exception}\n{innermost_frame[0]}"
