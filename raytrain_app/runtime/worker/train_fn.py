"""The function that `TorchTrainer` runs on every worker."""

import logging
import os
import pickle
import time
import uuid
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import ray
import ray.train
import ray.train.torch
import torch
from ray import cloudpickle
from ray.train.v2._internal.execution.context import logger as report_logger

from raytrain_app.config import live
from raytrain_app.config.references import extend_path
from raytrain_app.config.schema import Job
from raytrain_app.core.batch import Batch
from raytrain_app.core.metrics import Attempt
from raytrain_app.data.plan import DataShard
from raytrain_app.engine.loop import Trainer
from raytrain_app.engine.memory import is_oom
from raytrain_app.engine.parallel.group import Group, RankError
from raytrain_app.engine.trainer_io import TrainerIO
from raytrain_app.errors import JobError, RunFailed
from raytrain_app.job.resolved import ResolvedJob
from raytrain_app.runtime.cluster.nodes import WorkerLocation
from raytrain_app.runtime.worker import ingest
from raytrain_app.runtime.worker.monitor_client import MonitorClient
from raytrain_app.runtime.worker.watchdog import Watchdog
from raytrain_app.telemetry.stats import with_prefix
from raytrain_app.utils import imports
from raytrain_app.utils.storage import Location


@dataclass(frozen=True)
class WorkerArgs:
    """What the driver hands to each worker."""

    resolved: ResolvedJob
    folder: Location
    run_id: str
    monitor: Any
    search_path: list[str]  # the driver's current folder comes first
    objects: bytes  # the job's live objects, which can be rebuilt only once that path is in place
    cpus: int
    preemptible: bool


def pack_objects(job: Job) -> bytes:
    """They travel through Ray's object store, and are never written to the run's folder."""
    try:
        return cloudpickle.dumps({name: live.fetch(name, "task") for name in live.names_in(job.task)})
    except (TypeError, pickle.PicklingError, RuntimeError) as error:
        raise JobError(
            f"An object in `task` cannot be sent to the workers ({error}). Pass a function that builds it."
        ) from None


def work(brief: WorkerArgs) -> bool | RankError:
    """Returns whether the run reached its end. An error that would recur is returned, so that Ray does not retry."""
    with imports.paused_gc():
        import torch._dynamo  # DDP and the optimiser would, more slowly

    context = ray.train.get_context()
    share = DataShard(context.get_world_rank(), context.get_world_size())
    if os.path.isdir(brief.search_path[0]):
        os.chdir(brief.search_path[0])
    extend_path(brief.search_path)
    report_logger.setLevel(logging.WARNING)  # else every report writes a line
    torch.set_num_threads(brief.cpus)
    timeout = brief.resolved.config.scaling.hang_timeout_s

    def alarm(culprit: bool) -> None:
        detail = f"no progress for {timeout:g} s (scaling.hang_timeout_s); log.txt shows where"
        ray.get(brief.monitor.lost.remote(share.rank if culprit else None, detail), timeout=5)

    watchdog = Watchdog(timeout, alarm)
    device = ray.train.torch.get_device()
    gpu = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None
    link = MonitorClient(brief.monitor, WorkerLocation.here(share.rank, gpu), brief.preemptible)
    try:
        result: bool | RankError = _train(brief, share, link, watchdog)
    except (JobError, RunFailed) as error:
        result = RankError.of(error)
    except Exception as error:
        # These come from outside the guard, so the ranks cannot agree on them, yet a restart would meet them again.
        if is_oom(error) or "device-side assert" in str(error):
            ray.get(brief.monitor.fatal.remote(f"Rank {share.rank} failed:\n{RankError.of(error).text}"), timeout=30)
            time.sleep(5)  # for the driver to end the run before Ray Train retries it
        raise
    finally:
        watchdog.close()
    link.close()
    return result


def _train(brief: WorkerArgs, share: DataShard, link: MonitorClient, watchdog: Watchdog) -> bool:
    resolved, device = brief.resolved, ray.train.torch.get_device()
    if device.type == "cuda":
        torch.cuda.set_device(device)
    with Group().sync_errors("while starting"):
        stores = (("data.cache", member.store.location) for member in resolved.mixture.sources)
        for key, location in (("run.storage", brief.folder / "run.json"), *stores):
            if not location.exists():
                raise JobError(
                    f"A worker's node cannot see {location}. Set {key} to a folder that every node mounts, "
                    "or to an address such as s3://BUCKET/FOLDER."
                )
        live.REGISTRY.update(cloudpickle.loads(brief.objects))
        try:
            task = resolved.build_task()
            task.model_factory()
        except JobError as error:
            raise JobError(
                f"On a worker's node, {error} `ray job submit --working-dir .` sends this folder to every node."
            ) from None
    tasks = min(4, brief.cpus)
    validation: Callable[[], Iterable[Batch]] | None = None
    if stream := resolved.validation_batches(share):
        again = ingest.repeatable(stream, tasks)
        validation = lambda: watchdog.beating(again())  # noqa: E731
    host = TrainerIO(
        batches=lambda step: watchdog.beating(ingest.batches(resolved.training_batches(share, step), tasks)),
        validation=validation,
        send_metrics=link.send_metrics,
        folder=brief.folder,
        run_id=brief.run_id,
        poll_signals=link.poll_signals,
        flush_metrics=link.flush_metrics,
        on_checkpoint=link.on_checkpoint,
    )
    trainer = Trainer(task, resolved.config, device, host)
    link.start(trainer.group.all_gather_object(_attempt(trainer, device) if share.rank == 0 else None)[0])  # type: ignore[arg-type]
    return trainer.run()


def _attempt(trainer: Trainer, device: torch.device) -> Attempt:
    world_size, parameters = trainer.group.size, sum(parameter.numel() for parameter in trainer.state.parameters)
    kind = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    workers = f"{world_size} {kind} worker{'s' * (world_size > 1)}"
    text = f"Training {parameters:,} parameters in {trainer.precision.name} on {workers}. {trainer.origin}".rstrip()
    facts = {"model": type(trainer.state.model).__name__, "params": parameters, "precision": trainer.precision.name}
    return Attempt(
        uuid.uuid4().hex,
        trainer.state.step,
        world_size,
        sum(with_prefix("seconds/", trainer.meter.counts).values()),
        text,
        facts,
    )
