"""Scoring an exported model: `raytrain eval`, and the end of a policy's run. Both write `eval.json`."""

import json
import math
from collections.abc import Mapping
from functools import partial
from typing import Any, Literal

import numpy as np
import torch

from raytrain_app import demo
from raytrain_app.config.jobfile import read_job
from raytrain_app.config.schema import replace_keys
from raytrain_app.core.metrics import RankMetrics
from raytrain_app.core.spec import DataSpec
from raytrain_app.data.plan import DataShard, SampleIndices
from raytrain_app.data.prepare import run_in_process
from raytrain_app.data.robot.statistics import mismatches
from raytrain_app.demo.closed_loop import run_closed_loop
from raytrain_app.demo.dataset import CAMERA_SUFFIX, demo_arm
from raytrain_app.engine.guard.faults import FaultInjector
from raytrain_app.engine.meter import Meter
from raytrain_app.engine.objective import TaskRunner
from raytrain_app.engine.parallel.group import Group
from raytrain_app.engine.precision import Precision
from raytrain_app.engine.validation import validate
from raytrain_app.errors import JobError, format_list
from raytrain_app.export import find_export
from raytrain_app.inference import TrainedModel, load
from raytrain_app.job.resolved import ResolvedJob
from raytrain_app.job.resolver import JobResolver
from raytrain_app.tasks.policy.task import PolicyTask
from raytrain_app.telemetry import scores
from raytrain_app.telemetry.console import Console
from raytrain_app.telemetry.publisher import read_metrics
from raytrain_app.telemetry.stats import Row, reduce_metrics
from raytrain_app.utils.hashing import keyed_hash
from raytrain_app.utils.storage import Location

_PLOTTED_ROBOTS, _PLOTTED_CHUNKS, _PLOTTED_DIMENSIONS = 12, 8, 3
_SAMPLING = ("task.sampling_steps", "task.temperature")


def evaluate(
    path: str, overrides: Mapping[str, Any], weights: Literal["ema", "model"] | None, console: Console
) -> Location | None:
    """Scores every held-out row. Without overrides the scores are stored, and the run's folder is returned."""
    export = find_export(Location.of(path))
    folder = export.parent
    if wrong := [key for key in overrides if not key.startswith(("data.", "train.", "scaling.gpu", *_SAMPLING))]:
        raise JobError(
            f"{wrong[0]} cannot change a trained model. Override only data, train or {format_list(_SAMPLING)} keys."
        )
    if not (folder / "config.yaml").is_file():
        raise JobError(f"{export} has no config.yaml beside it to say which data to score. Give the run's folder.")
    job = read_job(str(folder / "config.yaml"), {"run.storage": str(folder.parent), "run.init_from": None, **overrides})
    device = torch.device("cuda:0" if job.scaling.gpu is not False and torch.cuda.is_available() else "cpu")
    trained = load(str(export), weights=weights, device=str(device))
    if job.task["use"] == "policy":
        job = replace_keys(job, {"task": job.task | {"scored_rows": None}})
    resolver, known = JobResolver(job, for_training=False), DataSpec.model_validate(trained.meta["data"])
    resolver.prepare(run_in_process, console.info_throttled)
    for source in resolver.job.data.sources if known.robots else ():
        if source.embodiment not in known.robots:
            raise JobError(
                f"The model does not know {source.embodiment}. Set `embodiment` to: {format_list(known.robots)}."
            )
    resolved = resolver.resolve(known)
    for member in resolved.mixture.sources if known.robots else ():
        for warning in mismatches(member, known.robots[member.embodiment]):
            console.warn(warning)
    if not (batches := resolved.validation_batches(DataShard())):
        raise JobError("Nothing is held out. Add a source with `split: validation` to data.sources, as an override.")
    task, group = resolved.build_task(), Group()
    objective = TaskRunner(task, trained.model, device, Precision(job.train, device), FaultInjector([], group, None))
    meter = Meter(task.data, objective.terms, group, 0)
    sums = validate(objective, batches, 0, job.train.micro_batch_size, meter)
    trained.model.eval()
    row = reduce_metrics([RankMetrics(trained.meta["step"], 0, 1, validation=sums)], resolved.metric_schema())
    if dropped := row["val/samples_dropped"]:
        console.warn(f"{dropped:,} held-out rows have no finite loss, and are left out.")
    results = _results(resolved, TrainedModel(task, trained.model, trained.meta), export, row, device)
    scores.show(results, console)
    if overrides or weights:
        return None
    try:
        _store(results, folder)
    except OSError as error:
        console.warn(f"Cannot store the scores in {folder}: {error}.")
        return None
    return folder


