"""Scores a model and writes `eval.json`, both for `raytrain eval` and at the end of a policy's run."""

import json
from collections.abc import Mapping
from contextlib import closing
from typing import Any, Literal

import torch

from raytrain_app.commands.device import local_device
from raytrain_app.commands.eval_results import build_results, is_policy
from raytrain_app.commands.sim_results import with_closed_loop
from raytrain_app.config.jobfile import JobLike, read_job
from raytrain_app.config.schema import Job, replace_keys
from raytrain_app.core.crashes import CrashFindings
from raytrain_app.core.death_report import reporting_death
from raytrain_app.core.metrics import Incident, RankMetrics
from raytrain_app.core.notes import warnings_of
from raytrain_app.core.spec import DataSpec
from raytrain_app.data.plan import DataShard
from raytrain_app.data.prepare import run_in_process
from raytrain_app.data.robot.statistics import mismatch_warnings
from raytrain_app.data.stream import BatchStream
from raytrain_app.engine.guard import unreadable
from raytrain_app.engine.guard.faults import FaultInjector
from raytrain_app.engine.meter import Meter
from raytrain_app.engine.parallel.group import Group
from raytrain_app.engine.precision import Precision
from raytrain_app.engine.task_runner import TaskRunner
from raytrain_app.engine.validation import validate
from raytrain_app.errors import JobError, format_list
from raytrain_app.export import find_export
from raytrain_app.inference import Trained, load
from raytrain_app.job.resolved import ResolvedJob
from raytrain_app.job.resolver import JobResolver
from raytrain_app.job.sim_checks import check_environments
from raytrain_app.model_state.base.moves import locate_sources
from raytrain_app.model_state.saved import SavedModel, open_saved, read_run_file
from raytrain_app.runfolder.crashes import read_convictions
from raytrain_app.sim.episodes import score_plans
from raytrain_app.sim.results import Score, episode_warnings
from raytrain_app.telemetry import scores
from raytrain_app.telemetry.console import Console
from raytrain_app.telemetry.publisher import read_metrics
from raytrain_app.telemetry.stats import Row, reduce_metrics
from raytrain_app.utils.storage import Location

# These task keys change how a model is sampled, and not the model itself.
_SAMPLING_KEYS = ("task.sampling_steps", "task.temperature")
_OVERRIDABLE_PREFIXES = ("data.", "train.", "evaluate.", "scaling.gpu", "finetune.moved", *_SAMPLING_KEYS)
_MAX_SHOWN_INCIDENTS = 10


def evaluate(
    path: str, overrides: Mapping[str, Any], weights: Literal["ema", "model"] | None, console: Console
) -> Location | None:
    """Scores every held-out row, and shows the scores. Returns the run's folder if they were also stored there."""
    saved = open_saved(Location.of(path))
    export = saved.folder
    job = _read_stored_job(saved, overrides)
    device = local_device(job.scaling)
    exported = load(str(export), weights=weights, device=str(device), moved=job.finetune.moved)
    if saved.base is not None:
        job = replace_keys(
            job, {"task": locate_sources(job.task, saved.base, job.finetune.moved), "finetune.moved": {}}
        )
    job = replace_keys(job, {"task": job.task | exported.task.settings_for_evaluation()})
    resolved = _resolve_for_model(job, DataSpec.model_validate(exported.meta["data"]), console)
    for warning in _warnings(resolved, is_version_1=exported.meta["format_version"] == 1):
        console.warn(warning)
    if _may_move_held_out_rows(job, overrides):
        console.warn(
            "A source that is read in shards holds out other rows than a cached one. If this override changes "
            "`cache`, the scores may include rows that the model was trained on."
        )
    batches = resolved.validation_batches(DataShard())
    plans = resolved.environments()
    for warning in check_environments(resolved):
        console.warn(warning)
    if batches is None and not plans:
        raise JobError("Nothing is held out. Add a source with `split: validation` to data.sources, as an override.")

    # The task is built again, because the overrides may have changed its data or its sampling.
    trained = Trained(resolved.build_task(), exported.model, exported.meta)
    # The run's row numbers mean nothing in other sources.
    has_other_sources = any(key.startswith("data.sources") for key in overrides)
    crashes = CrashFindings() if has_other_sources or not _is_in_own_run(saved) else read_convictions(saved.run_folder)
    # This comes first, because a validation may change a model's buffers.
    sim_scores = score_plans(trained, plans, on_progress=console.info_throttled)
    for warning in episode_warnings(sim_scores, step=trained.meta["step"]):
        console.warn(warning)
    row: Row = {}
    if batches is not None:
        row, incidents = _run_validation(resolved, trained, batches=batches, device=device, crashes=crashes)
        if row["val/samples_dropped"]:
            _warn_of_dropped_rows(int(row["val/samples_dropped"]), incidents, console)
    results = build_results(resolved, trained, export_name=export.name, row=row, device=device, crashes=crashes)
    is_stored = not overrides and not weights and saved.manifest is None
    results = with_closed_loop(results, plans, sim_scores, films=is_stored)
    scores.print_scores(results, console)

    if not is_stored:
        # The stored scores must describe one of the run's exports, on its own data and with its default weights.
        return None
    folder = export.parent
    try:
        _write_results(results, folder)
    except OSError as error:
        console.warn(f"Cannot store the scores in {folder}: {error}.")
        return None
    return folder


