"""Ends a worker that has stopped making progress, so that it is replaced.

The watchdog reads the training thread's stack to learn what that thread is doing, which costs the loop nothing. When
one rank hangs, all stall. A rank that only waits for its peers is therefore never ended. It says that it is stalled,
and the driver decides. Once the wait is over, the rank gets that time back.
"""

import faulthandler
import gc
import math
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from types import CodeType
from typing import TypeVar

from raytrain_app.data import store_copies
from raytrain_app.engine.callbacks.runner import run_hook
from raytrain_app.engine.checkpoint import saver
from raytrain_app.engine.optim.targets import Targets
from raytrain_app.engine.parallel.exchange import Exchange
from raytrain_app.engine.parallel.gradients import GradientReducer
from raytrain_app.engine.parallel.group import Group
from raytrain_app.engine.parallel.process_group import ProcessGroup
from raytrain_app.engine.parallel.replica import Replica
from raytrain_app.engine.probe.probe import Probe
from raytrain_app.runtime.loading.feed import Feed
from raytrain_app.torch_compat import COMPILER_FILES
from raytrain_app.utils import outage

T = TypeVar("T")
# Start-up, the first step and a compilation each get at least this long.
_START_UP_TIMEOUT_S = 900.0
# Writing or reading a checkpoint gets this long, besides any outage, because a model may be large and the storage slow.
# So does fetching the shards that a step needs.
_TRANSFER_TIMEOUT_S = 3600.0
# The probe makes several passes through the model, so it gets this many times as long as a step.
_PROBE_TIMEOUTS = 5
# A callback's hook may run an evaluation of its own, so it gets this many times as long too.
_HOOK_TIMEOUTS = 5
# A wait that goes on for this long after its group was interrupted is no wait for a peer. The rank's device is stuck.
_INTERRUPTED_WAIT_S = 60.0
# A rank that is inside one of these functions is waiting for its peers. They are named by their code objects, so
# that moving or renaming one of them fails at import and not in silence.
_WAITS_FOR_PEERS = {
    function.__code__
    for function in (
        GradientReducer.attach,
        GradientReducer.finalize_backward,
        Exchange.run,
        Targets._gather,
        Targets._scatter,
        Replica._read_from_device,
        ProcessGroup.open,
        Group.all_reduce,
        Group.all_gather_object,
        Group.broadcast,
        Group.send,
        Group.receive,
    )
}
# These waits end by themselves if the storage or a loader does not come back. A download may take hours.
_WAITS_WITH_OWN_LIMIT = {outage.pause.__code__, store_copies.download.__code__, Feed._wait_for.__code__}
# Code objects keep the path of the source file, which is the same for every function of a module.
_SAVER_FILE = saver.Saver.__init__.__code__.co_filename
_FETCHER_FILES = os.path.join(os.path.dirname(store_copies.download.__code__.co_filename), "streaming", "")
# These files hold the collectives of `shard: full`. Importing them would cost every other run a second.
_FSDP_WAIT_FILES = {
    os.path.join(os.path.dirname(Replica.__init__.__code__.co_filename), "fsdp", name)
    for name in ("exchange.py", "transport.py", "whole_gradients.py")
}


class _Allowance:
    """More time for one kind of work, for as long as its code is on the stack."""

    def __init__(self, is_its_code: Callable[[CodeType], bool], seconds: float) -> None:
        self._is_its_code = is_its_code
        self._seconds = seconds
        self._since: float | None = None

    def restart(self) -> None:
        self._since = None

    def applies(self, stack: list[CodeType], now: float) -> bool:
        if not any(map(self._is_its_code, stack)):
            self._since = None
            return False
        # The watched thread may restart the clock at any moment, so it is read once.
        since = self._since = self._since or now
        return now - since < self._seconds


