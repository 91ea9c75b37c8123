"""The trainer, which builds the engine's parts and runs the training loop on one rank.

The trainer first probes the model on a few samples. For each batch, the loop takes a guarded step and records it in
the meter. It then validates, sends metrics and saves a checkpoint, whichever of those are due. The package's
docstring says which module does what.
"""

import gc
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial

import numpy as np
import torch

from raytrain_app.config.resolved import ResolvedConfig
from raytrain_app.core.batch import Batch
from raytrain_app.core.contract import Task
from raytrain_app.core.metrics import LossSums
from raytrain_app.core.notes import warnings_of
from raytrain_app.engine.checkpoint.saver import Export, Saver
from raytrain_app.engine.checkpoint.stateful import Merged, PerRank, Stateful
from raytrain_app.engine.flops import FlopsEstimator
from raytrain_app.engine.guard.faults import FaultInjector
from raytrain_app.engine.guard.limits import DropLimits
from raytrain_app.engine.guard.step import GuardedStep, StepResult
from raytrain_app.engine.meter import Meter
from raytrain_app.engine.model import build_model, warm_start
from raytrain_app.engine.parallel.group import Group
from raytrain_app.engine.parallel.replica import Replica
from raytrain_app.engine.precision import Precision
from raytrain_app.engine.probe.coverage import GradientCoverage
from raytrain_app.engine.probe.probe import Probe, resumes_despite
from raytrain_app.engine.probe.teachers import Teachers
from raytrain_app.engine.state import TrainState
from raytrain_app.engine.task_runner import TaskRunner
from raytrain_app.engine.trainer_io import Signals, TrainerIO
from raytrain_app.engine.validation import validate
from raytrain_app.errors import JobError, RunFailed
from raytrain_app.utils.storage import Location


