"""The training function that `TorchTrainer` runs on every worker."""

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

from raytrain_app.config import live
from raytrain_app.config.references import extend_sys_path
from raytrain_app.config.schema import Job
from raytrain_app.core.batch import Batch
from raytrain_app.core.contract import Task
from raytrain_app.core.metrics import Attempt
from raytrain_app.data.plan import DataShard
from raytrain_app.engine.loop import Trainer
from raytrain_app.engine.memory import is_oom
from raytrain_app.engine.parallel.group import Group, RankError
from raytrain_app.engine.trainer_io import Signals, TrainerIO
from raytrain_app.errors import JobError, RunFailed
from raytrain_app.job.resolved import ResolvedJob
from raytrain_app.runtime import ray_compat
from raytrain_app.runtime.cluster.nodes import WorkerLocation
from raytrain_app.runtime.control import FatalError, StopRequest, WorkersFailed
from raytrain_app.runtime.worker import ingest
from raytrain_app.runtime.worker.monitor_client import MonitorClient
from raytrain_app.runtime.worker.reporter import RayTrainReporter
from raytrain_app.runtime.worker.watchdog import Watchdog
from raytrain_app.telemetry.stats import with_prefix
from raytrain_app.utils import imports
from raytrain_app.utils.storage import Location
from raytrain_app.utils.user_code import parse_frames, summarise_traceback

logger = logging.getLogger(__name__)

_MAX_LOADING_TASKS = 4
_HANG_POST_TIMEOUT_S = 5
_FATAL_POST_TIMEOUT_S = 30
# After a fatal error, a worker waits this long so that the driver can end the run before Ray Train retries it.
_FATAL_GRACE_S = 5


@dataclass(frozen=True)
class WorkerArgs:
    """What the driver sends to each worker."""

    job: ResolvedJob
    folder: Location
    run_id: str
    monitor: Any
    control_actor: Any
    # The folders from which the job's references are imported. The driver's current folder comes first.
    search_path: list[str]
    # The job's Python objects. They stay pickled until the search path is in place, since unpickling imports them.
    live_objects: bytes
    cpus: int
    is_preemptible: bool


def pack_live_objects(job: Job) -> bytes:
    """Pickles the Python objects in the job's `task`. They travel through Ray, and never reach the run's folder."""
    try:
        return cloudpickle.dumps({name: live.get_object(name, "task") for name in live.names_in(job.task)})
    except (TypeError, pickle.PicklingError, RuntimeError) as error:
        raise JobError(
            f"An object in `task` cannot be sent to the workers ({error}). Pass a function that builds it."
        ) from None


def train_fn(args: WorkerArgs) -> bool | RankError:
    """Returns True if the run reached its last step, and False if it saved and stopped on request.

    Ray Train restarts the workers after any exception. An error that would happen again is therefore returned.
    """
    _set_up_process(args)
    return _Worker(args).run()


def _set_up_process(args: WorkerArgs) -> None:
    with imports.paused_gc():
        # DDP and the optimiser import this on first use. Importing it here, with the collector paused, is faster.
        import torch._dynamo

    driver_folder = args.search_path[0]
    if os.path.isdir(driver_folder):
        os.chdir(driver_folder)
    extend_sys_path(args.search_path)
    ray_compat.silence_report_log()
    torch.set_num_threads(args.cpus)


