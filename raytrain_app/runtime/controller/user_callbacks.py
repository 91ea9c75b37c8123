"""Runs the job's `ray_callbacks` in Ray Train's controller.

Ray Train by itself would tell them little. Rank 0 reports by the clock and not by the step, and the controller never
hears of a failure. They are therefore given the monitor's rows and its account of lost workers.
"""

import logging
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import ray
from ray import cloudpickle
from ray.exceptions import RayError
from ray.train import UserCallback

from raytrain_app.config import live
from raytrain_app.config.references import extend_sys_path, import_object
from raytrain_app.core.callback import instance_of
from raytrain_app.errors import RunFailed
from raytrain_app.telemetry.stats import Row

logger = logging.getLogger(__name__)
_MONITOR_TIMEOUT_S = 5.0
# A checkpoint is stored some time after its step's row, so this many rows are kept to go with one.
_MAX_RECENT_ROWS = 1000


class UserCallbacks(UserCallback):
    """Ray Train also unpickles this in every worker, so the user's code is imported only when it is first called."""

    def __init__(self, references: Sequence[str], *, live_objects: bytes, search_path: list[str], monitor: Any) -> None:
        self._references = references
        self._live_objects = live_objects
        self._search_path = search_path
        self._monitor = monitor
        self._callbacks: list[Any] | None = None
        self._pending_call: Any = None
        self._recent_rows: OrderedDict[float, Row] = OrderedDict()

    def after_report(self, run_context: Any, metrics: list[dict[str, Any]], checkpoint: Any) -> None:
        report = metrics[0]
        rows, failures = self._take_news()
        for rank, detail in failures:
            self._call("after_exception", run_context, worker_exceptions={rank or 0: RunFailed(detail)})

        checkpoint_step = report.get("checkpoint_step", 0)
        if checkpoint is not None and all(row["global_step"] != checkpoint_step for row in rows):
            earlier_row = self._recent_rows.get(checkpoint_step, {"global_step": checkpoint_step})
            rows = sorted([*rows, earlier_row], key=lambda row: row["global_step"] > checkpoint_step)
        for row in rows:
            self._remember(row)
            own_checkpoint = checkpoint if row["global_step"] == checkpoint_step else None
            self._call("after_report", run_context, metrics=[dict(row) for _ in metrics], checkpoint=own_checkpoint)

        if report.get("error"):
            errors = {rank: RunFailed(report["error"]) for rank in range(len(metrics))}
            self._call("after_exception", run_context, worker_exceptions=errors)

    def _take_news(self) -> tuple[list[Row], list[tuple[int | None, str]]]:
        """A call takes the news out of the monitor, so one that is slow is kept for the next report."""
        if self._pending_call is None:
            self._pending_call = self._monitor.take_news.remote()
        ready, _ = ray.wait([self._pending_call], timeout=_MONITOR_TIMEOUT_S)
        if ready:
            self._pending_call = None
            with suppress(RayError):
                return ray.get(ready[0])
        return [], []

    def _remember(self, row: Row) -> None:
        self._recent_rows[row["global_step"]] = row
        if len(self._recent_rows) > _MAX_RECENT_ROWS:
            self._recent_rows.popitem(last=False)

    def _call(self, hook: str, run_context: Any, **arguments: Any) -> None:
        """An exception would end the fit, so it becomes a warning."""
        if self._callbacks is None:
            self._callbacks = self._build_callbacks()
        for callback in self._callbacks:
            try:
                getattr(callback, hook)(run_context=run_context, **arguments)
            except (Exception, SystemExit) as error:
                self._warn(f"{type(callback).__name__}.{hook}", error)

    def _build_callbacks(self) -> list[Any]:
        extend_sys_path(self._search_path)
        callbacks = []
        for reference in self._references:
            try:
                if live.is_live(reference) and reference not in live.REGISTRY:
                    live.REGISTRY.update(cloudpickle.loads(self._live_objects))
                callbacks.append(instance_of(import_object(reference, "ray_callbacks")))
            except (Exception, SystemExit) as error:
                self._warn(f"building {reference}", error)
        return callbacks

    def _warn(self, subject: str, error: BaseException) -> None:
        logger.error("ray_callbacks: %s raised.", subject, exc_info=error)
        text = f"ray_callbacks: {subject} raised {type(error).__name__}: {error}. Training goes on."
        self._monitor.warn_once.remote(f"ray_callbacks {subject}", text)
