"""One driver's part of a run, from starting its actors to writing its summary and its report."""

import shlex
import threading
import time
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any

from raytrain_app.commands import evaluation
from raytrain_app.commands.reporting import write_report
from raytrain_app.config.fingerprint import Fingerprint
from raytrain_app.config.references import search_path
from raytrain_app.core.notes import warnings_of
from raytrain_app.errors import Interrupted, JobError, RunFailed
from raytrain_app.job.resolved import ResolvedJob
from raytrain_app.redaction import redact
from raytrain_app.runfolder.mirror import BackgroundUpload, LocalMirror
from raytrain_app.runfolder.record import RunRecord
from raytrain_app.runtime.cluster.demand import ResourceDemand
from raytrain_app.runtime.control import ControlChannel
from raytrain_app.runtime.driver.monitor_handle import MonitorHandle
from raytrain_app.runtime.driver.signals import SignalState
from raytrain_app.runtime.driver.supervisor import Supervisor
from raytrain_app.runtime.worker.train_fn import WorkerArgs, pack_live_objects
from raytrain_app.telemetry import scores
from raytrain_app.telemetry.console import Console
from raytrain_app.telemetry.progress import FILE as PROGRESS_FILE
from raytrain_app.telemetry.progress import Progress
from raytrain_app.utils import submission
from raytrain_app.utils.storage import Location

_UPLOAD_LOG_EVERY_S = 30.0


@dataclass(frozen=True)
class OpenRunFolder:
    """A run's folder, while this driver holds its lock."""

    location: Location
    record: RunRecord
    mirror: LocalMirror
    log_upload: BackgroundUpload
    lock_lost: threading.Event  # This is set if another run takes the folder over.


