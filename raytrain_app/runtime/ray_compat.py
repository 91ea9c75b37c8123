"""Every use of Ray's private API. This is the file to check when upgrading Ray, and the reason why Ray is pinned.

Each function imports what it needs. Many processes import this module, and most must not pay for Ray Train or torch.
"""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any
from unittest import mock

import ray

# Ray Train keeps its own index of checkpoints in this file, in the folder named after its run.
CHECKPOINT_INDEX_FILE = "checkpoint_manager_snapshot.json"


# Starting and finding clusters


def recorded_cluster_address() -> str | None:
    """Returns the address that `ray start` last recorded on this machine. That cluster may have died since."""
    from ray._private import services

    return services.find_bootstrap_address(None)


def record_cluster_address(address: str) -> None:
    """Records an address as `ray start` does, so that other processes on this machine join that cluster."""
    from ray._private.utils import write_ray_address

    write_ray_address(address)


def single_machine_environment() -> dict[str, str]:
    """Returns the environment that keeps Ray's child processes on loopback. Despite its name, it applies to Linux."""
    from ray._private import ray_constants

    return {ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0"}


def no_dashboard_environment() -> dict[str, str]:
    """Returns the environment that stops Ray from collecting statistics which only its dashboard would show."""
    return {
        "RAY_enable_metrics_collection": "0",
        "RAY_task_events_report_interval_ms": "0",
        "RAY_TRAIN_METRICS_ENABLED": "0",
        "REPORTER_UPDATE_INTERVAL_MS": "60000",
    }


@contextmanager
def single_machine_mode() -> Iterator[None]:
    """Makes a Ray that this process starts listen on loopback, and keeps it from contacting other machines."""
    from ray._private import ray_constants, services

    with (
        # Ray has an environment variable for this, but it read that variable when it was imported.
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        # Without a dashboard, the API server only serves usage statistics. Even when those are switched off, it
        # asks the cloud metadata addresses which cloud this is.
        mock.patch.object(services, "start_api_server", return_value=(None, None)),
    ):
        yield


@contextmanager
def without_autoscaler() -> Iterator[None]:
    """Keeps `ray.init` from starting the autoscaler's process, which has nothing to do on one machine."""
    from ray._private.node import Node

    with mock.patch.object(Node, "start_monitor"):
        yield


def session_folder() -> str:
    """Returns the temporary folder of this node's Ray session."""
    return ray._private.worker._global_node.get_session_dir_path()


# The state of a cluster


def has_autoscaled_nodes() -> bool:
    """The cluster launcher and KubeRay give each node a type or an instance id. `ray start` gives it neither."""
    nodes = ray._private.worker.global_worker.gcs_client.get_all_node_info().values()
    return any(node.node_type_name or node.instance_id for node in nodes)


def draining_nodes() -> set[str]:
    """Returns the ids of the nodes for which Ray has had a notice of preemption."""
    return set(ray._private.state.state.get_draining_nodes() or {})


def free_cpus_by_node() -> dict[str, float]:
    """Returns the CPUs that nothing has reserved, by the id of each live node."""
    resources_by_node = ray._private.state.available_resources_per_node()
    return {node_id: resources.get("CPU", 0) for node_id, resources in resources_by_node.items()}


def start_ray_data_services() -> None:
    """Starts Ray Data's cluster-wide actor on this node. On a worker's node, it would stall all if that failed."""
    from ray.data._internal.stats import get_or_create_stats_actor

    get_or_create_stats_actor()


@dataclass(frozen=True)
class ActorState:
    placement_group_id: str
    is_dead: bool


def list_actors() -> list[ActorState]:
    """Returns every actor that the cluster has had. The public `ray.util.state.list_actors` needs the dashboard."""
    from ray.core.generated.gcs_pb2 import ActorTableData

    table = ray._private.state.state._connect_and_get_accessor().get_actor_table(None, None)
    actors = [ActorTableData.FromString(entry) for entry in table]
    return [ActorState(actor.placement_group_id.hex(), actor.state == ActorTableData.DEAD) for actor in actors]


# Ray Train


def train_environment(*, health_check_interval_s: float, worker_start_timeout_s: float) -> dict[str, str]:
    """Returns the environment variables for these settings of Ray Train, which has no arguments for them."""
    from ray.train.v2._internal import constants

    return {
        constants.HEALTH_CHECK_INTERVAL_S_ENV_VAR: str(health_check_interval_s),
        # Ray Train's answer to a preemption is to restart all workers, so the driver watches for notices itself.
        constants.ENABLE_PREEMPTION_WATCHER_ENV_VAR: "0",
        constants.WORKER_GROUP_START_TIMEOUT_S_ENV_VAR: str(worker_start_timeout_s),
        # Workers stay in their current folder, so that the job's relative paths keep their meaning.
        "RAY_CHDIR_TO_TRIAL_DIR": "0",
    }


def lean_torch_trainer(train_fn: Callable[[], Any], **arguments: Any) -> Any:
    """Returns a `TorchTrainer` without the parts that cost start-up time and do nothing for raytrain."""
    from ray.data._internal.cluster_autoscaler import default_autoscaling_coordinator
    from ray.train.torch import TorchTrainer
    from ray.train.v2._internal.callbacks.datasets import DatasetsCallback
    from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback

    # Each of these callbacks starts a Python process. The first serves `datasets=`, which raytrain does not use.
    # The second needs the dashboard, and without one it only logs a warning every second.
    unused_callbacks: tuple[type, ...] = (DatasetsCallback,)
    if not ray._private.worker.get_dashboard_url():
        unused_callbacks += (PlacementGroupCleanerCallback,)

    class LeanTorchTrainer(TorchTrainer):
        def fit(self) -> Any:
            # Otherwise the controller would start this actor later, and wait for it.
            default_autoscaling_coordinator.get_or_create_autoscaling_coordinator()
            return super().fit()

        def _create_default_callbacks(self) -> list[Any]:
            callbacks = super()._create_default_callbacks()
            return [callback for callback in callbacks if not isinstance(callback, unused_callbacks)]

    return LeanTorchTrainer(train_fn, **arguments)


@dataclass(frozen=True)
class TrainWorker:
    """One of Ray Train's worker actors."""

    id: str
    slot: int
    bundle_index: int
    node_id: str
    placement_group_id: str
    actor: Any


def surviving_workers_callback(
    *,
    on_controller_start: Callable[[], None],
    on_workers_start: Callable[[list[TrainWorker]], None],
    on_exception: Callable[[TrainWorker, BaseException], None],
) -> Any:
    """Returns a callback under which the controller never restarts its workers, and `replace_worker` works.

    Ray Train ends all workers when one fails. Its `has_replica_groups` replaces only that one, but blocks the
    controller until there is room, and then neither reports nor the end of the fit get through.
    """
    from ray.train.v2._internal.execution.callback import ControllerCallback, WorkerGroupCallback

    class SurvivingWorkers(ControllerCallback, WorkerGroupCallback):
        def after_controller_start(self, train_run_context: Any) -> None:
            _write_checkpoint_index_in_background()
            on_controller_start()

        def after_worker_group_start(self, worker_group: Any) -> None:
            worker_group.raytrain_filter = _PollFilter(worker_group, on_workers_start, on_exception)

    return SurvivingWorkers()


class _PollFilter:
    """Stands between the workers and the controller's poll. A failed worker looks busy until another has returned."""

    def __init__(
        self,
        worker_group: Any,
        on_workers_start: Callable[[list[TrainWorker]], None],
        on_exception: Callable[[TrainWorker, BaseException], None],
    ) -> None:
        from ray.train.v2._internal.execution.worker_group.execution_group import ReplicaGroup

        self._worker_group = worker_group
        self._on_workers_start = on_workers_start
        self._on_exception = on_exception
        self._started_ids: set[str] = set()
        self._failed_ids: set[str] = set()
        self._polled_ids: dict[int, str] = {}
        self._poll = worker_group._poll_workers_and_collect_errors
        worker_group._poll_workers_and_collect_errors = self._filtered_poll
        # A replacement would otherwise wait for calls to the other workers, which may be dead or silent too.
        ReplicaGroup.is_active = lambda replica_group: False
        self._announce(self._workers())

    def replace(self, slot: int) -> None:
        self._worker_group.replace_replica_group(slot)
        self._announce([self._workers()[slot]])

    def _announce(self, workers: list[TrainWorker]) -> None:
        self._on_workers_start(workers)
        self._started_ids.update(worker.id for worker in workers)

    def _workers(self) -> list[TrainWorker]:
        placement_group = self._worker_group.get_worker_group_state().placement_group_handle.placement_group
        return [
            TrainWorker(
                id=worker.actor._actor_id.hex(),
                slot=slot,
                bundle_index=worker.placement_group_bundle_index,
                node_id=worker.metadata.node_id,
                placement_group_id=placement_group.id.hex(),
                actor=worker.actor,
            )
            for slot, worker in enumerate(self._worker_group.get_workers())
        ]

    def _filtered_poll(self, timeout: float | None) -> list[Any]:
        from ray.train.v2._internal.exceptions import UserExceptionWithTraceback
        from ray.train.v2._internal.execution.worker_group.poll import WorkerStatus

        workers = self._workers()
        # A replacement that is not yet running its function answers with errors that mean nothing.
        started_ids = set(self._started_ids)
        for worker in workers:
            if self._polled_ids.get(worker.slot) != worker.id:
                # A call that a silent worker never answered must not count against its replacement.
                self._worker_group._world_rank_to_ongoing_poll.pop(worker.slot, None)
            self._polled_ids[worker.slot] = worker.id
        statuses = self._poll(timeout)
        running_by_slot = {}
        for worker, status in zip(workers, statuses, strict=True):
            if worker.id not in started_ids or worker.id in self._failed_ids:
                continue
            if status.error is None:
                running_by_slot[worker.slot] = status.running
                continue
            self._failed_ids.add(worker.id)
            if isinstance(status.error, UserExceptionWithTraceback):
                self._on_exception(worker, status.error._base_exc)

        # The controller runs its callbacks only when it has a report from every rank.
        reports = [status.training_report for status in statuses if status.training_report]
        report = max(reports, key=lambda report: report.checkpoint is not None, default=None)
        is_any_done = not all(running_by_slot.values())
        # Once a worker has returned the fit is over, whatever has become of the others.
        return [WorkerStatus(running=not is_any_done, training_report=report) for _ in workers]


def replace_worker(controller: Any, slot: int, on_error: Callable[[Exception], None]) -> None:
    """Starts a new worker in the bundle of one that has been killed. The controller goes on polling meanwhile.

    `on_error` runs in the controller.
    """

    def replace(controller: Any) -> None:
        try:
            controller.get_worker_group().raytrain_filter.replace(slot)
        except Exception as error:
            on_error(error)

    def start_replacing(controller: Any) -> None:
        threading.Thread(target=replace, args=(controller,), daemon=True).start()

    controller.__ray_call__.remote(start_replacing)


def _write_checkpoint_index_in_background() -> None:
    """An outage of the storage would otherwise block the controller, and then end the fit. No run needs the index."""
    from ray.train.v2._internal.execution.checkpoint.checkpoint_manager import CheckpointManager

    write = CheckpointManager._write_state_to_storage

    def write_if_possible(manager: Any) -> None:
        with suppress(OSError):
            write(manager)

    def start_writing(manager: Any) -> None:
        thread = threading.Thread(target=write_if_possible, args=(manager,), daemon=True)
        thread.start()
        thread.join(timeout=1)

    CheckpointManager._write_state_to_storage = start_writing


def check_train_storage(run_config: Any) -> None:
    """Has Ray Train test its storage now, in this process, where an OSError can be waited out."""
    _ = run_config.storage_context


def abort_controller(controller: Any, timeout_s: float) -> None:
    """Cancels a `fit`, and frees its workers' placement group. Ray Train has no public way to do that."""
    ray.wait([controller.abort.remote()], timeout=timeout_s)


def kill_own_controller() -> None:
    """Kills the controller of the worker that calls this."""
    from ray.train.v2._internal.execution.context import get_train_context

    ray.kill(get_train_context().controller_actor)


def is_worker_startup_error(error: BaseException) -> bool:
    """Says whether `fit` raised because the controller could not start the workers."""
    from ray.train.v2._internal.exceptions import WorkerGroupStartupFailedError, WorkerGroupStartupTimeoutError

    cause = getattr(error, "controller_failure", None)
    return isinstance(cause, WorkerGroupStartupFailedError | WorkerGroupStartupTimeoutError)


def set_rank_environment() -> None:
    """Sets LOCAL_RANK and its like on a worker, exactly as Ray's own torch backend does. This imports torch."""
    from ray.train.torch import config

    config._set_torch_distributed_env_vars()


def report_alone() -> None:
    """Lets this worker call `ray.train.report` without a barrier, and without a line in the log for every call."""
    from ray.train.v2._internal.execution.context import get_train_context, logger

    logger.setLevel(logging.WARNING)
    context = get_train_context()
    context._sync_checkpoint_dir_name_across_ranks = lambda name: (
        context.storage_context.make_default_checkpoint_dir_name()
    )


# Ray Tune


def experiment_name(trainable: Any) -> str:
    """Returns the name of the Tune experiment that a running `tune.Trainable` belongs to."""
    return trainable._storage.experiment_dir_name


def trial_actor(trial: Any) -> Any:
    """Returns the handle of the actor that runs a Tune trial."""
    return trial.temporary_state.ray_actor
