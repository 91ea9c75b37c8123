"""Finding room for workers on a joined cluster."""

from typing import Any

import ray
from ray.util.placement_group import placement_group, remove_placement_group

from raytrain_app.runtime.cluster import Demand


class Reservations:
    """Pending placement groups tell an autoscaler what is wanted, and become ready only when it is really free."""

    def __init__(self, demand: Demand) -> None:
        self._demand = demand
        self._groups: list[tuple[Any, int]] = []

    def request(self, running: int) -> None:
        """Asks for all that is missing: the least number at once, if none is running, and each other one apart."""
        self.release()
        first = 0 if running else self._demand.least
        for size in [first] * bool(first) + [1] * (self._demand.most - max(running, first)):
            group = placement_group([self._demand.bundle] * size)
            self._groups.append((group, size))

    def ready(self) -> int:
        return sum(size for group, size in self._groups if ray.util.placement_group_table(group)["state"] == "CREATED")

    def release(self) -> None:
        while self._groups:
            remove_placement_group(self._groups.pop()[0])