def evaluate_finished_run(
    resolved: ResolvedJob, folder: Location, crashes: CrashFindings | None = None, *, sim_scores: Mapping[str, Score]
) -> dict[str, Any] | None:
    """Stores and returns the results of a policy that has just been trained. Returns None for any other task.

    It scores nothing again. The run has logged the open-loop scores at the step of the exported model, and
    `sim_scores` has that model's closed-loop scores.
    """
    task = resolved.build_task()
    if not sim_scores and not is_policy(task):
        return None
    export = find_export(folder)
    exported = load(str(export))
    trained = Trained(task, exported.model, exported.meta)
    row = _logged_row(folder, step=trained.meta["step"])
    crashes = crashes or read_convictions(folder)
    resolved.mixture.watch.findings = crashes
    results = build_results(
        resolved, trained, export_name=export.name, row=row, device=torch.device("cpu"), crashes=crashes
    )
    results = with_closed_loop(results, resolved.environments(), sim_scores, films=True)
    _write_results(results, folder)
    return results


def _read_stored_job(saved: SavedModel, overrides: Mapping[str, Any]) -> Job:
    """Returns the job of the run that the model belongs to, with the overrides, changed to score all its rows."""
    for key in overrides:
        if not key.startswith(_OVERRIDABLE_PREFIXES):
            raise JobError(
                f"{key} cannot change a trained model. "
                f"Override only data, train, evaluate or {format_list(_SAMPLING_KEYS)} keys."
            )
    folder = saved.run_folder
    # The run may have moved since it was trained, and the run that it started from may no longer exist.
    current_paths = {"run.storage": str(folder.parent), "run.name": None, "run.init_from": None}
    stored_job: JobLike
    if _is_in_own_run(saved):
        stored_job = str(folder / "config.yaml")
    elif saved.manifest is not None:
        stored_job = saved.manifest.values["description"]["job"]
        current_paths |= {"run.storage": str(folder), "data.cache": None}
    else:
        raise JobError(
            f"{saved.folder} has no config.yaml beside it to say which data to score. Give the run's folder."
        )
    job = read_job(stored_job, {**current_paths, **overrides})
    if job.task["use"] == "policy":
        # To save time during training, a policy samples actions for only some of the held-out rows.
        job = replace_keys(job, {"task": job.task | {"scored_rows": None}})
    return job


def _may_move_held_out_rows(job: Job, overrides: Mapping[str, Any]) -> bool:
    has_own_source = any(source.split == "validation" for source in job.data.sources)
    return not has_own_source and any(key.startswith("data.sources.") and key.endswith(".cache") for key in overrides)


