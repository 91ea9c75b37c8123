"""The trainer, which builds the engine's parts and runs the training loop on one rank.

The trainer first probes the model on a few samples. For each batch, the loop takes a guarded step and records it in
the meter. It then validates, sends metrics and saves a checkpoint, whichever of those are due. The package's
docstring says which module does what.
"""

import gc
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial, reduce
from operator import add

import torch

from raytrain_app.config.resolved import ResolvedConfig
from raytrain_app.core.batch import Batch
from raytrain_app.core.contract import Task
from raytrain_app.core.metrics import Attempt, RankMetrics
from raytrain_app.engine.checkpoint import marks
from raytrain_app.engine.checkpoint.saver import Saver
from raytrain_app.engine.checkpoint.spare import Export
from raytrain_app.engine.checkpoint.stateful import Merged, PerRank, Stateful
from raytrain_app.engine.crashes.injection import CrashInjector
from raytrain_app.engine.crashes.screening import screen_step
from raytrain_app.engine.due import Due
from raytrain_app.engine.flops import FlopsEstimator
from raytrain_app.engine.guard.blow_up import blow_up_if_due
from raytrain_app.engine.guard.faults import FaultInjector
from raytrain_app.engine.guard.limits import DropLimits
from raytrain_app.engine.guard.step import GuardedStep, StepResult
from raytrain_app.engine.guard.storage_faults import StorageFaults
from raytrain_app.engine.health import NOT_FINITE, Health
from raytrain_app.engine.meter import Meter
from raytrain_app.engine.model import build_model, warm_start
from raytrain_app.engine.parallel.group import Group, PeerLost
from raytrain_app.engine.parallel.replica import Replica
from raytrain_app.engine.precision import Precision
from raytrain_app.engine.probe.checks import ModelChecks
from raytrain_app.engine.rollback import Rollbacks
from raytrain_app.engine.state import TrainState
from raytrain_app.engine.task_runner import TaskRunner
from raytrain_app.engine.trainer_io import TrainerIO
from raytrain_app.engine.validation import validate
from raytrain_app.errors import Diverged, JobError, RunFailed
from raytrain_app.utils.storage import Location

_SAVE_WAIT_BEFORE_SUSPECTS_S = 60.0


class RegroupRequested(Exception):
    """All ranks have finished a step after a signal to regroup."""


