"""Starts the ranks as plain processes, calls functions in them under a deadline, and leaves nothing behind.

A rank is started before the job is resolved, and is sent each function's arguments in pickled form. Like a worker of a
real run, it therefore imports the user's code by name, and shares nothing that this process builds later.
"""

import faulthandler
import multiprocessing
import os
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import torch

from raytrain_app.commands.dry_run import failures
from raytrain_app.core.crashes import READ, read_trace, take_crash_record
from raytrain_app.core.metrics import RankMetrics
from raytrain_app.engine.parallel.group import RankError
from raytrain_app.errors import JobError

# A rank gets this long to write its stack when it is asked to, and to be found dead after its peer has lost it.
_GRACE_S = 1.0
_POLL_S = 0.1
_STDOUT_FD = 1
_STDERR_FD = 2


@dataclass(frozen=True)
class _Stage:
    text: str


@dataclass(frozen=True)
class _Returned:
    value: Any


class Rank:
    """What a function gets as its first argument when it is called in a rank. Each message counts as progress."""

    def __init__(self, number: int, folder: Path, connection: Connection) -> None:
        self.number = number
        # This is the temporary folder that all ranks share.
        self.folder = folder
        self.breadcrumb = _breadcrumb_path(folder, number)
        self._connection = connection

    def enter_stage(self, text: str) -> None:
        """Says what the rank does from here on. The text completes the sentence "Rank 0 died ..."."""
        self._connection.send(_Stage(text))

    def send_metrics(self, metrics: RankMetrics) -> None:
        self._connection.send(metrics)


@dataclass
class _Handle:
    """This process's view of one rank."""

    number: int
    process: BaseProcess
    connection: Connection
    stack_file: Path
    stage: str = "while starting"

    def read_stack(self) -> str:
        return self.stack_file.read_text(errors="replace") if self.stack_file.exists() else ""


class Ranks:
    """The ranks' processes, and the temporary folder that they work in."""

    def __init__(self, handles: list[_Handle], folder: Path) -> None:
        self.folder = folder
        # These name the rows that a dead rank was running.
        self.source_names: Sequence[str] = ()
        self._handles = handles

    def __len__(self) -> int:
        return len(self._handles)

    def call(
        self,
        function: Callable[..., Any],
        *arguments: Any,
        world_size: int,
        timeout_s: float,
        on_metrics: Callable[[RankMetrics], None] = lambda metrics: None,
    ) -> list[Any]:
        """Returns the results of `function(rank, *arguments)` in the first `world_size` ranks.

        Raises JobError if a rank raises or dies, or if none of them sends a message for `timeout_s`.
        """
        handles = self._handles[:world_size]
        for handle in handles:
            # A rank that is dead is found below.
            with suppress(ConnectionError):
                handle.connection.send((function, arguments))

        results: dict[int, Any] = {}
        while len(results) < world_size:
            busy = [handle for handle in handles if handle.number not in results]
            handle, message = self._receive(busy, timeout_s)
            if isinstance(message, _Stage):
                handle.stage = message.text
            elif isinstance(message, RankMetrics):
                on_metrics(message)
            elif isinstance(message, _Returned):
                results[handle.number] = message.value
            else:
                raise _explain_error(message, handle, handles, self.source_names)
        return [results[number] for number in range(world_size)]

    def _receive(self, handles: list[_Handle], timeout_s: float) -> tuple[_Handle, Any]:
        deadline = time.monotonic() + timeout_s
        while time.monotonic() < deadline:
            wait([handle.connection for handle in handles], _POLL_S)
            for handle in handles:
                # A dead rank's pipe stays open if a process that it forked is alive, so the rank itself is asked too.
                was_alive = handle.process.is_alive()
                if handle.connection.poll():
                    try:
                        return handle, handle.connection.recv()
                    except (EOFError, OSError):
                        raise _explain_death(handle, self.source_names) from None
                if not was_alive:
                    raise _explain_death(handle, self.source_names)
        raise _explain_hang(handles, timeout_s)


def _explain_error(error: RankError, handle: _Handle, handles: list[_Handle], source_names: Sequence[str]) -> JobError:
    """When a rank dies, its peer's next collective raises. The death is then the cause to name."""
    if error.exception_type is not JobError:
        may_have_lost_peer = error.is_transient or "gloo" in error.text
        wait([other.process.sentinel for other in handles], _GRACE_S if may_have_lost_peer else 0)
        for other in handles:
            if wait([other.process.sentinel], 0):
                return _explain_death(other, source_names)
    return failures.describe_exception(error, handle.stage)


