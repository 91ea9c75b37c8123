"""Ray Train callbacks. They run inside the controller's poll loop, so they must neither wait nor raise."""

from contextlib import suppress
from typing import Any

import ray
from ray import cloudpickle
from ray.train import UserCallback

from raytrain_app.runtime import ray_compat
from raytrain_app.runtime.control import ControllerStarted, WorkersFailed

_MAX_DETAIL_LENGTH = 300


class PublishMetrics(UserCallback):
    """Has the monitor publish its finished steps whenever all ranks have called `ray.train.report`."""

    def __init__(self, monitor: Any) -> None:
        self._monitor = monitor

    def after_report(self, run_context: Any, metrics: list[dict[str, Any]], checkpoint: Any) -> None:
        with suppress(Exception):
            self._monitor.publish.remote()


class PostWorkerFailure(UserCallback):
    """Tells the control actor that the workers have failed, and why."""

    def __init__(self, control_actor: Any) -> None:
        self._control_actor = control_actor

    def after_exception(self, run_context: Any, worker_exceptions: dict[int, Exception]) -> None:
        with suppress(Exception):
            self._control_actor.post.remote(_root_cause(worker_exceptions))


def post_controller_handle(control_actor: Any, fit_id: str) -> Any:
    """Returns a callback that sends the controller's own handle to the driver, which needs it to cancel the fit."""

    def post() -> None:
        with suppress(Exception):
            handle = ray.get_runtime_context().current_actor
            control_actor.post.remote(ControllerStarted(fit_id, cloudpickle.dumps(handle)))

    return ray_compat.controller_start_callback(post)


def last_error_line(error: BaseException) -> str:
    """Returns the last line of an error's text, ignoring the stack that torch appends to an error from a hook."""
    text, _, _ = str(error).partition("\n\nAt:\n")
    return text.strip().splitlines()[-1]


def _root_cause(worker_exceptions: dict[int, Exception]) -> WorkersFailed:
    """When a rank dies, the collectives of its peers fail too. The dead rank is then the cause."""
    for rank, error in worker_exceptions.items():
        if ray_compat.is_dead_worker_error(error):
            return WorkersFailed(rank=rank, detail="its process or its node died")
    first_error = next(iter(worker_exceptions.values()))
    return WorkersFailed(rank=None, detail=last_error_line(first_error)[:_MAX_DETAIL_LENGTH])
