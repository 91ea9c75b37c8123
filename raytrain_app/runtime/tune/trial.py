"""A job as a Ray Tune trainable. Each trial is the driver of a whole run, which it runs on a thread.

The trainable is a class, because Tune lets a class clean up and kills a function without running its `finally`.
"""

import json
import math
import os
import threading
import uuid
from collections.abc import Mapping
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ray import tune

from raytrain_app.config import live
from raytrain_app.config.jobfile import JobLike, apply_overrides, read_job
from raytrain_app.config.references import search_path
from raytrain_app.config.schema import Job, replace_keys
from raytrain_app.errors import Diverged, Interrupted, RunFailed
from raytrain_app.job.resolved import ResolvedJob
from raytrain_app.job.resolver import cache_location
from raytrain_app.runtime import ray_compat
from raytrain_app.runtime.cluster.nodes import this_node
from raytrain_app.runtime.driver.launch import LaunchOptions, Result, launch
from raytrain_app.runtime.driver.signals import SignalState
from raytrain_app.sweeps.preflight import require_metric
from raytrain_app.telemetry import jsonl
from raytrain_app.telemetry.publisher import METRICS_FILE, read_metrics
from raytrain_app.telemetry.stats import Row
from raytrain_app.telemetry.wandb_sink import wandb_environment
from raytrain_app.utils import submission
from raytrain_app.utils.storage import Location

_POLL_S = 0.2


@dataclass(frozen=True)
class TrialArgs:
    """What every trial is given besides its own parameters.

    It travels through Ray's object store, so Tune writes neither the wandb key nor a Python object to disk.
    """

    job: dict[str, Any]
    metric: str
    # This names the folder that holds the trials' own. It is None under a user's Tuner, whose experiment names it.
    sweep_name: str | None = None
    is_local_cluster: bool = False
    concurrent_runs: int = 1
    # Once this file exists, every trial saves a checkpoint and stops.
    stop_file: Path | None = None
    live_objects: dict[str, Any] = field(default_factory=dict)
    search_path: list[str] = field(default_factory=search_path)
    wandb_environment: dict[str, str] = field(default_factory=wandb_environment, repr=False)


@dataclass(frozen=True)
class TrialResult:
    """How a trial ended. `row` is its last row of metrics that counts, and is empty if there is none."""

    status: str
    steps: int
    planned_steps: int
    row: Row = field(default_factory=dict)
    error: str | None = None


def trainable(job: JobLike, overrides: Mapping[str, Any] | None = None, *, metric: str = "val/loss") -> Any:
    """Returns a trainable for `ray.tune.Tuner`, whose `param_space` then holds job keys.

    A trial reports each new value of `metric`.
    """
    live_objects: dict[str, Any] = {}
    job = live.replace_objects(job, live_objects)
    raw_job = apply_overrides(job, live.replace_objects(overrides or {}, live_objects))
    # A wrong job should raise here, and not in each trial.
    read_job(raw_job)
    return trainable_with_args(TrialArgs(raw_job, metric, live_objects=live_objects))


def trainable_with_args(args: TrialArgs) -> Any:
    # Tune registers the value under the class's name and the parameter's name. A unique name keeps two trainables in
    # one process from overwriting each other's arguments.
    return tune.with_parameters(Trial, **{f"args_{uuid.uuid4().hex}": args})