class _Worker:
    """One rank's part of one attempt."""

    def __init__(self, args: WorkerArgs) -> None:
        context = ray.train.get_context()
        self._args = args
        self._shard = DataShard(context.get_world_rank(), context.get_world_size())
        self._loading_tasks = min(_MAX_LOADING_TASKS, args.cpus)
        self._watchdog = Watchdog(args.job.config.scaling.hang_timeout_s, self._on_hang)
        self._device = ray.train.torch.get_device()
        location = WorkerLocation.of_this_process(self._shard.rank, _gpu_uuid(self._device))
        self._monitor = MonitorClient(args.monitor, location)
        self._reporter = RayTrainReporter(
            self._monitor, args.control_actor, rank=self._shard.rank, watch_preemption=args.is_preemptible
        )
        # Only rank 0 listens for a stop request. The guarded step passes it on to the other ranks.
        self._stop_request: StopRequest | None = None

    def run(self) -> bool | RankError:
        result: bool | RankError
        try:
            result = self._train()
        except (JobError, RunFailed) as error:
            result = RankError.from_exception(error)
        except Exception as error:
            if is_oom(error) or "device-side assert" in str(error):
                self._post_fatal_error(error)
            raise
        finally:
            self._watchdog.close()
        self._reporter.close()
        self._monitor.close()
        return result

    def _train(self) -> bool:
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
        with Group().sync_errors("while starting"):
            self._check_storage()
            task = self._build_task()
        io = TrainerIO(
            batches=self._training_batches,
            validation=self._validation_loader(),
            send_metrics=self._monitor.send_metrics,
            folder=self._args.folder,
            run_id=self._args.run_id,
            resumes_version_1=self._args.job.resumes_version_1,
            has_corrected_data=self._args.job.has_corrected_data,
            poll_signals=self._poll_signals,
            flush_metrics=self._monitor.flush_metrics,
            on_checkpoint=self._reporter.on_checkpoint,
        )
        trainer = Trainer(task, self._args.job.config, self._device, io)

        # Every rank takes rank 0's description of the attempt, so that they all use the same id.
        attempt = trainer.group.all_gather_object(_describe_attempt(trainer, self._device))[0]
        if self._shard.rank == 0:
            self._stop_request = StopRequest(self._args.control_actor, attempt.id)
        self._monitor.start(attempt)
        self._reporter.start()
        try:
            return trainer.run()
        except RunFailed as error:
            if trainer.state.step > 1 or not parse_frames(str(error)):
                raise
            # A model that fails on its very first batch does not fit the job, and one frame shows where.
            logger.error("%s", error)
            heading, _, _ = str(error).partition("\n")
            raise RunFailed(
                f"{heading} {summarise_traceback(str(error))}\nCheck task.model against the data. log.txt has the rest."
            ) from None

    def _check_storage(self) -> None:
        """A path that the driver can see may not be mounted on this node."""
        locations = [("run.storage", self._args.folder / "run.json")]
        locations += [("data.cache", source.store.location) for source in self._args.job.mixture.sources]
        for key, location in locations:
            if not location.exists():
                raise JobError(
                    f"A worker's node cannot see {location}. Set {key} to a folder that every node mounts, "
                    "or to an address such as s3://BUCKET/FOLDER."
                )

    def _build_task(self) -> Task:
        live.REGISTRY.update(cloudpickle.loads(self._args.live_objects))
        try:
            task = self._args.job.build_task()
            task.model_factory()
        except JobError as error:
            raise JobError(
                f"On a worker's node, {error} `ray job submit --working-dir .` sends this folder to every node."
            ) from None
        return task

    def _training_batches(self, steps_taken: int) -> Iterable[Batch]:
        stream = self._args.job.training_batches(self._shard, steps_taken)
        return self._watchdog.track(ingest.batches(stream, self._loading_tasks))

    def _validation_loader(self) -> Callable[[], Iterable[Batch]] | None:
        stream = self._args.job.validation_batches(self._shard)
        if stream is None:
            return None
        load_batches = ingest.validation_loader(stream, self._loading_tasks)
        return lambda: self._watchdog.track(load_batches())

    def _poll_signals(self) -> Signals:
        should_stop = self._stop_request is not None and self._stop_request.is_set()
        return Signals(save=self._reporter.take_save_request(), stop=should_stop)

    def _on_hang(self, is_culprit: bool) -> None:
        timeout_s = self._args.job.config.scaling.hang_timeout_s
        failure = WorkersFailed(
            rank=self._shard.rank if is_culprit else None,
            detail=f"no progress for {timeout_s:g} s (scaling.hang_timeout_s); log.txt shows where",
        )
        ray.get(self._args.control_actor.post.remote(failure), timeout=_HANG_POST_TIMEOUT_S)

    def _post_fatal_error(self, error: Exception) -> None:
        """Ends the run for an error that a restart would meet again.

        The error came from outside the guarded step, so the other ranks cannot be told to return it too.
        """
        fatal_error = FatalError(f"Rank {self._shard.rank} failed:\n{RankError.from_exception(error).text}")
        ray.get(self._args.control_actor.post.remote(fatal_error), timeout=_FATAL_POST_TIMEOUT_S)
        time.sleep(_FATAL_GRACE_S)


def _gpu_uuid(device: torch.device) -> str | None:
    if device.type != "cuda":
        return None
    return str(torch.cuda.get_device_properties(device).uuid)


def _describe_attempt(trainer: Trainer, device: torch.device) -> Attempt:
    world_size = trainer.group.world_size
    parameter_count = sum(parameter.numel() for parameter in trainer.state.parameters)
    precision = trainer.precision.name
    device_name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    noun = "workers" if world_size > 1 else "worker"
    description = f"Training {parameter_count:,} parameters in {precision} on {world_size} {device_name} {noun}."
    return Attempt(
        id=uuid.uuid4().hex,
        step=trainer.state.step,
        world_size=world_size,
        seconds=sum(with_prefix("seconds/", trainer.meter.counts).values()),
        description=f"{description} {trainer.start_message}".rstrip(),
        model_info={"model": type(trainer.state.model).__name__, "params": parameter_count, "precision": precision},
    )
