"""Every use of Ray's private API. This is the file to check when upgrading Ray, and the reason why Ray is pinned.

Each function imports what it needs. Many processes import this module, and most must not pay for Ray Train or torch.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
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


def train_environment(
    *,
    health_check_interval_s: float,
    watch_preemption: bool,
    preemption_poll_interval_s: float,
    worker_start_timeout_s: float,
) -> dict[str, str]:
    """Returns the environment variables for these settings of Ray Train, which has no arguments for them."""
    from ray.train.v2._internal import constants

    return {
        constants.HEALTH_CHECK_INTERVAL_S_ENV_VAR: str(health_check_interval_s),
        constants.ENABLE_PREEMPTION_WATCHER_ENV_VAR: "1" if watch_preemption else "0",
        constants.PREEMPTION_POLL_INTERVAL_S_ENV_VAR: str(preemption_poll_interval_s),
        constants.WORKER_GROUP_START_TIMEOUT_S_ENV_VAR: str(worker_start_timeout_s),
        # Workers stay in their current folder, so that the job's relative paths keep their meaning.
        "RAY_CHDIR_TO_TRIAL_DIR": "0",
    }


def lean_torch_trainer(train_fn: Callable[[], Any], *, is_local_cluster: bool, **arguments: Any) -> Any:
    """Returns a `TorchTrainer` without the parts that cost start-up time and do nothing for raytrain."""
    from ray.data._internal.cluster_autoscaler import default_autoscaling_coordinator
    from ray.train.torch import TorchTrainer
    from ray.train.v2._internal.callbacks.datasets import DatasetsCallback
    from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback

    # Each of these callbacks starts a Python process. The first serves `datasets=`, which raytrain does not use.
    # The second needs the dashboard, which a local cluster does not have.
    unused_callbacks: tuple[type, ...] = (DatasetsCallback,)
    if is_local_cluster:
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


def controller_start_callback(on_start: Callable[[], None]) -> Any:
    """Returns a callback that runs `on_start` in the controller. The public `UserCallback` has no such hook."""
    from ray.train.v2._internal.execution.callback import ControllerCallback

    class OnControllerStart(ControllerCallback):
        def after_controller_start(self, train_run_context: Any) -> None:
            on_start()

    return OnControllerStart()


def abort_controller(controller: Any, timeout_s: float) -> None:
    """Cancels a `fit`, and frees its workers' placement group. Ray Train has no public way to do that."""
    ray.wait([controller.abort.remote()], timeout=timeout_s)


def is_dead_worker_error(error: BaseException) -> bool:
    """Says whether a worker's process or node died, as opposed to its training function raising."""
    from ray.train.v2._internal.exceptions import WorkerHealthCheckFailedError

    return isinstance(error, WorkerHealthCheckFailedError)


def is_worker_startup_error(error: BaseException) -> bool:
    """Says whether `fit` raised because the controller could not start the workers."""
    from ray.train.v2._internal.exceptions import WorkerGroupStartupFailedError, WorkerGroupStartupTimeoutError

    cause = getattr(error, "controller_failure", None)
    return isinstance(cause, WorkerGroupStartupFailedError | WorkerGroupStartupTimeoutError)


def free_address_on_rank_zero(worker_group: Any) -> str:
    """Returns HOST:PORT for a port that is free on rank 0's node."""
    from ray._common.network_utils import build_address
    from ray.train._internal.utils import get_address_and_port

    host, port = worker_group.execute_single(0, get_address_and_port)
    return build_address(host, port)


def run_on_all_workers(worker_group: Any, function: Callable[..., None], *arguments: Any) -> None:
    """Runs a function on every worker of the group that Ray Train hands to a `Backend`, and waits for them all."""
    worker_group.execute(function, *arguments)


def init_process_group(*, backend: str, rank: int, world_size: int, init_method: str, timeout_s: int) -> None:
    """Sets up torch.distributed on a worker exactly as Ray's own torch backend does. This imports torch."""
    from ray.train.torch import config

    config._set_torch_distributed_env_vars()
    config._setup_torch_process_group(backend, rank, world_size, init_method, timeout_s)


def silence_report_log() -> None:
    """Keeps `ray.train.report` from logging a line on every call."""
    from ray.train.v2._internal.execution.context import logger

    logger.setLevel(logging.WARNING)


# Ray Tune


def experiment_name(trainable: Any) -> str:
    """Returns the name of the Tune experiment that a running `tune.Trainable` belongs to."""
    return trainable._storage.experiment_dir_name


def trial_actor(trial: Any) -> Any:
    """Returns the handle of the actor that runs a Tune trial."""
    return trial.temporary_state.ray_actor