def conclude(resolved: ResolvedJob, folder: Location) -> dict[str, Any] | None:
    """For a policy that has just been trained. Its scores are those of the validation that chose it."""
    task = resolved.build_task()
    if not isinstance(task, PolicyTask) or not task.acts:
        return None
    export = find_export(folder)
    trained = load(str(export))
    row = next((row for row in read_metrics(folder) if row["global_step"] == trained.meta["step"]), {})
    results = _results(resolved, TrainedModel(task, trained.model, trained.meta), export, row, torch.device("cpu"))
    _store(results, folder)
    return results


def _store(results: Mapping[str, Any], folder: Location) -> None:
    (folder / scores.FILE).write_bytes(json.dumps(results, allow_nan=False).encode() + b"\n")


@torch.no_grad()
def _results(
    resolved: ResolvedJob, trained: TrainedModel, export: Location, row: Row, device: torch.device
) -> dict[str, Any]:
    task = trained.task
    results = {"format_version": scores.FORMAT_VERSION, "export": export.name, "step": trained.meta["step"]}
    results |= {"metrics": {key: value for key, value in row.items() if key.startswith("val")}}
    results |= {"embodiments": task.data.embodiments, "chunks": {}, "closed_loop": {}}
    if not isinstance(task, PolicyTask) or not task.acts:
        return results
    for position, (source, member) in enumerate(
        zip(resolved.config.data.sources, resolved.mixture.sources, strict=True)
    ):
        name, robot = member.embodiment, task.data.robots[member.embodiment]
        if (
            task.metrics
            and len(member.validation)
            and name not in results["chunks"]
            and len(results["chunks"]) < _PLOTTED_ROBOTS
        ):
            results["chunks"][name] = _chunks(resolved, position, task, trained, device)
        if source.path.startswith(demo.PREFIX) and (source.state, source.action) == (["observation.state"], ["action"]):
            views = (not source.path.endswith(CAMERA_SUFFIX), bool(robot.cameras), task.settings.history, source.stride)
            results["closed_loop"][name] = run_closed_loop(
                partial(trained.predict, embodiment=name), demo_arm(source.path), *views
            )
    return results


def _chunks(
    resolved: ResolvedJob, source: int, task: PolicyTask, trained: TrainedModel, device: torch.device
) -> dict[str, Any]:
    """Chunks spread over the first held-out episode, in the dimensions that move most."""
    member, horizon = resolved.mixture.sources[source], task.settings.horizon
    starts, first = member.store.episode_starts, int(member.validation.rows(np.zeros(1, int))[0])
    length, span = int(starts[np.searchsorted(starts, first, side="right")] - first), horizon * member.stride
    places = np.arange(0, length, max(span // 2 + 1, math.ceil(length / _PLOTTED_CHUNKS)))
    batch = resolved.mixture.load(
        SampleIndices(np.full(len(places), source), places, keyed_hash(places)), held_out=True
    )
    true, sampled = member.store.arrays["action"][first : first + length], task.act(trained.model, batch, device)
    dimensions = np.sort(
        np.argsort(-np.nan_to_num(true).astype(np.float64).std(0), kind="stable")[:_PLOTTED_DIMENSIONS]
    )
    frames = np.arange(0, length, math.ceil(length / 1000))
    return {
        "episode": int(batch.tags["episode"][0]),
        "dimensions": dimensions.tolist(),
        "frames": frames.tolist(),
        "true": _numbers(true[frames][:, dimensions]),
        "predicted": [
            {
                "frames": (steps := np.arange(place, min(place + span, length), member.stride)).tolist(),
                "actions": _numbers(chunk[: len(steps), dimensions]),
            }
            for place, chunk in zip(places, sampled, strict=True)
        ],
    }


def _numbers(values: np.ndarray) -> list[list[float | None]]:
    return [[float(f"{value:.5g}") if math.isfinite(value) else None for value in row] for row in values.tolist()]
