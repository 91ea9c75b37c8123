"""Where the driver's calls meet a worker's training thread. A worker's process has one mailbox.

The driver calls `exchange` from the moment that the process exists, so this module must not import torch.
"""

import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from raytrain_app.runtime.control import Orders, WorkerStatus


class Mailbox:
    def __init__(self) -> None:
        self.orders = Orders()
        self.status = WorkerStatus()
        # This returns the fields of the status that change too often to be posted.
        self.live_fields: Callable[[], dict[str, Any]] = dict
        self._changed = threading.Condition()

    def deliver(self, orders: Orders) -> WorkerStatus:
        with self._changed:
            self.orders = orders
            self._changed.notify_all()
        # The status is read first. A worker that says it is waiting has then stopped changing its live fields.
        status = self.status
        return replace(status, **self.live_fields())

    def wait_for(self, condition: Callable[[Orders], object]) -> Orders:
        """Returns the orders once they meet the condition."""
        with self._changed:
            self._changed.wait_for(lambda: condition(self.orders))
            return self.orders


MAILBOX = Mailbox()


def exchange(_actor: object, orders: Orders) -> WorkerStatus:
    """Runs on the main thread of Ray Train's worker actor, which the training function does not use."""
    return MAILBOX.deliver(orders)
