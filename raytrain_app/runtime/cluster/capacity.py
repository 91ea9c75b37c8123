"""Reserves room for workers on a cluster, and frees room that dead workers still hold."""

from collections.abc import Collection

import ray
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group

from raytrain_app.runtime import ray_compat
from raytrain_app.runtime.cluster.demand import ResourceDemand
from raytrain_app.runtime.cluster.nodes import not_on_nodes


class Reservations:
    """Placement groups that stand in for workers which have not started.

    A pending group tells the autoscaler what is needed. It becomes ready only when those resources are really free.
    """

    def __init__(self, demand: ResourceDemand) -> None:
        self._demand = demand
        self._worker_counts: dict[PlacementGroup, int] = {}
        self._request: tuple[int, frozenset[str]] | None = None
        self._label_selector: dict[str, str] | None = None

    def request(self, running_workers: int, avoided_nodes: Collection[str] = ()) -> None:
        """Asks for every worker that is missing, up to the run's maximum. Asking for the same again does nothing."""
        request = (running_workers, frozenset(avoided_nodes))
        if request == self._request:
            return
        self.release()
        self._request = request
        self._label_selector = not_on_nodes(avoided_nodes)
        covered_workers = running_workers
        if running_workers == 0:
            # The run cannot start below its minimum, so those workers are reserved together or not at all.
            self._reserve(self._demand.min_workers)
            covered_workers = self._demand.min_workers
        for _ in range(self._demand.max_workers - covered_workers):
            self._reserve(1)

    def ready_workers(self) -> int:
        """Returns for how many workers the cluster has granted room."""
        return sum(count for group, count in self._worker_counts.items() if _is_ready(group))

    def release(self) -> None:
        self._request = None
        while self._worker_counts:
            group, _ = self._worker_counts.popitem()
            remove_placement_group(group)

    def _reserve(self, workers: int) -> None:
        selectors = [self._label_selector] * workers if self._label_selector else None
        group = placement_group([self._demand.bundle] * workers, bundle_label_selector=selectors)
        self._worker_counts[group] = workers


def free_abandoned_placement_groups() -> None:
    """Removes the placement groups of workers that have all died. Ray Train's own cleaner needs the dashboard."""
    actors = ray_compat.list_actors()
    ever_used = {actor.placement_group_id for actor in actors}
    in_use = {actor.placement_group_id for actor in actors if not actor.is_dead}
    abandoned = ever_used - in_use
    for group_id, group in ray.util.placement_group_table().items():
        # A group without CPUs is a Tune trial's own, and Tune removes it.
        if group["state"] == "CREATED" and group_id in abandoned and "CPU" in group["bundles"][0]:
            free_placement_group(group_id)


def free_placement_group(group_id: str) -> None:
    remove_placement_group(_group_with_id(group_id))


def bundle_nodes(group_id: str) -> dict[int, str]:
    """Returns the id of the node of each bundle, by its index. It is empty for a bundle that has no node."""
    return ray.util.placement_group_table(_group_with_id(group_id))["bundles_to_node_id"]


def _group_with_id(group_id: str) -> PlacementGroup:
    return PlacementGroup(ray.PlacementGroupID.from_hex(group_id))


def _is_ready(group: PlacementGroup) -> bool:
    return ray.util.placement_group_table(group)["state"] == "CREATED"
