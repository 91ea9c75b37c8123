"""The driver: from a job to a finished run's folder."""

import os
import shlex
import sys
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError

from raytrain_app.commands import evaluation
from raytrain_app.commands.reporting import write_report
from raytrain_app.config import live
from raytrain_app.config.fingerprint import Fingerprint
from raytrain_app.config.jobfile import JobLike, read_job
from raytrain_app.config.references import search_path
from raytrain_app.config.schema import Job, replace_keys
from raytrain_app.data.prepare import run_in_process
from raytrain_app.errors import Interrupted, JobError, RunFailed
from raytrain_app.job.resolved import ResolvedJob
from raytrain_app.job.resolver import JobResolver, run_name
from raytrain_app.runfolder.lock import lock_folder
from raytrain_app.runfolder.mirror import BackgroundUpload, LocalMirror, open_mirror
from raytrain_app.runfolder.record import RunRecord
from raytrain_app.runtime.cluster import connection
from raytrain_app.runtime.cluster.demand import Demand, joined_demand, local_demand
from raytrain_app.runtime.driver.fit import train_environment
from raytrain_app.runtime.driver.process import SignalState, logging_to
from raytrain_app.runtime.driver.supervisor import Supervisor, show
from raytrain_app.runtime.monitor.actor import FILES, start_monitor
from raytrain_app.runtime.worker.ingest import run_with_ray_data
from raytrain_app.runtime.worker.train_fn import WorkerArgs, pack_objects
from raytrain_app.telemetry import scores
from raytrain_app.telemetry.console import Console
from raytrain_app.telemetry.progress import Progress
from raytrain_app.telemetry.wandb_sink import WandbRun
from raytrain_app.utils import submission
from raytrain_app.utils.storage import Location

LOG = "log.txt"
# Less than this is read here, before any cluster starts, in less time than Ray Data takes to start.
SMALL_BYTES = 64 << 20
_SEND_LOG_EVERY_S = 30.0


@dataclass(frozen=True)
class Result:
    path: Path | str  # the run's folder; text if it is a URI
    summary: dict[str, Any]


@dataclass(frozen=True)
class Setting:
    """What a sweep decides for its trials."""

    signals: SignalState = field(default_factory=SignalState)
    own_cluster: bool = False  # whether the sweep started it, on this machine
    parts: int = 1  # runs that share it
    watch: Callable[[Path, ResolvedJob], None] = lambda folder, resolved: None  # told where its files will grow


def train(job: JobLike, overrides: Mapping[str, Any] | None = None) -> Result:
    """Trains a job file or a dict, or resumes it. Raises JobError, RunFailed or KeyboardInterrupt.

    A dict or the overrides may hold Python objects where a file would name them.
    """
    objects: dict[str, Any] = {}
    parsed = read_job(live.replace_objects(job, objects), live.replace_objects(overrides, objects))
    with live.registered(objects):
        return launch(parsed)


def launch(job: Job, setting: Setting | None = None) -> Result:
    setting = setting or Setting()
    console, signals = Console(sys.stdout), setting.signals
    with ExitStack() as stack:
        stack.enter_context(signals.handled())
        address = connection.find_cluster()
        local = local_demand(job.scaling, setting.parts) if setting.own_cluster or not address else None
        name = run_name(job)
        resolver = JobResolver(replace_keys(job, {"run.name": name}))
        folder = Location.of(resolver.job.run.storage) / name
        if small := resolver.bytes_to_read < SMALL_BYTES:
            resolver.prepare(run_in_process, console.info_throttled)
        try:
            evicted = stack.enter_context(lock_folder(folder))
            record = RunRecord(folder)
            mirror = stack.enter_context(open_mirror(folder))
            mirror.download([LOG, *FILES])
        except OSError as error:
            raise JobError(f"Cannot use {folder}: {error}. Set run.storage to a place you can write to.") from None

        log, finished = BackgroundUpload(mirror, [LOG], lambda error: None), False
        logged = (mirror.local / LOG).stat().st_size if (mirror.local / LOG).exists() else 0

        def connect() -> Demand:
            console.info(f"Run {name}: " + (f"joining Ray at {address}." if address else "starting a local Ray."))
            # Reading the data may take a cluster, only to find the run finished. Then its log is left as it was.
            stack.callback(lambda: os.truncate(mirror.local / LOG, logged) if finished else log.finish())
            stack.enter_context(logging_to(mirror.local / LOG, console))
            stack.enter_context(connection.connected(address, local.most * local.cpus if local else 0))
            stack.enter_context(signals.handled())  # Ray has installed its own
            return local or joined_demand(job.scaling, console.warn, setting.parts)

        demand = None if small else connect()
        if not small:
            console.info("Preparing the data.")
            resolver.prepare(run_with_ray_data, console.info_throttled)
        resolved = resolver.resolve(record.resumed_data(resolver.identity()))
        if finished := record.is_finished(resolved.stored_config, resolved.config.train.steps):
            console.info(
                f"{folder} has already finished {record.summary['steps']:,} steps. Raise train.steps to go on."
            )
        else:
            for line in resolved.describe_sources():
                console.info(line)
            for warning in resolved.mixture.warnings:
                console.warn(warning)
            demand = demand or connect()
            stack.enter_context(connection.environment(train_environment(demand)))
            setting.watch(mirror.local, resolved)
            _Driver(resolved, record, mirror, log, console, signals, evicted).run(demand, resolver.identity())
    return Result(Path(folder.path) if folder.is_local else str(folder), record.summary)


