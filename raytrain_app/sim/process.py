"""Starts an environment's own process, and calls it with a time limit."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from raytrain_app.config.references import search_path
from raytrain_app.errors import JobError
from raytrain_app.sim.plan import EnvPlan

_PROGRAM = "import sys; from raytrain_app.sim.host import Connection, serve; serve(Connection(int(sys.argv[1])))"
_STDERR_FD = 2
_POLL_S = 0.2
# Making an environment includes starting Python and importing the simulator, so it gets this much more time.
_START_S = 60.0
_CLOSE_S = 5.0


class EnvError(Exception):
    """The environment has failed. The message completes "The environment ..."."""


class EnvRaised(EnvError):
    pass


class EnvHung(EnvError):
    pass


class EnvProcess:
    """It starts with the first call. After any error it is ended, and `make` starts another.

    The calls raise JobError if the environment does not fit the robot, and EnvError if it fails.
    """

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._connection: Connection
        self._timeout_s = 0.0
        # This is the number of environments that the process holds.
        self.copies = 0

    def make(self, plan: EnvPlan, *, copies: int = 1, renders: bool = False) -> Any:
        """Returns the bounds of the action, or None."""
        if self._process is None:
            self._start()
        settings = plan.settings
        self._timeout_s = settings.timeout_s
        arguments = (settings.use, settings.args, plan.inputs, copies, renders or bool(plan.inputs.cameras))
        bounds = self._call("make", arguments, timeout_s=settings.timeout_s + _START_S)
        self.copies = copies
        return bounds

    def call(self, method: str, *arguments: Any) -> Any:
        """Calls a method of `Host`."""
        return self._call(method, arguments, self._timeout_s)

    def close(self) -> None:
        if self._process is not None:
            with suppress(EnvError):
                self._call("close", (), _CLOSE_S)
        self._kill()

    def _start(self) -> None:
        folders = dict.fromkeys([*search_path(), *map(os.path.abspath, sys.path)])
        ours, theirs = socket.socketpair()
        with theirs:
            self._connection = Connection(ours.detach())
            # It has its own process group, so that Ctrl-C does not look like a crash, and its children end with it.
            self._process = subprocess.Popen(
                [sys.executable, "-X", "faulthandler", "-c", _PROGRAM, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=_STDERR_FD,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(folders), "PYTHONHASHSEED": "0"},
                process_group=0,
            )

    def _call(self, method: str, arguments: tuple[Any, ...], timeout_s: float) -> Any:
        try:
            kind, value = self._exchange(method, arguments, timeout_s)
            if kind == "misfit":
                raise JobError(value)
            if kind == "error":
                raise EnvRaised(f"raised {' '.join(value.split())}")
            return value
        except BaseException:
            self._kill()
            raise

    def _exchange(self, method: str, arguments: tuple[Any, ...], timeout_s: float) -> tuple[str, Any]:
        process = self._process
        assert process is not None
        deadline = time.monotonic() + timeout_s
        with suppress(EOFError, OSError):
            self._connection.send((method, arguments))
            # A child of the environment may hold the connection open after the environment's own death.
            while process.poll() is None:
                if self._connection.poll(_POLL_S):
                    return self._connection.recv()
                if time.monotonic() > deadline:
                    raise EnvHung(f"hung in `{method}` for {timeout_s:g} s (timeout_s)")
        with suppress(subprocess.TimeoutExpired):
            process.wait(_CLOSE_S)
        raise EnvError(f"ended its process in `{method}`, {_describe_exit(process.returncode)}")

    def _kill(self) -> None:
        process = self._process
        self._process = None
        self.copies = 0
        if process is not None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            self._connection.close()


def _describe_exit(status: int | None) -> str:
    if status is not None and status < 0:
        return f"by the signal {-status} ({signal.strsignal(-status)})"
    return f"with the status {status}"