def _is_in_own_run(saved: SavedModel) -> bool:
    """A checkpoint may have been copied to anywhere, even into another run."""
    if not (saved.run_folder / "config.yaml").is_file():
        return False
    return saved.manifest is None or read_run_file(saved.run_folder).get("id") == saved.manifest.values["run_id"]


def _resolve_for_model(job: Job, trained_spec: DataSpec, console: Console) -> ResolvedJob:
    """Resolves the job with the normalisation that the model was trained with, and checks that its robots match."""
    resolver = JobResolver(job, for_training=False)
    resolver.prepare(run_in_process, console.info_throttled)
    robots = trained_spec.robots
    if not robots:
        return resolver.resolve(trained_spec)

    for source in resolver.job.data.sources:
        if source.embodiment not in robots:
            raise JobError(f"The model does not know {source.embodiment}. Set `embodiment` to: {format_list(robots)}.")
    resolved = resolver.resolve(trained_spec)
    for prepared in resolved.mixture.sources:
        for warning in mismatch_warnings(prepared, robots[prepared.embodiment]):
            console.warn(warning)
    return resolved


def _warnings(resolved: ResolvedJob, is_version_1: bool) -> list[str]:
    """Returns what was noticed in the data. A policy's settings are left out, since scoring has changed some."""
    mixture = resolved.mixture
    notes = [note.about(source.name) for source in mixture.sources for note in source.notes]
    warnings = warnings_of([*notes, *mixture.notes], with_corrections=is_version_1)
    return warnings if mixture.spec.robots else list(dict.fromkeys([*warnings, *resolved.warnings]))


def _run_validation(
    resolved: ResolvedJob, trained: Trained, batches: BatchStream, device: torch.device, crashes: CrashFindings
) -> tuple[Row, list[Incident]]:
    """Runs the training loop's validation as a single rank, and returns its row of metrics and its incidents."""
    train_config = resolved.config.train
    group = Group()
    precision = Precision(train_config, device)
    fault_injector = FaultInjector(faults=[], group=group, folder=None)
    runner = TaskRunner(trained.task, trained.model, device=device, precision=precision, fault_injector=fault_injector)
    meter = Meter(trained.task.data, runner.terms, group=group, warmup_steps=0)
    # The step matters only for fault injection, which is not used here.
    step = 0
    with reporting_death(trained.task.data.sources) as breadcrumb, closing(runner.crashes):
        runner.crashes.start(crashes, breadcrumb)
        runner.crashes.share_with(resolved.mixture.watch)
        sums, events = validate(runner, batches, step, train_config.micro_batch_size, meter=meter)
    for batch_events in events:
        meter.record_events(step, batch_events)
    # Validation ends by calling `train()` and restoring the flags, but in some layers that call has other effects.
    trained.model.eval()
    metrics = RankMetrics(step=trained.meta["step"], rank=0, world_size=1, validation=sums)
    return reduce_metrics([metrics], resolved.metric_schema()), meter.incidents


def _warn_of_dropped_rows(count: int, incidents: list[Incident], console: Console) -> None:
    """Says how many rows were left out, and names the first of them."""
    drops = [incident for incident in incidents if incident.action == "dropped"]
    kinds = {incident.kind for incident in drops}
    causes = ["cannot be read"] if unreadable.KIND in kinds else []
    if kinds - {unreadable.KIND}:
        causes.append("have no finite loss")
    if "crash" in kinds:
        causes.append("end their process")
    console.warn(f"{count:,} held-out rows {' or '.join(causes)}, and are left out.")
    for incident in drops[:_MAX_SHOWN_INCIDENTS]:
        detail = f" ({incident.detail})" if incident.detail else ""
        console.warn(f"{incident.kind}: {incident.describe_samples()}{detail}")


def _logged_row(folder: Location, step: int) -> Row:
    """Returns the run's row of metrics for the step, or an empty row if it has none."""
    for row in read_metrics(folder):
        if row["global_step"] == step:
            return row
    return {}


def _write_results(results: Mapping[str, Any], folder: Location) -> None:
    text = json.dumps(results, allow_nan=False) + "\n"
    (folder / scores.FILE).write_bytes(text.encode())
