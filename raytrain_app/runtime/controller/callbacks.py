"""Ray Train callbacks. They run inside the controller's poll loop, so they must neither wait nor raise."""

from contextlib import suppress
from typing import Any

import ray
from ray import cloudpickle
from ray.train import UserCallback

from raytrain_app.runtime import ray_compat
from raytrain_app.runtime.control import ControllerStarted, ReplacementFailed, WorkerFailed, WorkerStarted

_MAX_DETAIL_LENGTH = 300


class PublishMetrics(UserCallback):
    """Has the monitor publish its finished steps whenever the workers have called `ray.train.report`."""

    def __init__(self, monitor: Any) -> None:
        self._monitor = monitor

    def after_report(self, run_context: Any, metrics: list[dict[str, Any]], checkpoint: Any) -> None:
        with suppress(Exception):
            self._monitor.publish.remote()


def leave_failures_to_driver(control_actor: Any, fit_id: str) -> Any:
    """Returns a callback that tells the driver of the controller and its workers, and keeps survivors running."""

    def post_controller() -> None:
        handle = ray.get_runtime_context().current_actor
        control_actor.post.remote(ControllerStarted(fit_id, cloudpickle.dumps(handle)))

    def post_workers(workers: list[ray_compat.TrainWorker]) -> None:
        events = [
            WorkerStarted(
                fit_id=fit_id,
                worker_id=worker.id,
                slot=worker.slot,
                bundle_index=worker.bundle_index,
                node_id=worker.node_id,
                placement_group_id=worker.placement_group_id,
                pickled_handle=cloudpickle.dumps(worker.actor),
            )
            for worker in workers
        ]
        control_actor.post.remote(*events)

    def post_error(worker: ray_compat.TrainWorker, error: BaseException) -> None:
        control_actor.post.remote(WorkerFailed(worker.id, last_error_line(error)))

    return ray_compat.surviving_workers_callback(
        on_controller_start=post_controller, on_workers_start=post_workers, on_exception=post_error
    )


def post_failed_replacement(control_actor: Any, fit_id: str, slot: int, error: Exception) -> None:
    control_actor.post.remote(ReplacementFailed(fit_id, slot, last_error_line(error)))


def last_error_line(error: BaseException | str) -> str:
    """Returns the last line of an error's text, ignoring the stack that torch appends to an error from a hook."""
    text, _, _ = str(error).partition("\n\nAt:\n")
    lines = text.strip().splitlines() or [type(error).__name__]
    return lines[-1][:_MAX_DETAIL_LENGTH]
