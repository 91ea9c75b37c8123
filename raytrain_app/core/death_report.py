"""Says which rows were being read or run if they end a process that has no driver to say so, such as that of `eval`."""

import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from raytrain_app.core.crashes import READ, take_crash_record

# The shell waits for a line. It gets none if this process dies, and only then does it pay for starting Python.
_RUN_UNLESS_DISMISSED = 'read -r line || exec "$@"'


@contextmanager
def reporting_death(source_names: Sequence[str]) -> Iterator[Path | None]:
    """Yields a path for a breadcrumb, which another process reads if this one dies inside the block.

    It yields None if that cannot be arranged, because the work is worth doing even so.
    """
    with ExitStack() as stack:
        breadcrumb: Path | None
        try:
            breadcrumb = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="raytrain-rows-")), "breadcrumb")
            report = [sys.executable, "-m", __name__, str(breadcrumb), *source_names]
            watcher = subprocess.Popen(["sh", "-c", _RUN_UNLESS_DISMISSED, "sh", *report], stdin=subprocess.PIPE)
            stack.callback(watcher.communicate, b"\n")
        except OSError:
            breadcrumb = None
        yield breadcrumb


def _report(breadcrumb: Path, source_names: Sequence[str]) -> None:
    record = take_crash_record(breadcrumb)
    shutil.rmtree(breadcrumb.parent, ignore_errors=True)
    if record is None:
        return
    how = record.describe() or "it exited or was killed, as when the machine runs out of memory"
    activity = "it was reading" if record.stage == READ else "the model was running"
    if record.stage == READ:
        advice = "Repair the data, or the code that reads it."
    elif len(record.rows) > 1:
        advice = "To find the row, add train.micro_batch_size=1 to the command."
    else:
        advice = "Repair that row or the model."
    rows = record.name_rows(source_names)
    sys.stderr.write(f"error: The process ended while {activity} {rows}: {how}. {advice}\n")


if __name__ == "__main__":
    _report(Path(sys.argv[1]), sys.argv[2:])
