"""One `Tuner.fit` over the trials that a sweep has left."""

import math
import textwrap
import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import ray
from ray import tune
from ray.exceptions import RayError
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search import Searcher

from raytrain_app.runtime.cluster import connection
from raytrain_app.runtime.cluster.capacity import free_abandoned
from raytrain_app.runtime.tune.trial import Orders, with_orders
from raytrain_app.sweeps.file import Sweep
from raytrain_app.sweeps.results import format_value
from raytrain_app.sweeps.search import propose
from raytrain_app.sweeps.trial_log import TrialLog, TrialRecord
from raytrain_app.telemetry.console import Console
from raytrain_app.telemetry.publisher import read_metrics

_LAST_RUNG = 0.8  # stopping a trial later than this would save too little
_MOST_FALSE_STARTS = 3  # with no trial that ran, the fault is the job's or the cluster's
_DYING_S = 30.0  # how long the workers of a dead trial may outlive it
_QUIET = {"TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1", "TUNE_DISABLE_SIGINT_HANDLER": "1", "RAY_CHDIR_TO_TRIAL_DIR": "0"}


class Tuning:
    """`stopping` is asked all the time. It says whether to save and stop, and may raise to stop at once."""

    def __init__(
        self,
        sweep: Sweep,
        trial_log: TrialLog,
        orders: Orders,
        console: Console,
        stopping: Callable[[], bool],
        farewell: str,
    ) -> None:
        self._sweep, self._book, self._orders, self._console = sweep, trial_log, orders, console
        self._stopping, self._farewell, self._stopped = stopping, farewell, False
        self._waiting = [entry for entry in trial_log.entries if not entry.settled]
        self._running: dict[str, TrialRecord] = {}  # by Tune's id
        self._error: BaseException | None = None
        self._crashed_at, self._false_starts = -math.inf, 0

    def run(self, scratch: Path) -> None:
        sweep = self._sweep
        count = len(self._waiting) + max(0, sweep.trials - len(self._book.entries))
        search = {"search_alg": _Suggest(self), "scheduler": self._asha() if sweep.scheduler == "asha" else None}
        config = tune.TuneConfig(
            metric=sweep.metric, mode=sweep.mode, num_samples=count, max_concurrent_trials=self._orders.parts, **search
        )
        unsaved = tune.CheckpointConfig(checkpoint_at_end=False)
        own = tune.RunConfig("tune", str(scratch), checkpoint_config=unsaved, verbose=0, callbacks=[_Follow(self)])
        if count:
            with connection.environment(_QUIET):
                try:
                    tune.Tuner(with_orders(self._orders), tune_config=config, run_config=own).fit()
                except Exception as error:  # Tune wraps what its callbacks raise
                    raise self._error or error from None

    def _asha(self) -> ASHAScheduler:
        """Trials are compared at the same share of their length. The scheduler is first told of those that ended."""
        sweep = self._sweep
        # A little early, since 0.2 x 3 comes out above 0.6.
        rungs = {"grace_period": sweep.grace * (1 - 1e-9), "max_t": max(sweep.grace, _LAST_RUNG)}
        scheduler = _Asha("progress", **rungs, reduction_factor=sweep.reduction_factor, stop_last_trials=False)
        scheduler.set_search_properties(sweep.metric, sweep.mode)
        for entry in (each for each in self._book.entries if each.settled):
            trial = SimpleNamespace(trial_id=entry.trial)
            scheduler.on_trial_add(None, trial)
            for step, value in self._book.curve(entry, sweep.metric):
                result = {"progress": step / entry.planned_steps, sweep.metric: value}
                if scheduler.on_trial_result(None, trial, result) == scheduler.STOP and entry.status == "stopped":
                    break
        return scheduler

    def suggest(self, trial_id: str) -> Any:
        trial_log = self._book
        if self._stopped or (
            self._false_starts >= _MOST_FALSE_STARTS and not any(e.settled for e in trial_log.entries)
        ):
            return Searcher.FINISHED
        entry = (
            self._waiting.pop(0)
            if self._waiting
            else trial_log.add(propose(self._sweep, len(trial_log.entries), trial_log.entries))
        )
        entry.status, entry.error, self._running[trial_id] = "running", None, entry
        self._console.info(
            f"{entry.trial}: " + " ".join(f"{key}={format_value(value)}" for key, value in entry.params.items())
        )
        return entry.params | {"run.name": entry.trial}

    def tick(self) -> None:
        if self._orders.own_cluster and time.monotonic() - self._crashed_at < _DYING_S:
            free_abandoned()
        try:
            if self._stopping() and not self._stopped and self._orders.stop_file:
                self._stopped = True
                self._console.info(self._farewell, "bold")
                self._orders.stop_file.touch()
        except BaseException as error:
            self._error = error
            raise

    def heard(self, trial: Any, result: dict[str, Any]) -> None:
        if "status" not in result:
            name, metric = self._running[trial.trial_id].trial, self._sweep.metric
            self._console.info_throttled(f"{name}: step {result['global_step']:,}, {metric} {result[metric]:.4g}")

    def ended(self, trial: Any) -> None:
        """Waits for the run to close, since Tune would start the next trial on its workers, or kill it after 10 s."""
        try:
            outcome = ray.get(trial.temporary_state.ray_actor.conclude.remote())
        except RayError as error:
            return self.crashed(trial, str(error))
        entry = self._running.pop(trial.trial_id)
        entry.status = outcome["status"]
        entry.metric, entry.error = outcome["row"].get(self._sweep.metric), outcome["error"]
        entry.steps, entry.planned_steps = outcome["steps"], outcome["planned_steps"]
        self._record(entry)

    def crashed(self, trial: Any, error: str | None) -> None:
        if entry := self._running.pop(trial.trial_id, None):
            entry.status, entry.metric, entry.error = (
                "failed",
                None,
                f"{error or ''}\nIts driver died, or could not start.",
            )
            entry.steps = max(
                (int(row["global_step"]) for row in read_metrics(self._book.folder / entry.trial)), default=0
            )
            self._record(entry)
        self._crashed_at = time.monotonic()

    def _record(self, entry: TrialRecord) -> None:
        self._false_starts += entry.status == "failed" and not entry.steps
        try:
            self._book.save()
        except OSError as error:
            self._error = error
            raise
        score = "" if entry.metric is None else f", {self._sweep.metric} {entry.metric:.4g}"
        why = f": {textwrap.shorten(entry.error.strip().splitlines()[-1], 400)}" if entry.error else "."
        self._console.info(f"{entry.trial} {entry.status} at step {entry.steps:,}{score}{why}")


