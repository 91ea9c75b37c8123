"""One `TorchTrainer.fit` at one size, on a thread, so that the driver stays free to watch and to be signalled."""

import threading
import time
import uuid
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import RayError
from ray.train import FailureConfig, LoggingConfig, RunConfig, ScalingConfig

from raytrain_app.runtime.cluster.demand import Demand
from raytrain_app.runtime.controller.callbacks import Publish, ShareController
from raytrain_app.runtime.controller.rendezvous import Rendezvous
from raytrain_app.runtime.driver.trainer import LeanTrainer
from raytrain_app.runtime.worker.train_fn import WorkerArgs, work
from raytrain_app.runtime.worker.watchdog import SAVING_S


def train_environment(demand: Demand) -> dict[str, str]:
    """Ray Train reads these in the driver."""
    return {
        "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",  # how soon a dead worker is noticed
        "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": str(int(not demand.local)),
        "RAY_TRAIN_PREEMPTION_POLL_INTERVAL_S": "2",
        # The supervisor finds room before a fit starts. A controller that waits for more cannot be aborted.
        "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": str(5 if demand.local else 1 + demand.most / 10),
        "RAY_CHDIR_TO_TRIAL_DIR": "0",
    }


class Fit:
    def __init__(self, brief: WorkerArgs, demand: Demand, workers: int, failures_left: int | None) -> None:
        job, self._monitor = brief.resolved.config, brief.monitor
        self.workers = workers
        self.result: Future[Any] = Future()
        self._id = uuid.uuid4().hex
        self._controller: Any = None
        # The engine picks the checkpoint to resume from, after verifying it. Ray's own index of them is not
        # written atomically, and would stop a resumed run if it were damaged or named a deleted folder.
        (brief.folder / "checkpoints/checkpoint_manager_snapshot.json").delete()
        # The watchdog acts first. This only ends a wait that outlives it.
        timeout_s = int(job.scaling.hang_timeout_s + SAVING_S) + 60
        trainer = LeanTrainer(
            lambda: work(brief),  # the controller would unpickle a `train_loop_config`, and so import torch
            torch_config=Rendezvous("nccl" if demand.gpu else "gloo", timeout_s, demand.local),
            scaling_config=ScalingConfig(num_workers=workers, use_gpu=demand.gpu, resources_per_worker=demand.bundle),
            run_config=RunConfig(
                name="checkpoints",
                storage_path=brief.folder.path,
                storage_filesystem=brief.folder.filesystem,
                callbacks=[Publish(brief.monitor), ShareController(brief.monitor, self._id)],
                failure_config=FailureConfig(
                    -1 if failures_left is None else failures_left, controller_failure_limit=0
                ),
                logging_config=LoggingConfig(log_level="WARNING"),
            ),
        )
        threading.Thread(target=self._fit, args=(trainer,), name="fit", daemon=True).start()

    def _fit(self, trainer: LeanTrainer) -> None:
        try:
            self.result.set_result(trainer.fit().return_value)
        except BaseException as error:
            self.result.set_exception(error)

    def track(self) -> None:
        with suppress(RayError):
            self._controller = self._controller or ray.get(self._monitor.controller.remote(self._id), timeout=1)

    def abort(self) -> None:
        """Killing the controller alone would leave its placement group holding the workers' resources."""
        for _ in range(60):
            self.track()
            if self._controller or self.result.done():
                break
            time.sleep(0.25)
        if self._controller:
            ray.wait([self._controller.abort.remote()], timeout=30)

    def close(self) -> None:
        """Ends the controller, which the monitor's handle would keep. It may still deadlock in Ray's destructors."""
        if self._controller:
            ray.kill(self._controller)
