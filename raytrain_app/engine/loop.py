"""The loop."""

import gc
from contextlib import suppress
from itertools import chain, pairwise

import numpy as np
import torch

from raytrain_app.config.resolved import ResolvedConfig
from raytrain_app.core.contract import Task
from raytrain_app.core.metrics import LossSums
from raytrain_app.engine.checkpoint.saver import Saver
from raytrain_app.engine.flops import Flops
from raytrain_app.engine.guard.faults import FaultInjector
from raytrain_app.engine.guard.limits import Limits
from raytrain_app.engine.guard.step import GuardedStep
from raytrain_app.engine.meter import Meter
from raytrain_app.engine.model import build_model, warm_start
from raytrain_app.engine.objective import TaskRunner
from raytrain_app.engine.parallel.group import Group
from raytrain_app.engine.parallel.replica import Replica
from raytrain_app.engine.precision import Precision
from raytrain_app.engine.state import TrainState
from raytrain_app.engine.trainer_io import TrainerIO
from raytrain_app.engine.validation import validate
from raytrain_app.errors import JobError, RunFailed
from raytrain_app.utils.storage import Location


class Trainer:
    """JobError and RunFailed are raised on all ranks together. Any other exception calls for a restart."""

    def __init__(self, task: Task, job: ResolvedConfig, device: torch.device, host: TrainerIO) -> None:
        self._job, self._host = job, host
        self.group = group = Group()
        with group.sync_errors("while building the model"):
            model = build_model(task, job.run.seed, device)
            self.precision = Precision(job.train, device)
        fault_injector = FaultInjector(job.guard.faults, group, host.folder)
        self.objective = TaskRunner(task, model, device, self.precision, fault_injector)
        if job.train.compile:
            self.objective.compile("inductor" if job.train.compile is True else job.train.compile)
        replica = Replica(self.objective, group)
        self.state = TrainState(model, job, fp16=self.precision.name == "fp16")
        self.step = GuardedStep(replica, self.state, job.guard, group)
        self.meter = Meter(task.data, self.objective.terms, group, job.ofu.warmup_steps)
        self._flops = Flops(replica, job, self.precision.name)
        self._limits = Limits(job.guard)
        self._saver = Saver(job, task, host, group, self.state, self.meter, self._limits, fault_injector)
        self.origin = ""
        if self._saver.resume():
            self.origin = f"Resumed from the checkpoint at step {self.state.step:,}."
        elif job.run.init_from:
            with group.sync_errors("while reading run.init_from"):
                self.origin = warm_start(model, Location.of(job.run.init_from), len(task.data.embodiments))
            self.state.restart_ema()
        # Each recovery from running out of memory collects garbage, which would walk every imported module.
        gc.freeze()

    def run(self) -> bool:
        """Trains to the end and returns True, or saves and returns False when the host wishes to stop."""
        try:
            self._loop()
            self._saver.wait()
            if self.state.step != self._job.train.steps:
                return False
            self._limits.check_end(self.state)
            self._saver.export("final", {})
        except (JobError, RunFailed):
            self._report(True)  # the incidents that led here
            with suppress(RunFailed):
                self._saver.wait()
            raise
        return True

    def _loop(self) -> None:
        state, meter, host, train = self.state, self.meter, self._host, self._job.train
        for batch, upcoming in pairwise(chain(host.batches(state.step), [None])):
            assert batch is not None
            meter.lap("data_wait")
            save, stop = host.poll_signals()
            outcome = self.step(batch, (save or self._saver.wants_turn(), stop), upcoming)
            flops = self._flops.of(batch, outcome.rows, outcome.size, meter.warnings.append)
            meter.add(state.step, batch, outcome, flops)
            meter.lap("steps" if outcome.action == "applied" else "skipped_steps")
            if warning := self._limits.check(outcome, state):
                meter.warnings.append(warning)

            last = state.step == train.steps
            log = last or _due(state.step, train.log_every)
            save = last or any(outcome.signals) or _due(state.step, self._job.checkpoint.every)
            validation = self._validate() if last or _due(state.step, train.validate_every) else None
            if log or validation or save:
                self._report(log, validation)
            if save:
                self._saver.checkpoint()
                meter.lap("checkpoint")
            if last or outcome.signals[1]:
                return

    def _report(self, close_window: bool, validation: LossSums | None = None) -> None:
        report = self.meter.collect_metrics(self.state, close_window, validation)
        report.peak_flops = self._flops.peak
        self._host.send_metrics(report)

    def _validate(self) -> LossSums | None:
        if self._host.validation is None:
            return None
        state = self.state
        with (
            self.group.sync_errors(f"in the validation at step {state.step}"),
            state.averaged(),
            self.objective.uncompiled(),
        ):
            sums = validate(
                self.objective,
                self._host.validation(),
                state.step,
                state.micro_batch.size(),
                self.meter,
                self.group.rank == 0,
            )
        total = LossSums(sums.samples, *self.group.sum(np.stack([sums.losses, sums.tokens])))
        loss = total.loss(self.objective.terms, validation=True)
        if loss is not None and state.updates and (state.best is None or loss < state.best):
            state.best = loss
            self._saver.export("best", {"val/loss": loss})
        self.meter.lap("validation")
        return sums


def _due(step: int, every: int | None) -> bool:
    return bool(every and step % every == 0)
