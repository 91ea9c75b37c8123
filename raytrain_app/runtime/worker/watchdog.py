"""Ends a worker that has stopped making progress, so that Ray Train restarts the run.

The watchdog reads the training thread's stack to learn what that thread is doing, which costs the loop nothing.
"""

import faulthandler
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from types import CodeType
from typing import TypeVar

from raytrain_app.engine.checkpoint import saver
from raytrain_app.engine.parallel.gradients import GradientReducer
from raytrain_app.engine.parallel.group import Group
from raytrain_app.engine.parallel.replica import Replica
from raytrain_app.engine.probe.probe import Probe

T = TypeVar("T")
# Start-up gets at least this long, because it may download a model and copy the data.
_START_UP_TIMEOUT_S = 900.0
# Writing or reading a checkpoint gets this long, because a model may be large and the storage slow.
CHECKPOINT_TIMEOUT_S = 3600.0
# The probe makes several passes through the model, so it gets this many times as long as a step.
_PROBE_TIMEOUTS = 5
# When one rank hangs, all stall. The ranks that only wait for it give it this long to raise the alarm first.
_PEER_GRACE_S = 5.0
# A rank that is inside one of these functions is waiting for its peers. They are named by their code objects, so
# that moving or renaming one of them fails at import and not in silence.
_WAITS_FOR_PEERS = {
    GradientReducer.finalize_backward.__code__,
    Replica._read_from_device.__code__,
    Group.all_reduce.__code__,
    Group.all_gather_object.__code__,
}
# Code objects keep the path of the source file, which is the same for every function of a module.
_SAVER_FILE = saver.Saver.__init__.__code__.co_filename


class Watchdog:
    """Watches the thread that creates it. `on_hang` is told whether this rank is itself the one that hangs."""

    def __init__(self, timeout_s: float, on_hang: Callable[[bool], None]) -> None:
        self._timeout_s = timeout_s
        self._on_hang = on_hang
        self._deadline = time.monotonic() + max(timeout_s, _START_UP_TIMEOUT_S)
        self._watched_thread_id = threading.get_ident()
        self._saving_since: float | None = None
        self._probing_since: float | None = None
        self._closed = threading.Event()
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()

    def track(self, items: Iterable[T]) -> Iterator[T]:
        """Yields the items. Each time that the consumer comes back for another counts as progress."""
        for item in items:
            yield item
            self._deadline = time.monotonic() + self._timeout_s

    def close(self) -> None:
        self._closed.set()

    def _watch(self) -> None:
        while not self._closed.wait(min(1.0, self._timeout_s / 4)):
            stack = self._watched_stack()
            now = time.monotonic()
            self._extend_deadline_while_saving(stack, now)
            self._extend_deadline_while_probing(stack, now)
            is_waiting_for_peers = not _WAITS_FOR_PEERS.isdisjoint(stack)
            grace_s = _PEER_GRACE_S if is_waiting_for_peers else 0.0
            if now > self._deadline + grace_s:
                self._exit_process(is_culprit=not is_waiting_for_peers)

    def _watched_stack(self) -> list[CodeType]:
        innermost_frame = sys._current_frames()[self._watched_thread_id]
        return [frame.f_code for frame, _ in traceback.walk_stack(innermost_frame)]

    def _extend_deadline_while_saving(self, stack: list[CodeType], now: float) -> None:
        if not any(code.co_filename == _SAVER_FILE for code in stack):
            self._saving_since = None
            return
        if self._saving_since is None:
            self._saving_since = now
        if now - self._saving_since < CHECKPOINT_TIMEOUT_S:
            self._deadline = max(self._deadline, now + self._timeout_s)

    def _extend_deadline_while_probing(self, stack: list[CodeType], now: float) -> None:
        if Probe.run.__code__ not in stack:
            return
        if self._probing_since is None:
            self._probing_since = now
        if now - self._probing_since < _PROBE_TIMEOUTS * self._timeout_s:
            self._deadline = max(self._deadline, now + self._timeout_s)

    def _exit_process(self, is_culprit: bool) -> None:
        with suppress(Exception):
            # Ray replaces `sys.stderr`, so the stacks go to the descriptor. They reach the run's log.txt.
            faulthandler.dump_traceback(file=2)
            self._on_hang(is_culprit)
        os._exit(1)