class Trainer:
    """Trains a task's model on one rank. Every rank builds one, and it resumes from a checkpoint if there is any.

    JobError and RunFailed are raised on all ranks together, and end the run. After PeerLost or RegroupRequested the
    trainer's state is sound, and `regroup.py` can take it into a new group. After any other exception, it is lost.
    """

    def __init__(
        self, task: Task, config: ResolvedConfig, device: torch.device, io: TrainerIO, *, starts: bool = True
    ) -> None:
        """Without `starts`, the trainer has no state of the run until `start` or a handover gives it one."""
        self._task = task
        self._config = config
        self.io = io
        self.group = Group()
        with self.group.sync_errors("while building the model"):
            built = build_model(task, config.run.seed, device)
            self.precision = Precision(config.train, device)

        fault_injector = FaultInjector(config.guard.faults, self.group, io.folder)
        fault_injector.kill_controller = io.kill_controller
        self.task_runner = TaskRunner(
            task=task, model=built.model, device=device, precision=self.precision, fault_injector=fault_injector
        )
        self.task_runner.crashes.injector = CrashInjector(config.guard.faults, self.group)
        if config.train.compile:
            backend = "inductor" if config.train.compile is True else config.train.compile
            self.task_runner.compile(backend)
        self.replica = Replica(self.task_runner, self.group)
        self.state = TrainState(
            built.model, config, is_fp16=self.precision.name == "fp16", buffers=self.replica.buffers
        )
        self.step = GuardedStep(replica=self.replica, state=self.state, settings=config.guard, group=self.group)
        self.meter = Meter(task.data, self.task_runner.terms, self.group, warmup_steps=config.ofu.warmup_steps)
        self.micro_batches = PerRank(self.state.micro_batch, self.group)
        self.due = Due()
        self._flops = FlopsEstimator(self.replica, config, self.precision.name)
        self._limits = DropLimits(config.guard)
        self._checks = ModelChecks(built, self.replica, config, self.group, io)
        self._has_model_warnings = False
        self._health = Health(
            config,
            replica=self.replica,
            state=self.state,
            limits=self._limits,
            meter=self.meter,
            due=self.due,
            group=self.group,
            io=io,
        )
        self._rollbacks = Rollbacks(
            task, config, state=self.state, buffers=self.replica.buffers, health=self._health, group=self.group
        )

        # These names are the keys of the checkpoint's entries, so they must not change.
        self.parts: dict[str, Stateful] = {
            "state": self.state,
            "meter": self.meter,
            "guard": Merged(self._limits, fault_injector),
            "micro_batch": self.micro_batches,
            "teachers": self._checks.teachers,
            "due": self.due,
            "health": self._health,
            marks.PART: self._health.marks,
            "rollbacks": self._rollbacks,
        }
        self._rollbacks.remember_fresh_parts(self.parts)
        self.storage_faults = StorageFaults(config.guard.faults, self.group, io.folder)
        self._saver = Saver(
            self.parts,
            settings=config.checkpoint,
            io=io,
            group=self.group,
            check_before_saving=self.state.check_finite,
            storage_timeout_s=config.run.storage_timeout_s,
            check_storage=self.storage_faults.check,
        )
        # This numbers the group that the trainer is in.
        self.generation = 0
        # This is None until the trainer holds the run's state.
        self.attempt: Attempt | None = None
        self.last_metrics: RankMetrics | None = None
        # This tells the user where the weights came from. It is empty if they are newly initialised.
        self.start_message = ""
        if starts:
            self.start()
        # Each recovery from running out of memory collects garbage, which would otherwise walk every imported module.
        gc.freeze()

    @property
    def saver(self) -> Saver:
        return self._saver

    def start(self) -> None:
        """Loads the run's checkpoint, or else the weights of `run.init_from`. Every rank must call it."""
        message = self._resume_or_warm_start()
        self._rollbacks.read_history(self._saver)
        self._start_attempt(self._new_attempt_id(), message)

    def run(self) -> bool:
        """Trains to the last step and returns True, or saves and returns False after a signal to stop."""
        self.task_runner.crashes.start(self.io.crashes, self.io.breadcrumb)
        try:
            self._finish_step()
            if not self.due.stop and not self.due.roll_back:
                self._train()
            while self.due.roll_back:
                self._roll_back()
                self._finish_step()
                self._train()
            self._saver.wait()
            if self.state.step != self._config.train.steps:
                return False
            self._limits.check_end(self.state)
            self._export("final", scores={})
            self._saver.wait()
        except (JobError, RunFailed):
            # The metrics carry the incidents that led to the failure.
            self._send_metrics(close_window=self.meter.has_steps_to_log)
            with suppress(RunFailed, PeerLost):
                self._saver.wait()
            raise
        return True

    def save_checkpoint(self, *, wait: bool) -> None:
        """Saves the state out of turn. Every rank must call it, and a rank that has left its group may do so alone.

        It changes no state. A rollback therefore never returns to this checkpoint, and does not depend on lost workers.
        """
        if self.io.writes_checkpoints and not self.due.roll_back:
            # Weights that are not finite are refused. The group finds them by itself, and may then roll back.
            with suppress(Diverged):
                self._write_checkpoint(wait=wait)

    def wait_for_checkpoint(self, timeout_s: float | None = None) -> None:
        """Waits until the last checkpoint is stored. Only a rank that is alone may pass a timeout."""
        if timeout_s is None:
            self._saver.wait()
        else:
            self._saver.wait_briefly(timeout_s)

    def describe_attempt(self, *, attempt_id: str, step: int, seconds: float, message: str) -> None:
        """Sets `attempt` for the current group, and announces it."""
        device = self.task_runner.device
        world_size = self.group.world_size
        parameter_count = sum(parameter.numel() for parameter in self.state.parameters)
        precision = self.precision.name
        device_name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
        noun = "workers" if world_size > 1 else "worker"
        description = f"Training {parameter_count:,} parameters in {precision} on {world_size} {device_name} {noun}."
        self.start_message = message
        self.attempt = Attempt(
            id=attempt_id,
            step=step,
            world_size=world_size,
            seconds=seconds,
            description=f"{description} {message}".rstrip(),
            model_info={"model": type(self.state.model).__name__, "params": parameter_count, "precision": precision},
            generation=self.generation,
            divergences=self._rollbacks.incidents,
        )
        self.io.on_attempt(self.attempt)

    def _new_attempt_id(self) -> str:
        return self.group.all_gather_object(uuid.uuid4().hex)[0]

    def _start_attempt(self, attempt_id: str, message: str) -> None:
        """Begins a new attempt from the state that has just been loaded. Every rank must call it."""
        # Whatever made the earlier attempt save or stop does not apply to this one.
        self.due.save = False
        self.due.stop = False
        self.last_metrics = None
        self._health.start()
        # A survivor may have saved the state before the metrics of its last step were sent.
        published_step = self.state.step - 1 if self.due.send_metrics else self.state.step
        seconds = sum(count for key, count in self.meter.counts.items() if key.startswith("seconds/"))
        self.describe_attempt(attempt_id=attempt_id, step=published_step, seconds=seconds, message=message)
        # This collective comes last, so that no rank is left with a rolled-back state under the earlier attempt.
        self.micro_batches.share()

    def _roll_back(self) -> None:
        """Does the work of `Due.roll_back`: goes back to the last healthy checkpoint, or raises Diverged."""
        assert self.attempt is not None
        try:
            rollback = self._rollbacks.prepare(self._saver, self.io.folder, warn=self.meter.warn)
        except Diverged:
            self.attempt = replace(self.attempt, divergences=self._rollbacks.incidents)
            self.io.on_attempt(self.attempt)
            raise
        # These metrics tell the monitor how much time is undone.
        self.meter.record_time("checkpoint")
        self._send_metrics(close_window=False)
        attempt_id = self._new_attempt_id()
        self._rollbacks.load(rollback, self.parts)
        self._start_attempt(attempt_id, f"Rolled back to step {self.state.step:,}.")

    def _resume_or_warm_start(self) -> str:
        """Returns a sentence that says where the weights came from."""
        if self._saver.resume(warn=self.meter.warn):
            step = self.state.step
            if step > self._config.train.steps:
                raise JobError(f"This run is already at step {step}. Raise train.steps, or use a new run.name.")
            if self.io.has_corrected_data and self.state.was_saved_by_version_1:
                # A validation loss on data that was misread cannot be compared with those to come.
                self.state.best = None
            return f"Resumed from the checkpoint at step {step:,}."

        if not self._config.run.init_from:
            return ""
        with self.group.sync_errors("while reading run.init_from"):
            folder = Location.of(self._config.run.init_from)
            message = warm_start(
                self.state.model,
                folder,
                buffers=self.replica.buffers,
                embodiment_count=len(self._task.data.embodiments),
            )
        self.state.reset_ema()
        return message

    def _train(self) -> None:
        self.step.forget_next_batch()
        # Only some ranks of an earlier group may have come as far as a warning.
        self._has_model_warnings = False
        has_checked_model = False
        for batch, next_batch in _with_next(self.io.batches(self.state.step)):
            if not has_checked_model:
                has_checked_model = True
                first_batches = [batch] if next_batch is None else [batch, next_batch]
                self._warn_of_model(self._checks.start(first_batches, self.state))
            self.meter.record_time("data_wait")
            result = self._take_step(batch, next_batch)
            self._warn_of_model(self._checks.record_step(batch, result, is_last=self.due.stop or next_batch is None))
            self.due.send_metrics |= self._has_model_warnings
            self._finish_step()
            if self.due.stop or self.due.roll_back:
                return
            if result.signals.regroup:
                raise RegroupRequested

    def _warn_of_model(self, warnings: Iterable[str]) -> None:
        """Queues warnings that all ranks have. They are sent after the next step, and do not wait for a logged one."""
        for warning in warnings:
            self.meter.warn(warning)
            self._has_model_warnings = True

    def _take_step(self, batch: Batch, next_batch: Batch | None) -> StepResult:
        """Takes one guarded step, records it, and checks that the run is still within the guard's limits."""
        signals = self.io.poll_signals()
        starts_outage = self.storage_faults.begin_step(self.state.step + 1)
        signals = signals._replace(save=signals.save or starts_outage or self._saver.is_checkpoint_due())
        screen_step(self.replica, self.state.step + 1, batch, next_batch)
        result = self.step(batch, signals, next_batch)

        # Nothing below runs a collective, so a rank that has taken the step has also recorded it.
        self._set_due(save=result.signals.save, stop=result.signals.stop)
        self._checks.teachers.record_step(result.used_parameters)
        if result.micro_batch_states:
            self.micro_batches.items = result.micro_batch_states
        flops = self._flops.estimate(batch, result, warn=self.meter.warn)
        self.meter.record_step(self.state.step, batch, result, flops=flops)
        self.meter.record_time("steps" if result.action == "applied" else "skipped_steps")
        blow_up_if_due(self._config.guard.faults, self.state, after_step=self._rollbacks.last_step)
        self._health.record_step(batch, result)
        return result

    def _set_due(self, *, save: bool, stop: bool) -> None:
        train = self._config.train
        step = self.state.step
        is_last = step == train.steps
        due = self.due
        due.validate = self.io.validation is not None and (is_last or _is_due(step, train.validate_every))
        due.export_best = due.validate
        due.log = is_last or _is_due(step, train.log_every)
        due.stop = is_last or stop
        due.save = due.stop or save or _is_due(step, self._config.checkpoint.every) or self._is_about_to_risk_state()
        # The metrics are stored before each checkpoint, so that a run which resumes from it has all earlier rows.
        due.send_metrics = due.log or due.save or due.validate

    def _is_about_to_risk_state(self) -> bool:
        """Whether the next step may end the only process that holds the state."""
        return self.group.world_size == 1 and self.state.step + 1 in self.task_runner.crashes.findings.suspect_steps

    def _finish_step(self) -> None:
        """Does the work that is due. Each part may be done again by another group, if a rank is lost during it."""
        if self.due.examine and not self.due.roll_back:
            self._health.examine()
            self.meter.record_time("validation")
        if self.due.roll_back:
            return
        try:
            self._validate_and_save()
        except Diverged:
            if not self.io.judges_divergence:
                raise
            # The saver has refused the state, on all ranks.
            self._health.declare_divergence(NOT_FINITE)

    def _validate_and_save(self) -> None:
        due = self.due
        if (due.validate or due.save) and (warning := self.replica.model_sync.find_missed()):
            self.meter.warn(warning)
            due.send_metrics = True
        if due.validate:
            with self.task_runner.fault_injector.due_again_after_error():
                due.export_best = self._validate()
            due.validate = False
            self.meter.record_time("validation")
        if due.export_best:
            self._export("best", scores={"val/loss": self.state.best})
            due.export_best = False
            self.meter.record_time("validation")
        if due.send_metrics:
            self._send_metrics(close_window=due.log)
            due.send_metrics = False
            due.log = False
        if due.save:
            if self.io.writes_checkpoints:
                self._health.marks.add(self.state.step)
                # The last checkpoint is due until it is written, because the rank that writes it may yet be lost.
                self._write_checkpoint(wait=due.stop)
            if self._is_about_to_risk_state():
                self._saver.wait_briefly(_SAVE_WAIT_BEFORE_SUSPECTS_S)
            due.save = False
            self.meter.record_time("checkpoint")

    def _write_checkpoint(self, *, wait: bool) -> None:
        metrics_step = self.last_metrics.step if self.last_metrics else 0
        self._saver.save_checkpoint(self.state.step, metrics_step=metrics_step)
        if wait:
            self._saver.wait()

    def _send_metrics(self, *, close_window: bool) -> None:
        metrics = self.meter.collect_metrics(self.state, close_window)
        metrics.generation = self.generation
        metrics.peak_flops = self._flops.peak_flops
        self.last_metrics = metrics
        self._has_model_warnings = False
        self.io.send_metrics(metrics)

    def _validate(self) -> bool:
        """Scores the validation set with the EMA weights, and returns whether the loss is the lowest so far."""
        if self.io.validation is None:
            return False
        with (
            self.group.sync_errors(f"in the validation at step {self.state.step}"),
            self.state.use_ema_weights(),
            self.replica.buffers.left_unchanged(),
            self.task_runner.eager_mode(),
        ):
            local_result = validate(
                self.task_runner,
                self.io.validation(),
                step=self.state.step,
                micro_batch_size=self.state.micro_batch.size(),
                meter=self.meter,
                make_image=self.group.rank == 0,
            )
        results = self.group.all_gather_object(local_result)
        sums = reduce(add, [result.sums for result in results])
        loss = sums.loss(self.task_runner.terms, validation=True)
        is_best = False
        if loss is not None and self.state.updates and (self.state.best is None or loss < self.state.best):
            is_best = self._health.may_export_best(loss, has_dropped_rows=any(result.events for result in results))

        for result in results:
            for rank_events in result.events:
                self.meter.record_events(self.state.step, rank_events)
        self.meter.validation = sums
        if is_best:
            self.state.best = loss
        return is_best

    def _export(self, name: str, scores: Mapping[str, float | None]) -> None:
        self._saver.export(name, partial(self._make_export, scores))

    def _make_export(self, scores: Mapping[str, float | None]) -> Export:
        meta = {
            "step": self.state.step,
            "updates": self.state.updates,
            **scores,
            "seed": self._config.run.seed,
            "task": self._config.task,
            "model": self._task.describe_model(self.state.model),
            "data": self._task.data.model_dump(mode="json"),
        }
        return Export(weights=self.state.copy_weights(), meta=meta)


def _with_next(batches: Iterable[Batch]) -> Iterator[tuple[Batch, Batch | None]]:
    """Yields each batch together with the one after it, which is None for the last."""
    iterator = iter(batches)
    batch = next(iterator, None)
    while batch is not None:
        next_batch = next(iterator, None)
        yield batch, next_batch
        batch = next_batch


def _is_due(step: int, every: int | None) -> bool:
    if not every:
        return False
    return step % every == 0