class Trial(tune.Trainable):
    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> Any:
        """A trial stays on the sweep's node, away from preemptible ones. Its workers ask for their own resources."""
        return tune.PlacementGroupFactory([{"memory": 1}], bundle_label_selector=[this_node()])

    def setup(self, config: dict[str, Any], **parameters: TrialArgs) -> None:
        (self._args,) = parameters.values()
        self._adopt_callers_environment()
        job = self._trial_job(config)
        self._folder = Location.of(job.run.storage) / str(job.run.name)
        self._signals = SignalState()
        self._new_rows: jsonl.Follower | None = None
        self._planned_steps = 0
        self._last_reported_step = 0
        self._was_sweep_interrupted = False
        self._run: Future[Result] = Future()
        threading.Thread(target=self._launch, args=(job,), name="trial", daemon=True).start()

    def step(self) -> dict[str, Any]:
        """Returns the next row that has the metric. The run's last row is held back until the run has closed."""
        while not self._run.done():
            if self._args.stop_file and self._args.stop_file.exists():
                self._was_sweep_interrupted = True
                break
            row = self._next_row()
            if row is not None:
                return row | {"progress": row["global_step"] / self._planned_steps, "path": str(self._folder)}
            wait([self._run], _POLL_S)

        result = self.finish()
        if result.status == "failed" and self._args.sweep_name is None:
            # A user's own Tuner expects a failed trial to raise.
            raise RunFailed(result.error)
        return {
            # A trial without a value reports NaN, which Tune leaves out of its rankings.
            self._args.metric: math.nan,
            **result.row,
            "steps": result.steps,
            "planned_steps": result.planned_steps,
            "error": result.error,
            "status": result.status,
            "progress": result.steps / max(1, result.planned_steps),
            "path": str(self._folder),
            "done": True,
        }

    def finish(self) -> TrialResult:
        """Stops the run if it is still going, waits until it has closed, and says how it ended."""
        self._signals.request_stop()
        error = self._run.exception()
        metric = self._args.metric
        last_row: Row = {}
        last_row_with_metric: Row = {}
        for row in read_metrics(self._folder):
            last_row = row
            if metric in row:
                last_row_with_metric = row
        steps = self._steps_taken(last_row)
        planned_steps = self._planned_steps or steps

        if isinstance(error, Interrupted):
            status = "interrupted" if self._was_sweep_interrupted else "stopped"
            return TrialResult(status, steps, planned_steps, row=last_row_with_metric)
        if error is not None:
            status = "diverged" if isinstance(error, Diverged) else "failed"
            return TrialResult(status, steps, planned_steps, error=str(error))
        if metric not in last_row:
            return TrialResult("diverged", steps, planned_steps, error=f"The last step has no finite {metric}.")
        return TrialResult("finished", steps, planned_steps, row=last_row)

    def cleanup(self) -> None:
        self.finish()

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        """There is nothing to save, because the run writes checkpoints of its own."""

    def load_checkpoint(self, checkpoint: Any) -> None:
        """There is nothing to load, because a restored trial finds its run's checkpoints by the run's name."""

    def _adopt_callers_environment(self) -> None:
        """Makes the job's relative paths and references mean what they meant where the Tuner was made."""
        current_folder, *python_path = self._args.search_path
        os.chdir(current_folder)
        os.environ.update(self._args.wandb_environment, PYTHONPATH=os.pathsep.join(python_path))
        live.REGISTRY.update(self._args.live_objects)

    def _trial_job(self, config: dict[str, Any]) -> Job:
        """Returns the job with this trial's parameters and its own folder. All trials use one cache."""
        overrides = live.replace_objects(_as_dotted_keys(config), live.REGISTRY)
        job = read_job(self._args.job, overrides)
        group = self._args.sweep_name or ray_compat.experiment_name(self)
        storage = Location.of(submission.durable_path(job.run.storage, "run.storage"))
        trial_keys = {
            "data.cache": str(cache_location(job)),
            "wandb.group": job.wandb.group or group,
            "run.storage": str(storage / group),
            "run.name": config.get("run.name") or self.trial_id,
        }
        return replace_keys(job, trial_keys)

    def _launch(self, job: Job) -> None:
        options = LaunchOptions(
            signals=self._signals,
            is_local_cluster=self._args.is_local_cluster,
            concurrent_runs=self._args.concurrent_runs,
            before_training=self._follow_metrics,
        )
        try:
            self._run.set_result(launch(job, options))
        except BaseException as error:
            self._run.set_exception(error)

    def _follow_metrics(self, local_folder: Path, job: ResolvedJob) -> None:
        require_metric(self._args.metric, job)
        self._planned_steps = job.config.train.steps
        self._new_rows = jsonl.Follower(local_folder / METRICS_FILE)

    def _next_row(self) -> Row | None:
        for row in self._new_rows or ():
            # After a restart, the file repeats steps that Tune has already been given.
            if self._args.metric in row and self._last_reported_step < row["global_step"] < self._planned_steps:
                self._last_reported_step = row["global_step"]
                return row
        return None

    def _steps_taken(self, last_row: Row) -> int:
        """A run may stop between two rows of metrics, so its summary is asked first."""
        try:
            return json.loads((self._folder / "summary.json").read_bytes())["steps"]
        except (OSError, ValueError):
            return int(last_row.get("global_step", 0))


def _as_dotted_keys(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Turns Tune's nested parameters into overrides. The value of a key that is already dotted stays whole."""
    overrides: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, Mapping) and "." not in key:
            overrides |= _as_dotted_keys(value, f"{prefix}{key}.")
        else:
            overrides[prefix + key] = value
    return overrides