class RunDriver:
    def __init__(self, job: ResolvedJob, folder: OpenRunFolder, console: Console, signals: SignalState) -> None:
        self._job = job
        self._folder = folder
        self._console = console
        self._signals = signals
        self._is_stopping = False
        self._log_uploaded_at = time.monotonic()
        # The last attempt of an earlier driver, if the run is being resumed.
        self._earlier_attempt_id = ""

    def run(self, demand: ResourceDemand, identity: Fingerprint) -> None:
        """Returns when the run has finished. Otherwise it raises JobError, RunFailed or Interrupted."""
        record = self._folder.record
        live_objects = pack_live_objects(self._job.config)
        self._record_start(identity)
        with (
            closing(MonitorHandle(self._job, self._folder.mirror, record.id, self._console)) as monitor,
            closing(ControlChannel()) as control,
        ):
            if record.driver_crashed:
                monitor.actor.record_worker_failure.remote(None, "the driver died")
            worker_args = WorkerArgs(
                job=self._job,
                folder=self._folder.location,
                run_id=record.id,
                monitor=monitor.actor,
                control_actor=control.actor,
                search_path=search_path(),
                live_objects=live_objects,
                cpus=demand.cpus_per_worker,
            )
            supervisor = Supervisor(
                worker_args=worker_args,
                demand=demand,
                control=control,
                monitor=monitor,
                console=self._console,
                should_stop=self._should_stop,
            )
            self._signals.defer_interrupts = True
            try:
                supervisor.run()
            except BaseException as error:
                self._finish_after_error(monitor, error)
                raise
            self._finish(monitor, "finished")

    def _record_start(self, identity: Fingerprint) -> None:
        folder = self._folder
        progress = Progress.load(folder.mirror.local)
        self._earlier_attempt_id = progress.attempt
        if not folder.record.driver_crashed:
            # The time since a deliberate stop does not count against goodput.
            progress.last_sent_at = None
        doubts = warnings_of(self._job.notes)
        corrections = [warning for warning in self._job.warnings if warning not in doubts]
        progress.start_job(self._console.warnings, corrections)
        try:
            folder.record.write_start(
                self._job.stored_config, identity, self._job.mixture.spec, self._job.has_corrected_data
            )
            progress.save(folder.mirror.local)
            # `raytrain report` can then show the warnings before the monitor's first upload.
            folder.mirror.upload([PROGRESS_FILE])
        except OSError as error:
            message = f"Cannot write to {folder.location}: {error}. Free some space, or change run.storage."
            raise JobError(message) from None

    def _should_stop(self) -> bool:
        """The supervisor calls this several times a second, so it also does the driver's periodic work."""
        submission.reenter_folder()
        if self._folder.lock_lost.is_set():
            raise RunFailed(f"Another run has taken over {self._folder.location}, so this one has stopped.")
        if time.monotonic() - self._log_uploaded_at > _UPLOAD_LOG_EVERY_S:
            self._log_uploaded_at = time.monotonic()
            self._folder.log_upload.start(None)
        if self._signals.abort_requested:
            raise Interrupted
        if self._signals.stop_requested and not self._is_stopping:
            self._is_stopping = True
            self._announce_stop()
        return self._is_stopping

    def _announce_stop(self) -> None:
        """Says how to continue, and marks the run as interrupted.

        This comes before the checkpoint, because `ray job stop` may kill the driver 3 s after its signal.
        """
        folder = self._folder
        if submission.is_submitted():
            how_to_continue = f"submit it again with run.name={shlex.quote(folder.location.name)}"
        else:
            how_to_continue = f"raytrain train {shlex.quote(str(folder.location / 'config.yaml'))}"
        self._console.info(f"Saving a checkpoint and stopping. To continue: {how_to_continue}", "bold")
        with suppress(OSError):
            folder.record.write_summary(Progress.load(folder.mirror.local).summary("interrupted"))

    def _finish_after_error(self, monitor: MonitorHandle, error: BaseException) -> None:
        if self._folder.lock_lost.is_set():
            # The folder belongs to another run, so nothing more may be written to it.
            return
        if self._signals.stop_requested and not isinstance(error, JobError | RunFailed):
            self._finish(monitor, "interrupted")
        else:
            self._finish(monitor, "failed", error)

    def _finish(self, monitor: MonitorHandle, status: str, error: BaseException | None = None) -> None:
        """Writes summary.json and the report, and tells the user how the run ended."""
        console = self._console
        record = self._folder.record
        final_state = monitor.finish(status)
        summary = final_state.progress.summary(status)
        # Only this process knows the secrets that are in the job itself.
        summary["warnings"] = [redact(warning) for warning in summary["warnings"]]
        if error:
            summary["error"] = str(error)

        no_attempt_started = final_state.progress.attempt == self._earlier_attempt_id
        try:
            if isinstance(error, JobError) and no_attempt_started and record.undo_start():
                # The workers refused the job, and the folder is again as the earlier run left it.
                return
            record.write_summary(summary)
        except OSError as write_error:
            console.warn(f"Cannot write summary.json: {write_error}.")

        console.print_summary(final_state.progress, summary)
        if status == "finished":
            self._score_model(summary)
        console.print_warning_count(len(summary["warnings"]))
        self._write_report()
        if error:
            console.log(f"Error: {error}")
        if final_state.wandb_url:
            console.info(f"wandb: {final_state.wandb_url}")
        console.info(f"Run folder: {self._folder.location}", "bold")

    def _score_model(self, summary: dict[str, Any]) -> None:
        """Scores a policy. If that fails, a warning is added to `summary`, which is then written again."""
        try:
            results = evaluation.evaluate_finished_run(self._job, self._folder.location)
            if results:
                scores.print_scores(results, self._console)
        except Exception as error:
            warning = f"Cannot try the model here: {type(error).__name__}: {error}. Run `raytrain eval`."
            self._console.warn(warning)
            summary["warnings"].append(redact(warning))
            with suppress(OSError):
                self._folder.record.write_summary(summary)

    def _write_report(self) -> None:
        try:
            self._console.info(f"Report: {write_report(self._folder.mirror)}")
        except Exception as error:
            self._console.warn(f"Cannot write the report: {type(error).__name__}: {error}")
