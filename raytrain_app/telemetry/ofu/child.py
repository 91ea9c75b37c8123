"""The output of a monitoring program, which may die, fall silent or flood."""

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

from raytrain_app.telemetry.ofu.devices import Unavailable

_LONGEST_LINE = 4096
_MOST_BYTES_PER_S = 1 << 18
_PR_SET_PDEATHSIG = 1


def ask(command: Sequence[str]) -> str:
    """All that a short command prints."""
    return "\n".join(follow(command, threading.Event(), silence_s=30, most_lines=2000))


def follow(command: Sequence[str], stop: threading.Event, silence_s: float, most_lines: int = 0) -> Iterator[str]:
    """Lines as they are printed. The program is killed when the caller stops, however its thread or process ends."""
    prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else lambda *_: None
    ours, theirs = pty.openpty()  # on a pipe, it would buffer its output
    try:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=theirs,
            stderr=theirs,
            start_new_session=True,
            preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
        )
    except OSError as error:
        os.close(ours)
        raise Unavailable(f"cannot run {command[0]}: {error.strerror}") from None
    finally:
        os.close(theirs)
    try:
        last = ""
        for count, line in enumerate(_lines(ours, command[0], stop, silence_s), 1):
            if count == most_lines:
                raise Unavailable(f"{command[0]} floods its output")
            last = line.strip() or last
            yield line
        if not stop.is_set() and (status := _status(process)) != 0:
            raise Unavailable(f"{command[0]} ended with status {status}: {last[:200]}")
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        os.close(ours)


def _status(process: subprocess.Popen[bytes]) -> int | None:
    try:
        return process.wait(5)
    except subprocess.TimeoutExpired:
        return None


def _lines(descriptor: int, name: str, stop: threading.Event, silence_s: float) -> Iterator[str]:
    began = heard = time.monotonic()
    rest, total = b"", 0
    while not stop.is_set():
        if not select.select([descriptor], [], [], 0.1)[0]:
            if time.monotonic() - heard > silence_s:
                raise Unavailable(f"{name} has printed nothing for {silence_s:g} s")
            continue
        try:
            data = os.read(descriptor, 1 << 16)
        except OSError:  # how a terminal says that the other side has closed
            data = b""
        heard, total = time.monotonic(), total + len(data)
        if heard - began > 10:
            began, total = heard, len(data)
        if total > _MOST_BYTES_PER_S * (1 + heard - began):
            raise Unavailable(f"{name} floods its output")
        *lines, rest = (rest + (data or b"\n")).split(b"\n")
        rest = rest[:_LONGEST_LINE]
        yield from (line[:_LONGEST_LINE].decode(errors="replace").rstrip() for line in lines)
        if not data:
            return