class Watchdog:
    """Watches the thread that creates it. `on_hang` is called with a description, just before the process ends."""

    def __init__(self, timeout_s: float, on_hang: Callable[[str], None], storage_timeout_s: float = 0.0) -> None:
        # This is true while the rank has been waiting for its peers for too long.
        self.is_stalled = False
        self._timeout_s = timeout_s
        self._on_hang = on_hang
        self._allowances = [
            _Allowance(lambda code: code.co_filename == _SAVER_FILE, _TRANSFER_TIMEOUT_S + storage_timeout_s),
            _Allowance(
                lambda code: code.co_filename.startswith(_FETCHER_FILES), _TRANSFER_TIMEOUT_S + storage_timeout_s
            ),
            _Allowance(lambda code: code in _WAITS_WITH_OWN_LIMIT, math.inf),
            _Allowance(lambda code: code is Probe.run.__code__, _PROBE_TIMEOUTS * timeout_s),
            # An allowance is followed by one more timeout.
            _Allowance(lambda code: code is run_hook.__code__, (_HOOK_TIMEOUTS - 1) * timeout_s),
            _Allowance(_is_compiler, _START_UP_TIMEOUT_S),
        ]
        self._watched_thread_id = threading.get_ident()
        self._closed = threading.Event()
        # Only the watched thread writes this, so the watchdog's own thread cannot replace it with an outdated value.
        self._deadline = math.inf
        self.allow_start_up()
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()

    def allow_start_up(self) -> None:
        """Gives the time of a start-up to what follows, and again to the first step after it."""
        self._is_starting = True
        self._excuses_waits_until = math.inf
        self.is_stalled = False
        self._allow(max(self._timeout_s, _START_UP_TIMEOUT_S))

    def begin_step(self) -> None:
        self._allow(max(self._timeout_s, _START_UP_TIMEOUT_S) if self._is_starting else self._timeout_s)
        self._is_starting = False
        for allowance in self._allowances:
            allowance.restart()

    def track(self, items: Iterable[T]) -> Iterator[T]:
        """Yields the items. Each time that the consumer comes back for another counts as progress."""
        for item in items:
            yield item
            self._deadline = max(self._deadline, time.monotonic() + self._timeout_s)

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._allow(math.inf)
        try:
            yield
        finally:
            self.allow_start_up()

    def stop_excusing_waits(self) -> None:
        """Says that the rank's group has been interrupted, so that no wait for a peer can last."""
        self._excuses_waits_until = min(self._excuses_waits_until, time.monotonic() + _INTERRUPTED_WAIT_S)

    def close(self) -> None:
        self._closed.set()

    def _allow(self, seconds: float) -> None:
        self._allowed_s = seconds
        self._deadline = time.monotonic() + seconds

    def _watch(self) -> None:
        extended_deadline = -math.inf
        last_seen_working_at = time.monotonic()
        was_waiting = False
        while not self._closed.wait(min(1.0, self._timeout_s / 4)):
            stack, is_waiting = self._look_at_watched_thread()
            now = time.monotonic()
            # Every allowance is asked, because each keeps its own clock.
            if [allowance for allowance in self._allowances if allowance.applies(stack, now)]:
                extended_deadline = now + self._timeout_s
            if was_waiting and not is_waiting:
                # The peers have come or have been lost, and the time was theirs.
                waited_s = now - last_seen_working_at
                extended_deadline = min(max(self._deadline, extended_deadline) + waited_s, now + self._timeout_s)
            if not is_waiting:
                last_seen_working_at = now
            was_waiting = is_waiting

            is_overdue = now > max(self._deadline, extended_deadline)
            self.is_stalled = is_overdue and is_waiting
            if is_overdue and (not is_waiting or now > self._excuses_waits_until):
                self._exit_process(stack)

    def _look_at_watched_thread(self) -> tuple[list[CodeType], bool]:
        """Returns the code that the thread is running, and whether it is waiting for its peers."""
        stacks = _stacks_by_thread()
        stack = stacks[self._watched_thread_id]
        # On a GPU, a backward pass runs on autograd's own thread, with its collectives and its compilation.
        code_of_all_threads = [code for codes in stacks.values() for code in codes]
        is_waiting_in_fsdp = any(code.co_filename in _FSDP_WAIT_FILES for code in code_of_all_threads)
        is_waiting = is_waiting_in_fsdp or not _WAITS_FOR_PEERS.isdisjoint(stack)
        return [*stack, *filter(_is_compiler, code_of_all_threads)], is_waiting

    def _exit_process(self, stack: list[CodeType]) -> None:
        problem = f"no progress for {self._allowed_s:g} s (scaling.hang_timeout_s)"
        if run_hook.__code__ in stack:
            hook = stack[stack.index(run_hook.__code__) - 1].co_qualname
            problem = f"the callback {hook} took over {_HOOK_TIMEOUTS} times scaling.hang_timeout_s"
        with suppress(Exception):
            # Ray replaces `sys.stderr`, so the stacks go to the descriptor. They reach the run's log.txt.
            faulthandler.dump_traceback(file=2)
            self._on_hang(f"{problem}; log.txt shows where")
        os._exit(1)


def _stacks_by_thread() -> dict[int, list[CodeType]]:
    """Returns the code that each thread is running, innermost first.

    Python 3.11 may collect garbage while it makes a frame's object. A finaliser can then let the frame's thread run on
    and leave that frame, and the process ends in a segmentation fault. The collector is therefore off meanwhile.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        return {
            thread_id: [frame.f_code for frame, _ in traceback.walk_stack(innermost)]
            for thread_id, innermost in sys._current_frames().items()
        }
    finally:
        if was_enabled:
            gc.enable()


def _is_compiler(code: CodeType) -> bool:
    return code.co_filename.endswith(COMPILER_FILES)
