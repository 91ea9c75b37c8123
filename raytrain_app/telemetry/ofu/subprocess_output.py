"""Reads the output of a monitoring program. One that fails, hangs or prints too much raises `BackendUnavailable`."""

import ctypes
import os
import pty
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence

from raytrain_app.telemetry.ofu.devices import BackendUnavailable

_MAX_LINE_BYTES = 4096
_MAX_BYTES_PER_S = 256 * 1024
# The rate of output is measured over windows of this length, so that a long quiet time cannot hide a flood.
_RATE_WINDOW_S = 10
_READ_BYTES = 64 * 1024
_POLL_S = 0.1
_EXIT_TIMEOUT_S = 5
# An error quotes this much of the program's last line.
_MAX_QUOTED_CHARS = 200
# The option of Linux's prctl(2) that sends a process a signal when its parent dies.
_PR_SET_PDEATHSIG = 1


def read_output(command: Sequence[str]) -> str:
    """Runs a short command to its end, and returns all that it printed."""
    lines = stream_lines(command, stop=threading.Event(), silence_timeout_s=30, line_limit=2000)
    return "\n".join(lines)


def stream_lines(
    command: Sequence[str], stop: threading.Event, silence_timeout_s: float, line_limit: int | None = None
) -> Iterator[str]:
    """Runs a command and yields its lines as they are printed, until it ends or `stop` is set.

    The program is killed when the caller stops iterating, however the caller's thread or process ends.
    """
    program = command[0]
    # The program writes to a pseudo-terminal, because on a pipe it would buffer its output.
    read_fd, write_fd = pty.openpty()
    try:
        process = _start_process(command, write_fd)
    except OSError as error:
        os.close(read_fd)
        raise BackendUnavailable(f"cannot run {program}: {error.strerror}") from None
    finally:
        os.close(write_fd)

    try:
        last_line = ""
        chunks = _read_chunks(read_fd, program=program, stop=stop, silence_timeout_s=silence_timeout_s)
        for line_number, line in enumerate(_split_lines(chunks), start=1):
            if line_number == line_limit:
                raise BackendUnavailable(f"{program} floods its output")
            if line.strip():
                last_line = line.strip()
            yield line
        if not stop.is_set():
            status = _wait_for_exit(process)
            if status != 0:
                raise BackendUnavailable(f"{program} ended with status {status}: {last_line[:_MAX_QUOTED_CHARS]}")
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        os.close(read_fd)


def _start_process(command: Sequence[str], output_fd: int) -> subprocess.Popen[bytes]:
    """Starts the command in a process group of its own. On Linux, the kernel kills it if the calling thread dies."""
    # The function is looked up before the fork, since the child of a threaded process can safely do very little.
    prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None

    def die_with_parent() -> None:
        if prctl is not None:
            prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

    return subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=output_fd,
        stderr=output_fd,
        start_new_session=True,
        preexec_fn=die_with_parent,
    )


def _wait_for_exit(process: subprocess.Popen[bytes]) -> int | None:
    """Returns the exit status, or None if the process does not exit soon."""
    try:
        return process.wait(timeout=_EXIT_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        return None


def _read_chunks(fd: int, program: str, stop: threading.Event, silence_timeout_s: float) -> Iterator[bytes]:
    """Yields output as it arrives, until `stop` is set. An empty chunk marks the end of the output."""
    last_read_at = time.monotonic()
    window_start = last_read_at
    window_bytes = 0
    # `select.select` refuses a descriptor above 1023, which a process with many open files may have.
    poller = select.poll()
    poller.register(fd, select.POLLIN)
    while not stop.is_set():
        if not poller.poll(1000 * _POLL_S):
            if time.monotonic() - last_read_at > silence_timeout_s:
                raise BackendUnavailable(f"{program} has printed nothing for {silence_timeout_s:g} s")
            continue
        try:
            chunk = os.read(fd, _READ_BYTES)
        except OSError:
            # A pseudo-terminal raises an error, where a pipe would return nothing, once its other end has closed.
            chunk = b""

        last_read_at = time.monotonic()
        if last_read_at - window_start > _RATE_WINDOW_S:
            window_start = last_read_at
            window_bytes = 0
        window_bytes += len(chunk)
        # The extra second allows for a burst at the start of a window.
        if window_bytes > _MAX_BYTES_PER_S * (1 + last_read_at - window_start):
            raise BackendUnavailable(f"{program} floods its output")
        yield chunk
        if not chunk:
            return


def _split_lines(chunks: Iterator[bytes]) -> Iterator[str]:
    """Yields decoded lines. Long ones are cut short, so that output without newlines cannot fill the memory."""
    partial_line = b""
    for chunk in chunks:
        if not chunk:
            # The end of the output also ends its last line.
            chunk = b"\n"
        *lines, partial_line = (partial_line + chunk).split(b"\n")
        partial_line = partial_line[:_MAX_LINE_BYTES]
        for line in lines:
            yield line[:_MAX_LINE_BYTES].decode(errors="replace").rstrip()
