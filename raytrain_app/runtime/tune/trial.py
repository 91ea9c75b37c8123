"""A job as a Ray Tune trainable. Each trial is the driver of a whole run.

It is a class because Tune kills a function without running its `finally`, and lets a class clean up.
"""

import json
import math
import os
import threading
import uuid
from collections.abc import Mapping
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ray import tune

from raytrain_app.config import live
from raytrain_app.config.jobfile import JobLike, apply_overrides, read_job
from raytrain_app.config.references import search_path
from raytrain_app.config.schema import replace_keys
from raytrain_app.errors import Diverged, Interrupted, RunFailed
from raytrain_app.job.resolved import ResolvedJob
from raytrain_app.job.resolver import cache_location
from raytrain_app.runtime.cluster.nodes import this_node
from raytrain_app.runtime.driver.launch import Result, Setting, launch
from raytrain_app.runtime.driver.process import SignalState
from raytrain_app.sweeps.preflight import require_metric
from raytrain_app.telemetry import jsonl
from raytrain_app.telemetry.publisher import METRICS, read_metrics
from raytrain_app.telemetry.stats import Row
from raytrain_app.telemetry.wandb_sink import wandb_environment
from raytrain_app.utils import submission
from raytrain_app.utils.storage import Location

_POLL_S = 0.2


@dataclass(frozen=True)
class Orders:
    """It travels through the object store, so Tune writes neither the wandb key nor a live object to disk."""

    job: dict[str, Any]
    metric: str
    group: str | None = None  # the folder that holds the trials' own; None for the Tune experiment's name
    own_cluster: bool = False
    parts: int = 1
    stop_file: Path | None = None  # once it exists, every trial saves and stops
    objects: dict[str, Any] = field(default_factory=dict)
    search_path: list[str] = field(default_factory=search_path)
    wandb: dict[str, str] = field(default_factory=wandb_environment, repr=False)


def trainable(job: JobLike, overrides: Mapping[str, Any] | None = None, *, metric: str = "val/loss") -> Any:
    """For `ray.tune.Tuner`, whose `param_space` then holds job keys. A trial reports each new value of `metric`."""
    objects: dict[str, Any] = {}
    written = apply_overrides(live.replace_objects(job, objects), live.replace_objects(overrides or {}, objects))
    read_job(written)
    return with_orders(Orders(written, metric, objects=objects))


def with_orders(orders: Orders) -> Any:
    return tune.with_parameters(Trial, **{f"orders_{uuid.uuid4().hex}": orders})


class Trial(tune.Trainable):
    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> Any:
        """It stays with the sweep, off nodes that may be preempted, and needs no CPU there. Workers get their own."""
        return tune.PlacementGroupFactory([{"memory": 1}], bundle_label_selector=[this_node()])

    def setup(self, config: dict[str, Any], **given: Orders) -> None:
        (self._orders,) = given.values()
        here, *others = self._orders.search_path
        os.chdir(here)
        os.environ.update(self._orders.wandb, PYTHONPATH=os.pathsep.join(others))
        live.REGISTRY.update(self._orders.objects)
        job = read_job(self._orders.job, live.replace_objects(_dotted(config), live.REGISTRY))
        group = self._orders.group or self._storage.experiment_dir_name
        storage = Location.of(submission.durable_path(job.run.storage, "run.storage"))
        name = config.get("run.name") or self.trial_id
        keys = {"data.cache": str(cache_location(job)), "wandb.group": job.wandb.group or group}
        job = replace_keys(job, keys | {"run.storage": str(storage / group), "run.name": name})
        self._folder = storage / group / name
        self._signals = SignalState()
        self._rows: jsonl.Follower | None = None
        self._steps = self._reported = 0
        self._stopped_as = "stopped"
        self._run: Future[Result] = Future()
        setting = Setting(self._signals, self._orders.own_cluster, self._orders.parts, self._watch)

        def run() -> None:
            try:
                self._run.set_result(launch(job, setting))
            except BaseException as error:
                self._run.set_exception(error)

        threading.Thread(target=run, name="trial", daemon=True).start()

    def _watch(self, folder: Path, resolved: ResolvedJob) -> None:
        require_metric(self._orders.metric, resolved)
        self._steps, self._rows = resolved.config.train.steps, jsonl.Follower(folder / METRICS)

    def step(self) -> dict[str, Any]:
        """The next row that has the metric. The last one waits until the run has closed."""
        while not self._run.done():
            if self._orders.stop_file and self._orders.stop_file.exists():
                self._stopped_as = "interrupted"
                break
            for row in self._rows or ():
                if self._orders.metric in row and self._reported < row["global_step"] < self._steps:
                    self._reported = row["global_step"]
                    return row | {"progress": self._reported / self._steps, "path": str(self._folder)}
            wait([self._run], _POLL_S)
        outcome = self.conclude()
        if outcome["status"] == "failed" and not self._orders.group:
            raise RunFailed(outcome["error"])
        return self._final(outcome)

    def _final(self, outcome: dict[str, Any]) -> dict[str, Any]:
        """Tune leaves a NaN out of its rankings."""
        values = {self._orders.metric: math.nan} | outcome.pop("row")
        progress = outcome["steps"] / max(1, outcome["planned_steps"])
        return values | outcome | {"progress": progress, "path": str(self._folder), "done": True}

    def conclude(self) -> dict[str, Any]:
        """Stops the run if it is still going, waits until it has closed, and says how it ended."""
        self._signals.count = 1
        error, metric = self._run.exception(), self._orders.metric
        last: Row = {}
        scored: Row = {}
        for last in read_metrics(self._folder):
            scored = last if metric in last else scored
        steps = int(last.get("global_step", 0))
        with suppress(OSError, ValueError):  # it may have stopped between two rows
            steps = json.loads((self._folder / "summary.json").read_bytes())["steps"]
        outcome: dict[str, Any] = {"steps": steps, "planned_steps": self._steps or steps, "row": {}, "error": None}
        if isinstance(error, Interrupted):
            return outcome | {"status": self._stopped_as, "row": scored}
        if error:
            return outcome | {"status": "diverged" if isinstance(error, Diverged) else "failed", "error": str(error)}
        if metric not in last:
            return outcome | {"status": "diverged", "error": f"The last step has no finite {metric}."}
        return outcome | {"status": "finished", "row": last}

    def cleanup(self) -> None:
        self.conclude()

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        """The run has checkpoints of its own, and a restored trial finds them by its name."""

    def load_checkpoint(self, checkpoint: Any) -> None:
        pass


def _dotted(config: Mapping[str, Any], above: str = "") -> dict[str, Any]:
    """Tune's nested spaces as overrides. The value of a dotted key stays whole."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        nested = isinstance(value, Mapping) and "." not in key
        flat |= _dotted(value, f"{above}{key}.") if nested else {above + key: value}
    return flat
