"""Words what went wrong in a rank as a short message, with the innermost frame that is in the user's own code."""

import re
import signal

from raytrain_app.engine.parallel.group import RankError
from raytrain_app.errors import JobError
from raytrain_app.utils.user_code import find_model_frame, most_telling_frame, parse_frames, summarise_traceback

_HEADING = re.compile(r"Rank \d+ failed (.+):\n")


def describe_exception(error: RankError, stage: str) -> JobError:
    """`stage` says what the rank was doing, such as "at step 2", for an error whose own text does not."""
    if error.exception_type is JobError or not parse_frames(error.text):
        return JobError(error.text)
    summary = summarise_traceback(error.text)
    heading = _HEADING.match(error.text)
    when = heading[1] if heading else stage
    if when.startswith(("at step", "in the validation")):
        return JobError(f"A trial step raised {summary}\nThis was {when}. {_advice(summary)}")
    return JobError(f"The dry run failed {when}, with {summary}\nTraining would fail there too.")


def describe_death(
    rank: int, exit_code: int, stage: str, stack_dump: str, rows: str, is_in_read: bool = False
) -> JobError:
    """A negative `exit_code` is the number of the signal that ended the process. `rows` names what was run or read."""
    if exit_code >= 0:
        cause = f"it exited with status {exit_code}"
    elif exit_code == -signal.SIGKILL:
        cause = "it was killed (SIGKILL), which is what happens when the machine runs out of memory"
    else:
        cause = f"{signal.strsignal(-exit_code)} (signal {-exit_code})"
    lines = [f"Rank {rank} died {stage}: {cause}.", *_user_frame_lines(stack_dump)]
    if rows:
        activity = "It was reading" if is_in_read else "The model was running"
        lines.append(f"{activity} {rows}. If only a few rows do this, training finds and drops them.")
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
    # faulthandler puts an empty line between threads, and lists each one's innermost frame first.
    frames = [frame for stack in stack_dump.split("\n\n") if (frame := find_model_frame(parse_frames(stack)))]
    return [most_telling_frame(frames).text] if frames else []