def _explain_death(handle: _Handle, source_names: Sequence[str]) -> JobError:
    handle.process.join(_GRACE_S)
    exit_code = handle.process.exitcode or 0
    breadcrumb = _breadcrumb_path(handle.stack_file.parent, handle.number)
    stack_dump = handle.read_stack() + read_trace(breadcrumb)
    record = take_crash_record(breadcrumb)
    rows = record.name_rows(source_names) if record else ""
    is_in_read = record is not None and record.stage == READ
    return failures.describe_death(
        handle.number, exit_code, stage=handle.stage, stack_dump=stack_dump, rows=rows, is_in_read=is_in_read
    )


def _breadcrumb_path(folder: Path, rank: int) -> Path:
    return folder / f"breadcrumb-{rank}"


def _explain_hang(handles: list[_Handle], timeout_s: float) -> JobError:
    for handle in handles:
        assert handle.process.pid is not None
        with suppress(ProcessLookupError):
            os.kill(handle.process.pid, signal.SIGUSR1)
    time.sleep(_GRACE_S)
    stack_dumps = {handle.number: handle.read_stack() for handle in handles}
    return failures.describe_hang(stack_dumps, stage=handles[0].stage, timeout_s=timeout_s)


@contextmanager
def start_ranks(count: int) -> Iterator[Ranks]:
    """Yields idle ranks. When the block ends, they are killed with all that they started, and their folder is removed.

    Enter it before any of the user's code has run in this process.
    """
    context: Any = multiprocessing.get_context("fork" if _can_fork() else "forkserver")
    with ExitStack() as stack:
        try:
            temporary_folder = tempfile.TemporaryDirectory(prefix="raytrain-check-", ignore_cleanup_errors=True)
        except OSError as error:
            raise JobError(f"The dry run needs a temporary folder: {error}. Set TMPDIR to one.") from None
        folder = Path(stack.enter_context(temporary_folder))
        handles = []
        for number in range(count):
            own_end, ranks_end = context.Pipe()
            stack.enter_context(own_end)
            stack_file = folder / f"stack-{number}.txt"
            process = context.Process(target=_serve, args=(number, ranks_end, stack_file, dict(os.environ)))
            process.start()
            stack.callback(_kill, process)
            ranks_end.close()
            handles.append(_Handle(number, process, own_end, stack_file))
        yield Ranks(handles, folder)


def _can_fork() -> bool:
    """A fork spares each rank the import of torch. It is not safe on macOS, beside other threads, or with CUDA."""
    return sys.platform == "linux" and threading.active_count() == 1 and torch.cuda.device_count() == 0


def _kill(process: BaseProcess) -> None:
    """Kills a rank and its process group. A rank that has only just started leads no group yet."""
    assert process.pid is not None
    process.kill()
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    process.join()


def _serve(number: int, connection: Connection, stack_file: Path, environment: dict[str, str]) -> None:
    """The main thread of a rank. It only waits, to clean up if the command is killed before it can do so itself."""
    # In a session of its own, the rank does not get the terminal's Ctrl-C, and can be killed with its children.
    os.setsid()
    os.environ.update(environment)
    # The command's stdout is a job file, so whatever the user's code prints goes to stderr.
    os.dup2(_STDERR_FD, _STDOUT_FD)
    sys.stdout = sys.stderr = os.fdopen(_STDERR_FD, "w", buffering=1, errors="backslashreplace", closefd=False)
    parent = multiprocessing.parent_process()
    assert parent is not None
    folder = stack_file.parent
    with stack_file.open("w") as stacks:
        faulthandler.enable(stacks)
        faulthandler.register(signal.SIGUSR1, stacks)
        # Ray Train does not train on the main thread either. A new thread also gets a new OpenMP pool, where the
        # forked one would wait for threads that the fork did not copy.
        threading.Thread(target=_answer_calls, args=(Rank(number, folder, connection), connection), daemon=True).start()
        parent.join()
        shutil.rmtree(folder, ignore_errors=True)
        os.killpg(0, signal.SIGKILL)


def _answer_calls(rank: Rank, connection: Connection) -> None:
    # The pipe fails only if the command is gone, and the main thread then ends the process.
    with suppress(ConnectionError):
        while True:
            answer: _Returned | RankError
            try:
                function, arguments = connection.recv()
                answer = _Returned(function(rank, *arguments))
            except BaseException as error:
                answer = RankError.from_exception(error)
            connection.send(answer)
