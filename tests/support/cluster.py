"""A Ray cluster of several nodes on this machine, which this process has joined."""

import os
import time

import pytest
import ray
from ray._common.utils import reset_ray_address
from ray.cluster_utils import Cluster

# Without a dashboard nothing reads Ray's metrics, and collecting them takes CPU time from the tests.
_NO_METRICS_CONFIG = {"enable_metrics_collection": False, "task_events_report_interval_ms": 0}
_NO_METRICS_ENVIRONMENT = {"RAY_enable_metrics_collection": "0", "REPORTER_UPDATE_INTERVAL_MS": "60000"}
_DRAIN_REASON_PREEMPTION = 2
_PREEMPTION_NOTICE_MS = 600_000


class SharedCluster:
    """The head offers no CPU, and each other node offers one.

    It has no dashboard, so Ray does not clean up after a run, and whatever the run leaves behind can be seen.
    """

    def __init__(self):
        os.environ["RAY_AUTH_TOKEN"] = "a token for the tests"
        self._cluster = Cluster()
        self._start_node(num_cpus=0, include_dashboard=False, _system_config=dict(_NO_METRICS_CONFIG))
        # Otherwise a command that should start a local Ray would find this cluster and join it.
        reset_ray_address()
        ray.init(self._cluster.address, log_to_driver=False)

    @property
    def environment(self):
        """The variables with which a `Command` joins this cluster."""
        authentication = {name: value for name, value in os.environ.items() if name.startswith("RAY_AUTH")}
        return authentication | {"RAY_ADDRESS": self._cluster.address}

    def resize(self, count):
        """Adds or removes nodes until there are `count` beside the head, and returns them."""
        for node in list(self._cluster.worker_nodes)[count:]:
            self._cluster.remove_node(node, allow_graceful=True)
        while len(self._cluster.worker_nodes) < count:
            self.add_node()
        # Ray takes over 10 s to notice that a node which an earlier test killed is dead.
        _wait_until_empty(self._undeclared_dead_nodes, deadline=60)
        return list(self._cluster.worker_nodes)

    def add_node(self, *, gpus=0, **environment):
        """Starts a node whose processes have these environment variables. Ray believes in its `gpus`."""
        return self._start_node(environment, num_cpus=1, num_gpus=gpus)

    def remove_node(self, node):
        self._cluster.remove_node(node, allow_graceful=True)

    def kill_node(self, node):
        self._cluster.remove_node(node, allow_graceful=False)

    def hold_next_free_cpu(self, seconds):
        """Waits until a CPU is free, and keeps it from others for this long."""
        group = ray.util.placement_group([{"CPU": 1}])
        try:
            _wait_until_empty(lambda: ray.util.placement_group_table(group)["state"] != "CREATED", deadline=120)
            time.sleep(seconds)
        finally:
            ray.util.remove_placement_group(group)

    def send_preemption_notice(self, node):
        deadline_ms = int(1000 * time.time()) + _PREEMPTION_NOTICE_MS
        gcs_client = ray._private.worker.global_worker.gcs_client
        gcs_client.drain_node(node.node_id, _DRAIN_REASON_PREEMPTION, "spot instance reclaimed", deadline_ms)

    def assert_no_placement_group_is_left(self):
        _wait_until_empty(_placement_groups, deadline=10)

    def assert_nothing_is_left(self):
        _wait_until_empty(lambda: _actors() + _placement_groups(), deadline=10)

    def close(self):
        ray.shutdown()
        self._cluster.shutdown()
        del os.environ["RAY_AUTH_TOKEN"]

    def _start_node(self, environment=None, **node_args):
        with pytest.MonkeyPatch.context() as patch:
            for name, value in (_NO_METRICS_ENVIRONMENT | (environment or {})).items():
                patch.setenv(name, value)
            return self._cluster.add_node(**node_args)

    def _undeclared_dead_nodes(self):
        running = {node.node_id for node in self._cluster.list_all_nodes()}
        return {node["NodeID"] for node in ray.nodes() if node["Alive"]} - running


def _placement_groups():
    return [group for group in ray.util.placement_group_table().values() if group["state"] != "REMOVED"]


def _actors():
    """Returns the class names of the live actors, except the services that Ray starts once for a cluster."""
    names = [actor["ActorClassName"] for actor in ray._private.state.actors().values() if actor["State"] != "DEAD"]
    return [name for name in names if not name.startswith("_") and name != "AutoscalingRequester"]


def _wait_until_empty(find_remaining, deadline):
    end = time.monotonic() + deadline
    while remaining := find_remaining():
        assert time.monotonic() < end, remaining
        time.sleep(0.1)
