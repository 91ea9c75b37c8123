"""Injects the faults of the kind `storage`, during which the writes of checkpoints and exports fail."""

import errno
import time
from collections.abc import Sequence

from raytrain_app.config.schema import Fault
from raytrain_app.engine.parallel.group import Group
from raytrain_app.utils.storage import Location

_DEFAULT_SECONDS = 10.0


class StorageFaults:
    """Every rank starts each outage, whatever the fault's `rank`, because any of them may become the writer."""

    def __init__(self, faults: Sequence[Fault], group: Group, folder: Location | None) -> None:
        self._group = group
        self._folder = folder
        self._faults = [fault for fault in faults if fault.kind == "storage"]
        self._ends_at = 0.0

    def begin_step(self, step: int) -> bool:
        """Starts this step's outages, and returns whether there are any. A checkpoint should then meet them."""
        seconds = [fault.seconds or _DEFAULT_SECONDS for fault in self._faults if _is_due(fault, step)]
        if not seconds or not self._mark_as_done(step):
            return False
        self._ends_at = max(self._ends_at, time.monotonic() + max(seconds))
        return True

    def share(self) -> None:
        """Makes an outage that is under way last as long on a newcomer. Every rank must call it."""
        if self._faults:
            remaining_s = max(self._group.all_gather_object(self._ends_at - time.monotonic()))
            self._ends_at = time.monotonic() + remaining_s

    def check(self) -> None:
        """Raises OSError during an outage."""
        if time.monotonic() < self._ends_at:
            raise OSError(errno.EIO, "an outage scripted in guard.faults")

    def _mark_as_done(self, step: int) -> bool:
        """Returns False if this rank has had the outage before. A run that failed of it would otherwise fail again."""
        if self._folder is None:
            return False
        marker = self._folder / ".rehearsed" / f"storage-{step}-{self._group.rank}"
        try:
            if marker.exists() or not self._folder.exists():
                return False
            marker.write_bytes(b"")
        except OSError:
            # A real outage stands in for the scripted one.
            return False
        return True


def _is_due(fault: Fault, step: int) -> bool:
    if fault.every and step > fault.step:
        return (step - fault.step) % fault.every == 0
    return step == fault.step