class Trainer:
    """Trains a task's model on one rank. Every rank builds one, and it resumes from a checkpoint if there is any.

    JobError and RunFailed are raised on all ranks together, and end the run. Any other exception calls for a restart.
    """

    def __init__(self, task: Task, config: ResolvedConfig, device: torch.device, io: TrainerIO) -> None:
        self._task = task
        self._config = config
        self._io = io
        self.group = Group()
        with self.group.sync_errors("while building the model"):
            self._built = build_model(task, config.run.seed, device)
            self.precision = Precision(config.train, device)

        model = self._built.model
        fault_injector = FaultInjector(config.guard.faults, self.group, io.folder)
        self.task_runner = TaskRunner(
            task=task, model=model, device=device, precision=self.precision, fault_injector=fault_injector
        )
        if config.train.compile:
            backend = "inductor" if config.train.compile is True else config.train.compile
            self.task_runner.compile(backend)
        self._replica = Replica(self.task_runner, self.group)
        self.state = TrainState(model, config, is_fp16=self.precision.name == "fp16")
        self.step = GuardedStep(replica=self._replica, state=self.state, settings=config.guard, group=self.group)
        self.meter = Meter(task.data, self.task_runner.terms, self.group, warmup_steps=config.ofu.warmup_steps)
        self._flops = FlopsEstimator(self._replica, config, self.precision.name)
        self._limits = DropLimits(config.guard)
        self._teachers = Teachers(self._replica, self._built.modes)
        # Warnings about the model are sent at once, and do not wait for the next logged step.
        self._has_model_warnings = False

        # These names are the keys of the checkpoint's entries, so they must not change.
        parts: dict[str, Stateful] = {
            "state": self.state,
            "meter": self.meter,
            "guard": Merged(self._limits, fault_injector),
            "micro_batch": PerRank(self.state.micro_batch, self.group),
            "teachers": self._teachers,
        }
        self._saver = Saver(
            parts, settings=config.checkpoint, io=io, group=self.group, check_before_saving=self.state.check_finite
        )
        # This tells the user where the weights came from. It is empty if they are newly initialised.
        self.start_message = self._resume_or_warm_start()
        # Each recovery from running out of memory collects garbage, which would otherwise walk every imported module.
        gc.freeze()

    def run(self) -> bool:
        """Trains to the last step and returns True, or saves and returns False after a signal to stop."""
        try:
            self._train()
            self._saver.wait()
            if self.state.step != self._config.train.steps:
                return False
            self._limits.check_end(self.state)
            self._export("final", scores={})
        except (JobError, RunFailed):
            # The metrics carry the incidents that led to the failure.
            self._send_metrics(close_window=True)
            with suppress(RunFailed):
                self._saver.wait()
            raise
        return True

    def _resume_or_warm_start(self) -> str:
        """Loads the run's checkpoint, or else the weights of `run.init_from`, and returns a sentence about it."""
        if self._saver.resume(warn=self.meter.warn):
            step = self.state.step
            if step > self._config.train.steps:
                raise JobError(f"This run is already at step {step}. Raise train.steps, or use a new run.name.")
            if self._io.has_corrected_data and self.state.was_saved_by_version_1:
                # A validation loss on data that was misread cannot be compared with those to come.
                self.state.best = None
            return f"Resumed from the checkpoint at step {step:,}."

        if not self._config.run.init_from:
            return ""
        with self.group.sync_errors("while reading run.init_from"):
            folder = Location.of(self._config.run.init_from)
            message = warm_start(self.state.model, folder, embodiment_count=len(self._task.data.embodiments))
        self.state.reset_ema()
        return message

    def _train(self) -> None:
        train = self._config.train
        coverage = None
        for batch, next_batch in _with_next(self._io.batches(self.state.step)):
            if coverage is None:
                coverage = self._probe_model([batch] if next_batch is None else [batch, next_batch])
            self.meter.record_time("data_wait")
            result = self._take_step(batch, next_batch)
            self._teachers.record_step(result.used_parameters)
            signals = result.signals

            step = self.state.step
            is_last = step == train.steps
            should_validate = is_last or _is_due(step, train.validate_every)
            should_log = is_last or _is_due(step, train.log_every)
            should_stop = is_last or signals.stop
            should_save = should_stop or signals.save or _is_due(step, self._config.checkpoint.every)
            self._warn_of_model(coverage.record_step(batch, result, is_last=should_stop or next_batch is None))

            validation = self._validate() if should_validate else None
            # A checkpoint holds no incidents or warnings, so they are sent before each one.
            if should_log or should_save or validation is not None or self._has_model_warnings:
                self._send_metrics(close_window=should_log, validation=validation)
            if should_save and self._io.writes_checkpoints:
                self._saver.save_checkpoint(step)
                self.meter.record_time("checkpoint")
            if should_stop:
                return

    def _probe_model(self, batches: list[Batch]) -> GradientCoverage:
        """Examines the model before the attempt's first step, and returns the check that goes on during the steps."""
        probe = Probe(
            self._replica,
            self._built.modes,
            self._teachers,
            self.group,
            micro_batch_size=self.state.micro_batch.size(),
            validates=self._io.validation is not None,
        )
        notes, refusal, trace = probe.run(batches)
        self._warn_of_model(warnings_of([*self._built.notes, *notes], with_corrections=self._io.resumes_version_1))
        is_fresh = self.state.step == 0 and not self._io.stands_for_begun_run
        if refusal and is_fresh:
            raise JobError(refusal)
        if refusal:
            self._warn_of_model([resumes_despite(refusal)])
        return GradientCoverage(
            self._replica, self._config, self.group, trace=trace, may_refuse=is_fresh, steps_taken=self.state.step
        )

    def _warn_of_model(self, warnings: list[str]) -> None:
        """Queues warnings that all ranks have. A step's metrics are published only if every rank sends them."""
        for warning in warnings:
            self._has_model_warnings = True
            if self.group.rank == 0:
                self.meter.warn(warning)

    def _take_step(self, batch: Batch, next_batch: Batch | None) -> StepResult:
        """Takes one guarded step, records it, and checks that the run is still within the guard's limits."""
        save, stop = self._io.poll_signals()
        signals = Signals(save=save or self._saver.is_checkpoint_due(), stop=stop)
        result = self.step(batch, signals, next_batch)

        flops = self._flops.estimate(batch, result, warn=self.meter.warn)
        self.meter.record_step(self.state.step, batch, result, flops=flops)
        self.meter.record_time("steps" if result.action == "applied" else "skipped_steps")
        warning = self._limits.check_step(result, self.state)
        if warning:
            self.meter.warn(warning)
        return result

    def _send_metrics(self, *, close_window: bool, validation: LossSums | None = None) -> None:
        metrics = self.meter.collect_metrics(self.state, close_window, validation)
        metrics.peak_flops = self._flops.peak_flops
        self._io.send_metrics(metrics)
        self._has_model_warnings = False

    def _validate(self) -> LossSums | None:
        """Scores the validation set with the EMA weights. Returns this rank's sums, or None if nothing is held out."""
        if self._io.validation is None:
            return None
        with (
            self.group.sync_errors(f"in the validation at step {self.state.step}"),
            self.state.use_ema_weights(),
            self.task_runner.eager_mode(),
        ):
            sums = validate(
                self.task_runner,
                self._io.validation(),
                step=self.state.step,
                micro_batch_size=self.state.micro_batch.size(),
                meter=self.meter,
                make_image=self.group.rank == 0,
            )
        self._export_if_best(sums)
        self.meter.record_time("validation")
        return sums

    def _export_if_best(self, local_sums: LossSums) -> None:
        """Exports the model to `best/` if its validation loss over all ranks is the lowest so far."""
        losses, tokens = self.group.all_reduce(np.stack([local_sums.losses, local_sums.tokens]))
        # The loss does not depend on the number of samples, so that is not summed.
        global_sums = LossSums(local_sums.samples, losses, tokens)
        loss = global_sums.loss(self.task_runner.terms, validation=True)
        if loss is None or not self.state.updates:
            return
        if self.state.best is None or loss < self.state.best:
            self.state.best = loss
            self._export("best", scores={"val/loss": loss})

    def _export(self, name: str, scores: Mapping[str, float]) -> None:
        self._saver.export(name, partial(self._make_export, scores))

    def _make_export(self, scores: Mapping[str, float]) -> Export:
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
