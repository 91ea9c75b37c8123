"""Runs the trials that a sweep has left in one `Tuner.fit`, and records how each of them ends."""

import math
import textwrap
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ray
from ray import tune
from ray.exceptions import RayError
from ray.tune.search import Searcher

from raytrain_app.runtime import ray_compat
from raytrain_app.runtime.cluster import connection
from raytrain_app.runtime.cluster.capacity import free_abandoned_placement_groups
from raytrain_app.runtime.tune.asha import build_asha
from raytrain_app.runtime.tune.trial import TrialArgs, TrialResult, trainable_with_args
from raytrain_app.sweeps.file import Sweep
from raytrain_app.sweeps.results import format_value
from raytrain_app.sweeps.search import propose
from raytrain_app.sweeps.trial_log import TrialLog, TrialRecord
from raytrain_app.telemetry.console import Console
from raytrain_app.telemetry.publisher import read_metrics

# If this many trials fail before their first step and none has run, the fault is the job's or the cluster's.
_MAX_FAILED_STARTS = 3
# The workers of a dead trial may outlive it by this long.
_ORPHANED_WORKER_S = 30.0
_MAX_ERROR_LENGTH = 400
# The sweep writes its own results and handles signals itself.
_TUNE_ENVIRONMENT = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
}


def count_remaining_trials(sweep: Sweep, trial_log: TrialLog) -> int:
    """Counts the trials that have not started, and those that a resumed sweep runs again or continues."""
    not_started = max(0, sweep.num_trials - len(trial_log.records))
    return not_started + sum(not record.is_final for record in trial_log.records)


