"""One `TorchTrainer.fit` with a fixed number of workers.

It runs on a thread, so that the driver's main thread stays free to watch the run and to handle signals.
"""

import threading
import time
import uuid
from concurrent.futures import Future
from typing import Any

import ray
from ray import cloudpickle
from ray.train import FailureConfig, LoggingConfig, RunConfig, ScalingConfig

from raytrain_app.runtime import ray_compat
from raytrain_app.runtime.cluster.demand import ResourceDemand
from raytrain_app.runtime.control import ControlChannel
from raytrain_app.runtime.controller.callbacks import PostWorkerFailure, PublishMetrics, post_controller_handle
from raytrain_app.runtime.controller.rendezvous import RendezvousConfig
from raytrain_app.runtime.worker.train_fn import WorkerArgs, train_fn
from raytrain_app.runtime.worker.watchdog import CHECKPOINT_TIMEOUT_S

# Ray Train writes into the folder that is named after its run. With this name, that is the run's checkpoints/.
_RAY_TRAIN_RUN_NAME = "checkpoints"
_UNLIMITED_FAILURES = -1
_CONTROLLER_START_TIMEOUT_S = 15.0
_ABORT_TIMEOUT_S = 30.0
_POLL_S = 0.25
# This sets how soon the controller notices a dead worker.
_HEALTH_CHECK_INTERVAL_S = 0.5
_PREEMPTION_POLL_INTERVAL_S = 2


def ray_train_environment(demand: ResourceDemand) -> dict[str, str]:
    """Returns the environment variables that configure Ray Train. It reads them in the driver."""
    # The supervisor finds room before a fit starts, so the controller should give up soon if that room has gone.
    # A controller cannot be aborted while it waits for room.
    start_timeout_s = 5 if demand.is_local_cluster else 1 + demand.max_workers / 10
    return ray_compat.train_environment(
        health_check_interval_s=_HEALTH_CHECK_INTERVAL_S,
        watch_preemption=not demand.is_local_cluster,
        preemption_poll_interval_s=_PREEMPTION_POLL_INTERVAL_S,
        worker_start_timeout_s=start_timeout_s,
    )


class TrainerFit:
    """Creating one starts the fit. `result` then gets what rank 0's `train_fn` returned, or Ray Train's error."""

    def __init__(
        self,
        *,
        worker_args: WorkerArgs,
        demand: ResourceDemand,
        control: ControlChannel,
        num_workers: int,
        failures_left: int | None,
    ) -> None:
        self.num_workers = num_workers
        self.result: Future[Any] = Future()
        self._id = uuid.uuid4().hex
        self._control = control
        # The engine chooses the checkpoint to resume from, after verifying it. Ray's index of checkpoints is not
        # written atomically, and would stop a resumed run if it were damaged or named a deleted folder.
        (worker_args.folder / _RAY_TRAIN_RUN_NAME / ray_compat.CHECKPOINT_INDEX_FILE).delete()
        # The watchdog ends a hung worker first. The collectives' own timeout only ends a wait that outlives it.
        collective_timeout_s = int(worker_args.job.config.scaling.hang_timeout_s + CHECKPOINT_TIMEOUT_S) + 60
        trainer = ray_compat.lean_torch_trainer(
            # The arguments travel in a closure. The controller would unpickle a `train_loop_config`, and so
            # import torch.
            lambda: train_fn(worker_args),
            is_local_cluster=demand.is_local_cluster,
            torch_config=RendezvousConfig(
                backend="nccl" if demand.use_gpu else "gloo",
                timeout_s=collective_timeout_s,
                is_local_cluster=demand.is_local_cluster,
            ),
            scaling_config=ScalingConfig(
                num_workers=num_workers, use_gpu=demand.use_gpu, resources_per_worker=demand.bundle
            ),
            run_config=self._run_config(worker_args, failures_left),
        )
        threading.Thread(target=self._fit, args=(trainer,), name="fit", daemon=True).start()

    def close(self) -> None:
        """Cancels the fit if it is still going, and ends its controller."""
        if not self.result.done():
            self._abort()
        controller = self._controller()
        if controller is not None:
            # Ray never ends an actor by itself once its handle has been pickled.
            ray.kill(controller)

    def _run_config(self, worker_args: WorkerArgs, failures_left: int | None) -> RunConfig:
        max_failures = _UNLIMITED_FAILURES if failures_left is None else failures_left
        return RunConfig(
            name=_RAY_TRAIN_RUN_NAME,
            storage_path=worker_args.folder.path,
            storage_filesystem=worker_args.folder.filesystem,
            callbacks=[
                PublishMetrics(worker_args.monitor),
                PostWorkerFailure(worker_args.control_actor),
                post_controller_handle(worker_args.control_actor, self._id),
            ],
            failure_config=FailureConfig(max_failures=max_failures, controller_failure_limit=0),
            logging_config=LoggingConfig(log_level="WARNING"),
        )

    def _fit(self, trainer: Any) -> None:
        try:
            self.result.set_result(trainer.fit().return_value)
        except BaseException as error:
            self.result.set_exception(error)

    def _abort(self) -> None:
        """Only killing the controller would leave its placement group holding the workers' resources."""
        deadline = time.monotonic() + _CONTROLLER_START_TIMEOUT_S
        while self._controller() is None and not self.result.done() and time.monotonic() < deadline:
            self._control.poll(timeout_s=_POLL_S)
        controller = self._controller()
        if controller is not None:
            ray_compat.abort_controller(controller, _ABORT_TIMEOUT_S)

    def _controller(self) -> Any:
        """Returns the handle of this fit's controller, or None if it has not started yet."""
        newest = self._control.workers.controller
        if newest is None or newest.fit_id != self._id:
            return None
        return cloudpickle.loads(newest.pickled_handle)
