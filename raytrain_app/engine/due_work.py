"""The work between one step and the next: examining the model, validating, exporting, sending metrics and saving."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial, reduce
from operator import add

from raytrain_app.config.resolved import ResolvedConfig
from raytrain_app.core.metrics import RankMetrics
from raytrain_app.engine.checkpoint.saver import Saver
from raytrain_app.engine.due import Due
from raytrain_app.engine.exporting import make_export
from raytrain_app.engine.flops import FlopsEstimator
from raytrain_app.engine.health import NOT_FINITE, Health
from raytrain_app.engine.meter import Meter
from raytrain_app.engine.parallel.group import Group
from raytrain_app.engine.parallel.replica import Replica
from raytrain_app.engine.state import TrainState
from raytrain_app.engine.trainer_io import TrainerIO
from raytrain_app.engine.validation import validate
from raytrain_app.errors import Diverged

_SAVE_WAIT_BEFORE_SUSPECTS_S = 60.0


class DueWork:
    """Sets the flags of `Due` after a step, and does the work that they stand for. All ranks must call it alike."""

    def __init__(
        self,
        config: ResolvedConfig,
        *,
        replica: Replica,
        state: TrainState,
        meter: Meter,
        due: Due,
        health: Health,
        saver: Saver,
        flops: FlopsEstimator,
        group: Group,
        io: TrainerIO,
        generation: Callable[[], int],
    ) -> None:
        self._config = config
        self._replica = replica
        self._task_runner = replica.task_runner
        self._group = group
        self._state = state
        self._meter = meter
        self._due = due
        self._health = health
        self._saver = saver
        self._flops = flops
        self._io = io
        self._generation = generation
        self.last_metrics: RankMetrics | None = None
        self.has_urgent_warnings = False

    def schedule(self, *, save: bool, stop: bool) -> None:
        """Decides what is due after the step that has just been taken. It runs no collective."""
        train = self._config.train
        step = self._state.step
        is_last = step == train.steps
        due = self._due
        due.validate = self._io.validation is not None and (is_last or _is_due(step, train.validate_every))
        due.export_best = due.validate
        due.log = is_last or _is_due(step, train.log_every)
        due.stop = is_last or stop
        due.save = due.stop or save or _is_due(step, self._config.checkpoint.every) or self._is_about_to_risk_state()
        # The metrics are stored before each checkpoint, so that a run which resumes from it has all earlier rows.
        due.send_metrics = due.log or due.save or due.validate

    def warn_soon(self, warnings: Iterable[str]) -> None:
        """Queues warnings that all ranks have. They are sent after the next step, and do not wait for a logged one."""
        for warning in warnings:
            self._meter.warn(warning)
            self.has_urgent_warnings = True

    def finish(self) -> None:
        """Does the work that is due. Each part may be done again by another group, if a rank is lost during it."""
        if self._due.examine and not self._due.roll_back:
            self._health.examine()
            self._meter.record_time("validation")
        if self._due.roll_back:
            return
        try:
            self._validate_and_save()
        except Diverged:
            if not self._io.judges_divergence:
                raise
            # The saver has refused the state, on all ranks.
            self._health.declare_divergence(NOT_FINITE)

    def save_out_of_turn(self, *, wait: bool) -> None:
        """Changes no state, so a rollback does not return to this checkpoint, and does not depend on lost workers."""
        if self._io.writes_checkpoints and not self._due.roll_back:
            # Weights that are not finite are refused. The group finds them by itself, and may then roll back.
            with suppress(Diverged):
                self._write_checkpoint(wait=wait)

    def send_metrics(self, *, close_window: bool) -> None:
        metrics = self._meter.collect_metrics(self._state, close_window)
        metrics.generation = self._generation()
        metrics.peak_flops = self._flops.peak_flops
        self.last_metrics = metrics
        self.has_urgent_warnings = False
        self._io.send_metrics(metrics)

    def export(self, name: str, scores: Mapping[str, float | None]) -> None:
        self._saver.export(name, partial(make_export, self._task_runner.task, self._config, self._state, scores))

    def _validate_and_save(self) -> None:
        due = self._due
        if (due.validate or due.save) and (warning := self._replica.model_sync.find_missed()):
            self._meter.warn(warning)
            due.send_metrics = True
        if due.validate:
            with self._task_runner.fault_injector.due_again_after_error():
                due.export_best = self._validate()
            due.validate = False
            self._meter.record_time("validation")
        if due.export_best:
            self.export("best", scores={"val/loss": self._state.best})
            due.export_best = False
            self._meter.record_time("validation")
        if due.send_metrics:
            self.send_metrics(close_window=due.log)
            due.send_metrics = False
            due.log = False
            # Otherwise this time would count as waiting for the next batch.
            self._meter.record_time("steps")
        if due.save:
            if self._io.writes_checkpoints:
                self._health.marks.add(self._state.step)
                # The last checkpoint is due until it is written, because the rank that writes it may yet be lost.
                self._write_checkpoint(wait=due.stop)
            if self._is_about_to_risk_state():
                self._saver.wait_briefly(_SAVE_WAIT_BEFORE_SUSPECTS_S)
            due.save = False
            self._meter.record_time("checkpoint")

    def _is_about_to_risk_state(self) -> bool:
        """Whether the next step may end the only process that holds the state."""
        suspect_steps = self._task_runner.crashes.findings.suspect_steps
        return self._group.world_size == 1 and self._state.step + 1 in suspect_steps

    def _write_checkpoint(self, *, wait: bool) -> None:
        metrics_step = self.last_metrics.step if self.last_metrics else 0
        self._saver.save_checkpoint(self._state.step, metrics_step=metrics_step)
        if wait:
            self._saver.wait()

    def _validate(self) -> bool:
        """Scores the validation set with the EMA weights, and returns whether the loss is the lowest so far."""
        if self._io.validation is None:
            return False
        with (
            self._group.sync_errors(f"in the validation at step {self._state.step}"),
            self._state.use_ema_weights(),
            self._replica.buffers.left_unchanged(),
            self._task_runner.eager_mode(),
        ):
            local_result = validate(
                self._task_runner,
                self._io.validation(),
                step=self._state.step,
                micro_batch_size=self._state.micro_batch.size(),
                meter=self._meter,
                make_image=self._group.rank == 0,
            )
        results = self._group.all_gather_object(local_result)
        sums = reduce(add, [result.sums for result in results])
        loss = sums.loss(self._task_runner.terms, validation=True)
        is_best = False
        if loss is not None and self._state.updates and (self._state.best is None or loss < self._state.best):
            is_best = self._health.may_export_best(loss, has_dropped_rows=any(result.events for result in results))

        for result in results:
            for rank_events in result.events:
                self._meter.record_events(self._state.step, rank_events)
        self._meter.validation = sums
        if is_best:
            self._state.best = loss
        return is_best


def _is_due(step: int, every: int | None) -> bool:
    if not every:
        return False
    return step % every == 0