class _Driver:
    """One driver's part of a run, from its first worker to its summary."""

    def __init__(
        self,
        resolved: ResolvedJob,
        record: RunRecord,
        mirror: LocalMirror,
        log: BackgroundUpload,
        console: Console,
        signals: SignalState,
        evicted: threading.Event,
    ) -> None:
        self._assembly, self._record, self._mirror = resolved, record, mirror
        self._console, self._signals, self._evicted = console, signals, evicted
        self._stop_told = False
        self._earlier_attempt = ""
        self._log_sent_at = time.monotonic()
        self._closing_s = 120.0
        self._log = log

    def run(self, demand: Demand, identity: Fingerprint) -> None:
        resolved, record, folder = self._assembly, self._record, self._mirror.folder
        job, data = resolved.stored_config, resolved.mixture.spec
        objects = pack_objects(job)
        progress = Progress.load(self._mirror.local)
        progress.failures, self._earlier_attempt = 0, progress.attempt
        if not record.crashed:  # the time since a deliberate stop is not lost time
            progress.heard_at = None
        try:
            record.start(job, identity, data)
            progress.save(self._mirror.local)
        except OSError as error:
            raise JobError(f"Cannot write to {folder}: {error}. Free some space, or change run.storage.") from None
        epochs = resolved.config.train.steps * job.train.batch_size / resolved.training_rows
        wandb = WandbRun.of(job, record.id, epochs)
        self._closing_s += wandb.finish_s
        actor = start_monitor(self._mirror, resolved.metric_schema(), wandb, job.ofu)
        if record.crashed:
            actor.lost.remote(None, "the driver died", False)
        brief = WorkerArgs(
            resolved, folder, record.id, actor, search_path(), objects, demand.cpus, preemptible=not demand.local
        )
        self._signals.patient = True
        try:
            Supervisor(brief, demand, self._console, self._stopping, progress.attempt).run()
        except BaseException as error:
            if not self._evicted.is_set():
                stopped = self._signals.count and not isinstance(error, JobError | RunFailed)
                self._end(actor, "interrupted" if stopped else "failed", None if stopped else error)
            raise
        else:
            self._end(actor, "finished", None)
        finally:
            ray.kill(actor)

    def _stopping(self) -> bool:
        submission.reenter_folder()
        if self._evicted.is_set():
            raise RunFailed(f"Another run has taken over {self._mirror.folder}, so this one has stopped.")
        if time.monotonic() - self._log_sent_at > _SEND_LOG_EVERY_S:
            self._log_sent_at = time.monotonic()
            self._log.start(None)
        if self._signals.count > 1:
            raise Interrupted
        if self._signals.count and not self._stop_told:
            # `ray job stop` kills the driver 3 s from now, so what must be said is said first.
            self._stop_told = True
            config = shlex.quote(str(self._mirror.folder / "config.yaml"))
            again = f"submit it again with run.name={shlex.quote(self._mirror.folder.name)}"
            how = again if submission.is_submitted() else f"raytrain train {config}"
            self._console.info(f"Saving a checkpoint and stopping. To continue: {how}", "bold")
            with suppress(OSError):
                self._record.end(Progress.load(self._mirror.local).summary("interrupted"))
        return self._stop_told

    def _end(self, actor: Any, status: str, error: BaseException | None) -> None:
        console, url = self._console, None
        try:
            progress, last, url = ray.get(actor.close.remote(status), timeout=self._closing_s)
            show(last, console)
            console.progress(progress.latest, self._assembly.config.train.steps)
        except RayError:
            progress = Progress.load(self._mirror.local)
        summary = progress.summary(status) | ({"error": str(error)} if error else {})
        try:
            if isinstance(error, JobError) and progress.attempt == self._earlier_attempt and self._record.undo():
                return  # the job was refused, and the folder's run is as it was
            self._record.end(summary)
        except OSError as failure:
            console.warn(f"Cannot write summary.json: {failure}.")
        console.print_summary(progress, summary)
        if status == "finished":
            self._score()
        try:
            console.info(f"Report: {write_report(self._mirror)}")
        except Exception as failure:
            console.warn(f"Cannot write the report: {type(failure).__name__}: {failure}")
        if error:
            console.log(f"Error: {error}")
        if url:
            console.info(f"wandb: {url}")
        console.info(f"Run folder: {self._mirror.folder}", "bold")

    def _score(self) -> None:
        try:
            if results := evaluation.conclude(self._assembly, self._mirror.folder):
                scores.show(results, self._console)
        except Exception as failure:
            self._console.warn(f"Cannot try the model here: {type(failure).__name__}: {failure}. Run `raytrain eval`.")