class _Asha(ASHAScheduler):
    def set_search_properties(self, metric: str | None, mode: str | None, **spec: Any) -> bool:
        """Tune repeats what the scheduler had to know before."""
        super().set_search_properties(metric, mode, **spec)
        return True


class _Transient:
    """Tune pickles its searcher and callbacks into snapshots that are never read."""

    def __init__(self, tuning: Tuning) -> None:
        super().__init__()
        self._tuning = tuning

    def __getstate__(self) -> dict[str, Any]:
        return {}


class _Suggest(_Transient, Searcher):
    def set_search_properties(self, metric: str, mode: str, config: dict[str, Any], **spec: Any) -> bool:
        self._metric, self._mode = metric, mode
        return True

    def suggest(self, trial_id: str) -> Any:
        return self._tuning.suggest(trial_id)

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        pass

    def save(self, checkpoint_path: str) -> None:
        Path(checkpoint_path).touch()


class _Follow(_Transient, tune.Callback):
    def on_step_begin(self, iteration: int, trials: list[Any], **info: Any) -> None:
        self._tuning.tick()

    def on_trial_result(self, iteration: int, trials: list[Any], trial: Any, result: Any, **info: Any) -> None:
        self._tuning.heard(trial, result)

    def on_trial_complete(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        self._tuning.ended(trial)

    def on_trial_error(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        self._tuning.crashed(trial, trial.get_error())
