"""The end of a run: stores its metrics, its summary, its scores and its report, and tells the user how it ended."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from raytrain_app.commands import evaluation
from raytrain_app.commands.reporting import write_report
from raytrain_app.errors import Interrupted, JobError
from raytrain_app.job.resolved import ResolvedJob
from raytrain_app.redaction import redact
from raytrain_app.runfolder.mirror import LocalMirror
from raytrain_app.runfolder.record import RunRecord
from raytrain_app.runtime.driver.monitor_handle import MonitorHandle
from raytrain_app.runtime.driver.signals import SignalState
from raytrain_app.runtime.driver.storage_wait import GaveUp, StorageWait
from raytrain_app.runtime.monitor.actor import MONITOR_FILES, FinalState
from raytrain_app.sim.results import Score
from raytrain_app.telemetry import scores
from raytrain_app.telemetry.console import Console
from raytrain_app.utils.outage import timeout_error


@dataclass
class RunEnding:
    """Each write waits for storage. A run counts as finished only if its metrics and its summary are stored."""

    job: ResolvedJob
    record: RunRecord
    mirror: LocalMirror
    monitor: MonitorHandle
    storage: StorageWait
    console: Console
    signals: SignalState
    # The last attempt of an earlier driver, if the run is being resumed.
    earlier_attempt_id: str
    # These are the closed-loop scores of the exported model, by environment.
    sim_scores: dict[str, Score] = field(default_factory=dict)

    def finish(self, status: str, error: BaseException | None = None) -> None:
        """Raises RunFailed or Interrupted if the status is `finished` and the run cannot be stored whole."""
        console = self.console
        self.storage.continue_outage(self.monitor.current_outage())
        failure = self._try_to_store("the metrics", self.monitor.write_metrics)
        final_state = self.monitor.finish("failed" if failure and status == "finished" else status)
        self.record.free_reserve()
        failure = failure or self._try_to_store("the metrics", lambda: self._store_metrics(final_state))

        no_attempt_started = final_state.progress.attempt == self.earlier_attempt_id
        if isinstance(error, JobError) and no_attempt_started:
            with suppress(GaveUp):
                if self.storage.store("run.json", self.record.undo_start):
                    # The workers refused the job, and the folder is again as the earlier run left it.
                    return

        is_whole = status == "finished" and not failure
        if is_whole:
            summary = _summarise(final_state, status, error=None)
            failure = self._try_to_store_summary(summary)
            is_whole = not failure
        own_error: BaseException | None = None
        if failure and status == "finished":
            if self.signals.abort_requested:
                status = "interrupted"
                own_error = Interrupted()
            else:
                status = "failed"
                own_error = error = timeout_error(failure, self.job.config.run.storage_timeout_s)
        has_summary = is_whole
        if not is_whole:
            summary = _summarise(final_state, status, error)
            has_summary = self._store_last_summary(summary)

        console.print_summary(final_state.progress, summary)
        if is_whole:
            self._score_model(summary)
        console.print_warning_count(len(summary["warnings"]))
        if has_summary:
            self._write_report()
        if error:
            console.log(f"Error: {error}")
        if final_state.wandb_url:
            console.info(f"wandb: {final_state.wandb_url}")
        console.info(f"Run folder: {self.mirror.folder}", "bold")
        if own_error:
            raise own_error

    def _try_to_store(self, what: str, write: Callable[[], object]) -> str | None:
        """Returns the cause if the storage has not come back in time."""
        try:
            self.storage.store(f"{what} in {self.mirror.folder}", write)
        except GaveUp as error:
            return str(error)
        return None

    def _try_to_store_summary(self, summary: dict[str, Any]) -> str | None:
        return self._try_to_store("summary.json", lambda: self.record.write_summary(self.record.reconcile(summary)))

    def _store_metrics(self, final_state: FinalState) -> None:
        """Does what the monitor could not do before it closed."""
        if not final_state.is_stored:
            final_state.progress.save(self.mirror.local)
            self.mirror.upload([*MONITOR_FILES, "wandb"])

    def _store_last_summary(self, summary: dict[str, Any]) -> bool:
        """Stores the summary of a run that has not finished, or else keeps it on this machine."""
        failure = self._try_to_store_summary(summary)
        if failure:
            local_copy = self.record.note_missing_summary(summary, failure)
            self.console.warn(f"{failure}. It is kept in {local_copy}." if local_copy else f"{failure}.")
        return not failure

    def _score_model(self, summary: dict[str, Any]) -> None:
        """Scores a policy. If that fails, a warning is added to `summary`, which is then written again."""
        for is_last_try in (False, True):
            try:
                results = evaluation.evaluate_finished_run(self.job, self.mirror.folder, sim_scores=self.sim_scores)
                if results:
                    scores.print_scores(results, self.console)
                return
            except Exception as error:
                warning = f"Cannot try the model here: {type(error).__name__}: {error}. Run `raytrain eval`."
            # The error may have many forms. If the storage is its cause, this write waits until that is back.
            failures_before = self.storage.failure_count
            failure = self._try_to_store("the scores", lambda: self.record.write_summary(summary))
            if is_last_try or failure or self.storage.failure_count == failures_before:
                break
        self.console.warn(warning)
        summary["warnings"].append(redact(warning))
        self._try_to_store("summary.json", lambda: self.record.write_summary(summary))

    def _write_report(self) -> None:
        try:
            report = self.storage.store("the report", lambda: write_report(self.mirror))
            self.console.info(f"Report: {report}")
        except GaveUp as error:
            self.console.warn(f"{error}. Run `raytrain report` when the storage is back.")
        except Exception as error:
            self.console.warn(f"Cannot write the report: {type(error).__name__}: {error}")


def _summarise(final_state: FinalState, status: str, error: BaseException | None) -> dict[str, Any]:
    summary = final_state.progress.summary(status)
    # Only this process knows the secrets that are in the job itself.
    summary["warnings"] = [redact(warning) for warning in summary["warnings"]]
    if error:
        summary["error"] = str(error)
    return summary
