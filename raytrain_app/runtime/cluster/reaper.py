"""Ends every process of a local cluster, however its driver ends.

Ray ends only the processes that the driver started itself, and expects their children to follow. But a worker that
is starting or stopping just then, and the node's agents, wait a minute or more for the cluster to come back.

All of a cluster's processes inherit a mark in their environment, by which they are found after their parents have
gone. The driver ends them when it leaves the cluster. In case it is killed, it also runs this file as a script.
"""

import os
import shutil
import signal
import subprocess
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

_MARK_VARIABLE = "RAYTRAIN_LOCAL_CLUSTER"
_POLL_S = 0.1
_KILL_POLL_S = 0.02
# A process that is stuck in a device driver or on a network disk cannot be killed, so the wait has a limit.
_KILL_TIMEOUT_S = 10.0


class Reaper:
    """Create one before the cluster starts, start the cluster inside `marking`, and close it after `ray.shutdown`."""

    def __init__(self) -> None:
        self._mark = uuid.uuid4().hex
        # If this driver is itself a process of a local cluster, the script must outlive that cluster too.
        unmarked_environment = {name: value for name, value in os.environ.items() if name != _MARK_VARIABLE}
        # In a session of its own, the script gets no signal that is meant for the driver's process group.
        self._script = subprocess.Popen(
            [sys.executable, "-P", __file__, str(os.getpid()), self._mark],
            env=unmarked_environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )

    @contextmanager
    def marking(self) -> Iterator[None]:
        """Marks the processes that start inside this block, and so all their descendants."""
        # Ray's processes change their titles, which without SPT_NOENV overwrites the environment that others can see.
        variables = {_MARK_VARIABLE: self._mark, "SPT_NOENV": "1"}
        previous = {name: os.environ[name] for name in variables if name in os.environ}
        os.environ.update(variables)
        try:
            yield
        finally:
            for name in variables:
                os.environ.pop(name, None)
            os.environ.update(previous)

    def set_session_folder(self, folder: str) -> None:
        """Tells the script where Ray spills objects to disk. Ray deletes those only if it is shut down."""
        assert self._script.stdin is not None
        with suppress(BrokenPipeError):
            self._script.stdin.write(os.fsencode(folder))

    def close(self) -> None:
        _kill_marked_processes(self._mark)
        with self._script:
            self._script.kill()


def _kill_marked_processes(mark: str) -> None:
    """Looks again until it finds none, because a process may start another just before it is killed."""
    deadline = time.monotonic() + _KILL_TIMEOUT_S
    dying: set[psutil.Process] = set()
    while time.monotonic() < deadline:
        dying = {process for process in dying if _is_alive(process)} | _marked_processes(mark)
        if not dying:
            return
        for process in dying:
            with suppress(psutil.Error):
                process.kill()
        time.sleep(_KILL_POLL_S)


def _marked_processes(mark: str) -> set[psutil.Process]:
    marked = set()
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if process.environ().get(_MARK_VARIABLE) == mark:
                marked.add(process)
    return marked


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _clean_up_after(driver_pid: int, mark: str) -> None:
    # A scheduler may send these to every process of a job, and kill the driver only later.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    # The end of the input would be no sure sign of the driver's death, since a fork of the driver keeps it open.
    while os.getppid() == driver_pid:
        time.sleep(_POLL_S)
    _kill_marked_processes(mark)
    os.set_blocking(sys.stdin.fileno(), False)
    if session_folder := sys.stdin.buffer.read():
        for folder in Path(os.fsdecode(session_folder)).glob("ray_spilled_objects*"):
            shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _clean_up_after(driver_pid=int(sys.argv[1]), mark=sys.argv[2])
