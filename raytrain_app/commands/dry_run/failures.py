"""Words what went wrong in a rank as a short message, with the innermost frame that is in the user's own code."""

import re
import signal
import sysconfig
from pathlib import Path

from raytrain_app.engine.parallel.group import RankError
from raytrain_app.errors import JobError

# Python's tracebacks and faulthandler's dumps both give a frame in this form.
_FRAME = re.compile(r'^  (File "(.+)", line \d+.*)$', re.MULTILINE)
_HEADING = re.compile(r"Rank \d+ failed (.+):\n")
_PACKAGE_FOLDER = f"{Path(__file__).parents[2]}/"
_STANDARD_LIBRARY = f"{sysconfig.get_path('stdlib')}/"
_MAX_EXCEPTION_LENGTH = 400


def describe_exception(error: RankError, stage: str) -> JobError:
    """`stage` says what the rank was doing, such as "at step 2", for an error whose own text does not."""
    frames = list(_FRAME.finditer(error.text))
    if error.exception_type is JobError or not frames:
        return JobError(error.text)

    # The frames and their source lines are indented. The exception starts at the first line after them that is not.
    lines_after_frames = error.text[frames[-1].end() :]
    _, exception = re.split(r"\n(?=\S)", lines_after_frames, maxsplit=1)
    if len(exception) > _MAX_EXCEPTION_LENGTH:
        exception = f"{exception[:_MAX_EXCEPTION_LENGTH]} ..."
    heading = _HEADING.match(error.text)
    when = heading[1] if heading else stage
    frame = _most_telling_frame(frames[::-1])
    if when.startswith(("at step", "in the validation")):
        return JobError(f"A trial step raised {exception}\n  {frame}\nThis was {when}. {_advice(exception)}")
    return JobError(f"The dry run failed {when}, with {exception}\n  {frame}\nTraining would fail there too.")


def describe_death(rank: int, exit_code: int, stage: str, stack_dump: str) -> JobError:
    """A negative `exit_code` is the number of the signal that ended the process."""
    if exit_code >= 0:
        cause = f"it exited with status {exit_code}"
    elif exit_code == -signal.SIGKILL:
        cause = "it was killed (SIGKILL), which is what happens when the machine runs out of memory"
    else:
        cause = f"{signal.strsignal(-exit_code)} (signal {-exit_code})"
    lines = [f"Rank {rank} died {stage}: {cause}.", *_user_frame_lines(stack_dump)]
    return JobError("\n".join([*lines, "Check task.model, and any other code that the job names."]))


def describe_hang(stack_dumps: dict[int, str], stage: str, timeout_s: float) -> JobError:
    """`stack_dumps` is by rank. A rank that only waits for the other has no frame of the user's."""
    lines = [f"The dry run hung {stage}: no progress for {timeout_s:.0f} s."]
    for rank, stack_dump in stack_dumps.items():
        lines += [f"{line} (rank {rank})" for line in _user_frame_lines(stack_dump)]
    advice = "A model must not wait for other ranks. If it is only slow here, raise scaling.hang_timeout_s."
    return JobError("\n".join([*lines, advice]))


def _advice(exception: str) -> str:
    if "mark a variable ready only once" in exception:
        return "On several workers, gradient checkpointing needs use_reentrant=False."
    return "Check task.model against the data."


def _user_frame_lines(stack_dump: str) -> list[str]:
    """Returns an indented line for the most telling frame, or none if the dump has no frame of the user's model."""
    # faulthandler lists the innermost frame first.
    frames = [frame for frame in _FRAME.finditer(stack_dump) if not _is_framework(frame[2])]
    return [f"  {_most_telling_frame(frames)}"] if frames else []


def _most_telling_frame(innermost_first: list[re.Match[str]]) -> str:
    """Prefers the user's own files to an installed model library, and that to torch and this package."""

    def distance_from_user(frame: re.Match[str]) -> tuple[bool, bool]:
        path = frame[2]
        return _is_framework(path), _is_installed(path)

    return min(innermost_first, key=distance_from_user)[1]


def _is_framework(path: str) -> bool:
    is_standard_library = path.startswith(_STANDARD_LIBRARY) and not _is_installed(path)
    return is_standard_library or path.startswith((_PACKAGE_FOLDER, "<")) or "/torch/" in path


def _is_installed(path: str) -> bool:
    return "/site-packages/" in path or "/dist-packages/" in path
