"""What goes into checkpoints and exports, and how the ranks save and resume together."""

import math
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from typing import Any

from raytrain_app.config.resolved import ResolvedConfig
from raytrain_app.core.contract import Task
from raytrain_app.engine.checkpoint import checkpoints
from raytrain_app.engine.guard.faults import FaultInjector
from raytrain_app.engine.guard.limits import Limits
from raytrain_app.engine.memory import MicroBatch
from raytrain_app.engine.meter import Meter
from raytrain_app.engine.parallel.group import Group
from raytrain_app.engine.state import TrainState
from raytrain_app.engine.trainer_io import TrainerIO
from raytrain_app.errors import Diverged, JobError, RunFailed
from raytrain_app.export import write_export

_SHORTEST_S, _LONGEST_S = 10.0, 1800.0


class Saver:
    """Every rank calls each method, and rank 0 writes. Replicas are identical, so its tensors are the run's."""

    def __init__(
        self,
        job: ResolvedConfig,
        task: Task,
        host: TrainerIO,
        group: Group,
        state: TrainState,
        meter: Meter,
        limits: Limits,
        fault_injector: FaultInjector,
    ) -> None:
        self._job, self._task, self._host, self._group = job, task, host, group
        self._state, self._meter, self._limits, self._script = state, meter, limits, fault_injector
        self._folder = host.folder if group.rank == 0 else None
        self._files = self._folder and checkpoints.Checkpoints(self._folder / "checkpoints", job.checkpoint.keep)
        self._saved_at = time.monotonic()
        self._pause_s = 0.0

    def wants_turn(self) -> bool:
        """Whether the clock asks for a checkpoint, or the writer has a failure to share."""
        if not self._files:
            return False
        return self._files.failed or time.monotonic() - self._saved_at > self._interval_s(self._files.write_s)

    def _interval_s(self, write_s: float) -> float:
        settings = self._job.checkpoint
        if settings.every_minutes != "auto":
            return 60 * (settings.every_minutes or math.inf)
        # As often as pausing for 1% of the time and writing for 10% of it allow: a lost worker undoes half of this.
        return math.inf if settings.every else min(max(_SHORTEST_S, 100 * self._pause_s, 10 * write_s), _LONGEST_S)

    def checkpoint(self) -> None:
        state, limits = self._state, self._limits
        meter, sizes = self._meter.snapshot(), self._group.gather_object(asdict(state.micro_batch))
        with self._group.sync_errors(f"while saving step {state.step}"):
            if not self._files:
                return
            self._files.wait()
            start = time.monotonic()
            self._require_finite()
            tensors, values = state.snapshot()
            guard = {"streak": dict(limits.streak), "recent": list(limits.recent), "warn_at": limits.warn_at}
            guard |= {"detail": limits.detail, "validated_at": self._script.validated_at}
            rest = {"run_id": self._host.run_id, "state": values, "meter": meter, "guard": guard, "micro_batch": sizes}
            secure = partial(self._host.flush_metrics, state.step)
            self._files.save(checkpoints.Snapshot(tensors, rest), secure, self._host.on_checkpoint)
            self._saved_at = time.monotonic()
            self._pause_s = self._saved_at - start

    def wait(self) -> None:
        with self._group.sync_errors("while saving a checkpoint"):
            if self._files:
                self._files.wait()

    def resume(self) -> bool:
        """Restores the newest whole checkpoint, if there is one."""
        found = None
        with self._group.sync_errors("while looking for a checkpoint"), _storage_may_recover():
            found = self._files.newest(self._meter.warnings.append) if self._files else None
            if self._folder and not found and (self._folder / "final").exists():
                raise JobError(
                    f"{self._folder} has a finished model and no whole checkpoint to continue from. "
                    "Use a new run.name, and set run.init_from to this folder."
                )
        folder = self._group.all_gather_object(found and found[0])[0]
        if folder is None:
            return False
        with self._group.sync_errors(f"while reading {folder}"), _storage_may_recover():
            self._restore(found[1] if found else checkpoints.read(folder))
        return True

    def _restore(self, snapshot: checkpoints.Snapshot) -> None:
        state, limits, values = self._state, self._limits, snapshot.values
        if values["run_id"] != self._host.run_id:
            raise JobError(
                "The checkpoints in this folder belong to another run. Use a new run.name and run.init_from."
            )
        state.restore(snapshot.tensors, values["state"])
        if state.step > self._job.train.steps:
            raise JobError(f"This run is already at step {state.step}. Raise train.steps, or use a new run.name.")
        self._meter.restore(values["meter"])
        guard = values["guard"]
        limits.streak, limits.warn_at, limits.detail = Counter(guard["streak"]), guard["warn_at"], guard["detail"]
        limits.recent.extend(guard["recent"])
        self._script.validated_at = guard["validated_at"]
        sizes = [MicroBatch(**each) for each in values["micro_batch"]]
        if len(sizes) == self._group.size and sizes[0].ceiling == state.micro_batch.ceiling:
            state.micro_batch = sizes[self._group.rank]

    def export(self, name: str, scores: Mapping[str, Any]) -> None:
        state = self._state
        with self._group.sync_errors(f"while writing {name}/"):
            if not self._folder:
                return
            self._require_finite()
            meta = {"step": state.step, "updates": state.updates, **scores}
            meta |= {
                "seed": self._job.run.seed,
                "task": self._job.task,
                "model": self._task.describe_model(state.model),
            }
            meta |= {"data": self._task.data.model_dump(mode="json")}
            try:
                write_export(self._folder / name, state.weights(), meta)
            except OSError as error:
                raise RunFailed(
                    f"Cannot write {self._folder / name}: {error}. "
                    "Free some space or restore access, then run the job again to continue."
                ) from None

    def _require_finite(self) -> None:
        if not self._state.finite():
            raise Diverged(
                "The model diverged: its weights or optimiser state are not finite, so they were not saved. "
                "Run the job again with a lower optim.lr to continue from the last checkpoint."
            )


@contextmanager
def _storage_may_recover() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConnectionError(f"The run's storage cannot be read: {error}") from error
