"""Injects the faults of the kind `storage`, during which the writes of checkpoints and exports fail."""

import errno
import time
from collections.abc import Sequence

from raytrain_app.config.schema import Fault

_DEFAULT_SECONDS = 10.0


class StorageFaults:
    """Every rank starts each outage, whatever the fault's `rank`, because any of them may become the writer."""

    def __init__(self, faults: Sequence[Fault]) -> None:
        self._faults = [fault for fault in faults if fault.kind == "storage"]
        self._ends_at = 0.0

    def begin_step(self, step: int) -> bool:
        """Starts this step's outages, and returns whether there are any. A checkpoint should then meet them."""
        has_started = False
        for fault in self._faults:
            is_repeat = fault.every and step > fault.step and (step - fault.step) % fault.every == 0
            if step == fault.step or is_repeat:
                self._ends_at = max(self._ends_at, time.monotonic() + (fault.seconds or _DEFAULT_SECONDS))
                has_started = True
        return has_started

    def check(self) -> None:
        """Raises OSError during an outage."""
        if time.monotonic() < self._ends_at:
            raise OSError(errno.EIO, "an outage scripted in guard.faults")