class SweepTuner:
    """`should_stop` is called in Tune's loop. It says whether to save and stop, and raises to stop at once."""

    def __init__(
        self,
        *,
        sweep: Sweep,
        trial_log: TrialLog,
        trial_args: TrialArgs,
        console: Console,
        should_stop: Callable[[], bool],
        stop_message: str,
    ) -> None:
        self._sweep = sweep
        self._trial_log = trial_log
        self._trial_args = trial_args
        self._console = console
        self._should_stop = should_stop
        self._stop_message = stop_message
        self._is_stopping = False
        self._records_to_resume = [record for record in trial_log.records if not record.is_final]
        self._running_by_tune_id: dict[str, TrialRecord] = {}
        # Tune wraps an exception from a callback in one of its own, so the original is kept here.
        self._callback_error: BaseException | None = None
        self._last_crash_at = -math.inf
        self._failed_starts = 0

    def run(self, scratch_folder: Path) -> None:
        """Tune's own files go to `scratch_folder`. Resuming a sweep does not need them."""
        sweep = self._sweep
        remaining_trials = count_remaining_trials(sweep, self._trial_log)
        if not remaining_trials:
            return
        tune_config = tune.TuneConfig(
            metric=sweep.metric,
            mode=sweep.mode,
            num_samples=remaining_trials,
            max_concurrent_trials=self._trial_args.concurrent_runs,
            search_alg=_SweepSearcher(self, sweep),
            scheduler=build_asha(sweep, self._trial_log) if sweep.scheduler == "asha" else None,
        )
        run_config = tune.RunConfig(
            name="tune",
            storage_path=str(scratch_folder),
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            verbose=0,
            callbacks=[_SweepCallback(self)],
        )
        with connection.default_environment(_TUNE_ENVIRONMENT):
            try:
                tune.Tuner(trainable_with_args(self._trial_args), tune_config=tune_config, run_config=run_config).fit()
            except Exception as error:
                raise self._callback_error or error from None

    def suggest(self, tune_id: str) -> Any:
        """Returns the parameters of the next trial. Unfinished trials of an earlier start come first."""
        trial_log = self._trial_log
        has_any_trial_run = any(record.is_final for record in trial_log.records)
        if self._is_stopping or (self._failed_starts >= _MAX_FAILED_STARTS and not has_any_trial_run):
            return Searcher.FINISHED
        if self._records_to_resume:
            record = self._records_to_resume.pop(0)
        else:
            record = trial_log.add(propose(self._sweep, len(trial_log.records), trial_log.records))
        record.status = "running"
        record.error = None
        self._running_by_tune_id[tune_id] = record
        parameters = " ".join(f"{key}={format_value(value)}" for key, value in record.params.items())
        self._console.info(f"{record.trial}: {parameters}")
        return record.params | {"run.name": record.trial}

    def on_step_begin(self) -> None:
        """Tune calls this in every pass of its loop."""
        if self._trial_args.is_local_cluster and time.monotonic() - self._last_crash_at < _ORPHANED_WORKER_S:
            free_abandoned_placement_groups()
        try:
            if self._should_stop() and not self._is_stopping and self._trial_args.stop_file:
                self._is_stopping = True
                self._console.info(self._stop_message, "bold")
                self._trial_args.stop_file.touch()
        except BaseException as error:
            self._callback_error = error
            raise

    def on_trial_result(self, trial: Any, result: dict[str, Any]) -> None:
        is_final_result = "status" in result
        if not is_final_result:
            name = self._running_by_tune_id[trial.trial_id].trial
            metric = self._sweep.metric
            self._console.info_throttled(f"{name}: step {result['global_step']:,}, {metric} {result[metric]:.4g}")

    def on_trial_complete(self, trial: Any) -> None:
        """Waits for the run to close. Tune would start the next trial at once, and kill this one after 10 s."""
        try:
            result: TrialResult = ray.get(ray_compat.trial_actor(trial).finish.remote())
        except RayError as error:
            self.on_trial_crash(trial, str(error))
            return
        record = self._running_by_tune_id.pop(trial.trial_id)
        record.status = result.status
        record.metric = result.row.get(self._sweep.metric)
        record.error = result.error
        record.steps = result.steps
        record.planned_steps = result.planned_steps
        self._save_ended_trial(record)

    def on_trial_crash(self, trial: Any, error: str | None) -> None:
        record = self._running_by_tune_id.pop(trial.trial_id, None)
        if record is not None:
            rows = read_metrics(self._trial_log.folder / record.trial)
            record.status = "failed"
            record.metric = None
            record.error = f"{error or ''}\nIts driver died, or could not start."
            record.steps = max((int(row["global_step"]) for row in rows), default=0)
            self._save_ended_trial(record)
        self._last_crash_at = time.monotonic()

    def _save_ended_trial(self, record: TrialRecord) -> None:
        if record.status == "failed" and not record.steps:
            self._failed_starts += 1
        try:
            self._trial_log.save()
        except OSError as error:
            self._callback_error = error
            raise
        line = f"{record.trial} {record.status} at step {record.steps:,}"
        if record.status == "finished" and record.steps < record.planned_steps:
            line += f" of {record.planned_steps:,}"
        if record.metric is not None:
            line += f", {self._sweep.metric} {record.metric:.4g}"
        if record.error:
            last_error_line = record.error.strip().splitlines()[-1]
            line += f": {textwrap.shorten(last_error_line, _MAX_ERROR_LENGTH)}"
        else:
            line += "."
        self._console.info(line)


class _NotPickled:
    """Tune pickles its searcher and its callbacks into snapshots. A sweep never reads those, so they stay empty."""

    def __getstate__(self) -> dict[str, Any]:
        return {}


class _SweepSearcher(_NotPickled, Searcher):
    """Takes each trial's parameters from the SweepTuner."""

    def __init__(self, tuner: SweepTuner, sweep: Sweep) -> None:
        super().__init__(metric=sweep.metric, mode=sweep.mode)
        self._tuner = tuner

    def set_search_properties(self, metric: str, mode: str, config: dict[str, Any], **spec: Any) -> bool:
        return True

    def suggest(self, trial_id: str) -> Any:
        return self._tuner.suggest(trial_id)

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        """The callback records results, because it is also given the trial's actor."""

    def save(self, checkpoint_path: str) -> None:
        Path(checkpoint_path).touch()


class _SweepCallback(_NotPickled, tune.Callback):
    """Passes Tune's events to the SweepTuner."""

    def __init__(self, tuner: SweepTuner) -> None:
        super().__init__()
        self._tuner = tuner

    def on_step_begin(self, iteration: int, trials: list[Any], **info: Any) -> None:
        self._tuner.on_step_begin()

    def on_trial_result(self, iteration: int, trials: list[Any], trial: Any, result: Any, **info: Any) -> None:
        self._tuner.on_trial_result(trial, result)

    def on_trial_complete(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        self._tuner.on_trial_complete(trial)

    def on_trial_error(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        self._tuner.on_trial_crash(trial, trial.get_error())
