"""Starts the monitor actor, and brings its messages and its progress to the console, and its rows to TensorBoard."""

from contextlib import suppress
from functools import partial
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from raytrain_app.job.resolved import ResolvedJob
from raytrain_app.runfolder.mirror import LocalMirror
from raytrain_app.runtime.monitor.actor import ConsoleUpdate, FinalState, start_monitor
from raytrain_app.telemetry.console import Console
from raytrain_app.telemetry.progress import Progress
from raytrain_app.telemetry.tensorboard_sink import TensorBoardSink
from raytrain_app.telemetry.wandb_sink import WandbRun
from raytrain_app.utils.outage import Outage

_UPDATE_TIMEOUT_S = 0.25
# The monitor gets this long to write its last files, besides the time that wandb gets for its uploads.
_FINISH_TIMEOUT_S = 120.0


class MonitorHandle:
    def __init__(self, job: ResolvedJob, mirror: LocalMirror, run_id: str, console: Console) -> None:
        train = job.config.train
        epochs = train.steps * train.batch_size / job.training_rows
        wandb = WandbRun.from_job(job.stored_config, run_id, epochs)
        self.actor = start_monitor(
            mirror,
            job.metric_schema(),
            wandb,
            job.config.ofu,
            storage_timeout_s=job.config.run.storage_timeout_s,
            keeps_news=bool(job.config.ray_callbacks),
        )
        self._tensorboard: TensorBoardSink | None = None
        if job.config.tensorboard:
            # It runs here and not in the monitor, because tensorboardX imports torch.
            warn = partial(self.actor.warn_once.remote, "tensorboard")
            self._tensorboard = TensorBoardSink(mirror.local, mirror.folder, warn)
            self._tensorboard.start()
        # This is the newest that the monitor has sent.
        self.last_update: ConsoleUpdate | None = None
        self._mirror = mirror
        self._console = console
        self._total_steps = train.steps
        self._finish_timeout_s = _FINISH_TIMEOUT_S + wandb.finish_timeout_s
        self._pending_update: Any = None

    def update_console(self, running_attempt_id: str | None) -> None:
        """Shows the monitor's new messages, and the progress of the attempt that is training, if there is one."""
        # An update takes its messages out of the monitor. There is only ever one call under way, and it is never
        # abandoned, so no message is lost while the monitor is slow or being replaced.
        if self._pending_update is None:
            self._pending_update = self.actor.console_update.remote()
        update = self._receive_update()
        if update is not None and update.attempt_id == running_attempt_id and not update.is_stale:
            self._console.show_progress(update.latest, self._total_steps)

    def current_outage(self) -> Outage | None:
        """Asks the monitor whether the storage is failing, and shows its new messages."""
        self._receive_update()
        self.update_console(running_attempt_id=None)
        return self.last_update.outage if self.last_update else None

    def write_metrics(self) -> None:
        """Has the monitor write the rows that it holds. Raises OSError if it cannot, and nothing if it is dead."""
        try:
            ray.get(self.actor.write_remaining_metrics.remote(), timeout=_FINISH_TIMEOUT_S)
        except RayTaskError as error:
            if isinstance(error.cause, OSError):
                raise error.cause from None
        except RayError:
            return

    def finish(self, status: str) -> FinalState:
        """Has the monitor write everything that is left. If it does not answer, its last saved state is returned."""
        if self._tensorboard is not None:
            self._tensorboard.finish()
        try:
            final_state = ray.get(self.actor.close.remote(status), timeout=self._finish_timeout_s)
        except RayError:
            return FinalState(Progress.load(self._mirror.local), messages=[], wandb_url=None)
        self._receive_update()
        self._console.show_messages(final_state.messages)
        if status == "finished":
            # The last row of any other run may be older than a step that the console has already named.
            self._console.show_progress(final_state.progress.latest, self._total_steps)
        return final_state

    def close(self) -> None:
        if self._tensorboard is not None:
            self._tensorboard.abandon()
        ray.kill(self.actor)

    def _receive_update(self) -> ConsoleUpdate | None:
        call = self._pending_update
        if call is None:
            return None
        ready, _ = ray.wait([call], timeout=_UPDATE_TIMEOUT_S)
        if ready:
            self._pending_update = None
            with suppress(RayError):
                update = ray.get(call)
                self.last_update = update
                self._console.show_messages(update.messages)
                return update
        return None
