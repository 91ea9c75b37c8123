"""Ray Train callbacks. They run inside the controller's poll loop, so they neither wait nor raise."""

from contextlib import suppress
from typing import Any

import ray
from ray.train import UserCallback
from ray.train.v2._internal.exceptions import WorkerHealthCheckFailedError
from ray.train.v2._internal.execution.callback import ControllerCallback


def gist(error: BaseException) -> str:
    """Its last line, less the stack that torch adds to an error from a callback."""
    return str(error).partition("\n\nAt:\n")[0].strip().splitlines()[-1]


class Publish(UserCallback):
    def __init__(self, monitor: Any) -> None:
        self._monitor = monitor

    def after_report(self, run_context: Any, metrics: list[dict[str, Any]], checkpoint: Any) -> None:
        with suppress(Exception):
            self._monitor.publish.remote()

    def after_exception(self, run_context: Any, worker_exceptions: dict[int, Exception]) -> None:
        with suppress(Exception):
            # The peers of a dead rank fail too, with errors that are only its echo.
            dead = [
                rank for rank, error in worker_exceptions.items() if isinstance(error, WorkerHealthCheckFailedError)
            ]
            if dead:
                self._monitor.lost.remote(dead[0], "its process or its node died")
            else:
                self._monitor.lost.remote(None, gist(next(iter(worker_exceptions.values())))[:300])


class ShareController(ControllerCallback):
    """`fit` has no public way to be cancelled, so the driver needs the controller's handle."""

    def __init__(self, monitor: Any, fit: str) -> None:
        self._monitor, self._fit = monitor, fit

    def after_controller_start(self, train_run_context: Any) -> None:
        with suppress(Exception):
            self._monitor.share_controller.remote(self._fit, ray.get_runtime_context().current_actor)
