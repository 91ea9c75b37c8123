"""Finding room for workers on a cluster."""

from typing import Any

import ray
from ray.core.generated.gcs_pb2 import ActorTableData
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group

from raytrain_app.runtime.cluster.demand import Demand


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


def free_abandoned() -> None:
    """Removes placement groups whose actors have all died. Ray Train's own cleaner needs the dashboard."""
    table = ray._private.state.state._connect_and_get_accessor().get_actor_table(None, None)
    actors = [ActorTableData.FromString(each) for each in table]
    used = {actor.placement_group_id.hex() for actor in actors}
    alive = {actor.placement_group_id.hex() for actor in actors if actor.state != ActorTableData.DEAD}
    for key, group in ray.util.placement_group_table().items():
        if group["state"] == "CREATED" and key in used - alive and "CPU" in group["bundles"][0]:
            remove_placement_group(PlacementGroup(ray.PlacementGroupID.from_hex(key)))
