"""The trainer's only link to the outside world."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from raytrain_app.core.batch import Batch
from raytrain_app.core.crashes import CrashFindings
from raytrain_app.core.metrics import Attempt, RankMetrics
from raytrain_app.core.read_watch import ReadWatch
from raytrain_app.utils.storage import Location


class Signals(NamedTuple):
    """Requests to save a checkpoint after a step, and to stop there. Stopping also saves a checkpoint."""

    save: bool
    stop: bool
    # This asks the ranks to form a new group after the step, because a worker is waiting to join.
    regroup: bool = False


NO_SIGNALS = Signals(save=False, stop=False)


def _do_nothing(*_: object) -> None:
    return None


@dataclass
class TrainerIO:
    """What the trainer needs from whoever runs it: batches, a folder, and callbacks."""

    # This takes the number of steps already taken, and returns this rank's shard of each remaining global batch.
    batches: Callable[[int], Iterable[Batch]]
    # This returns this rank's shards of the validation set. It is None if nothing is held out.
    validation: Callable[[], Iterable[Batch]] | None = None
    send_metrics: Callable[[RankMetrics], None] = _do_nothing
    # The trainer calls this whenever `Trainer.attempt` changes. The metrics that follow belong to that attempt.
    on_attempt: Callable[[Attempt], None] = _do_nothing
    # Checkpoints and exports go to the run's folder. Without one, nothing is saved.
    folder: Location | None = None
    run_id: str = ""
    # The user of a run of format version 1 must be told of the corrections that apply to its model.
    resumes_version_1: bool = False
    # This is true if such a run goes on with other data than it began with.
    has_corrected_data: bool = False
    # A dry run starts afresh even for a run that has begun. It must then refuse no more than a resume would.
    stands_for_begun_run: bool = False
    # A dry run that has tried one checkpoint has no use for another.
    writes_checkpoints: bool = True
    # In this file, on the node's own disk, the trainer records which rows the model is running. Each process has one.
    breadcrumb: Path | None = None
    # This is what earlier deaths have shown. It is the same on all ranks, and each `Trainer.run` reads it anew.
    crashes: CrashFindings = field(default_factory=CrashFindings)
    # The trainer passes those two on to the data pipeline through this, which is the `watch` of its mixture.
    read_watch: ReadWatch = field(default_factory=ReadWatch)
    # The fault kind `kill_controller` calls this.
    kill_controller: Callable[[], None] = _do_nothing
    # The few steps of a dry run cannot tell a blow-up from a bump that the real run would get over.
    judges_divergence: bool = True
    # A dry run takes all of its steps, whatever early stopping or a callback says.
    may_stop_early: bool = True
    # The trainer calls this before each step. A signal on any one rank applies to all of them.
    poll_signals: Callable[[], Signals] = lambda: NO_SIGNALS
    # A background thread of rank 0 calls this with the step, just before it publishes that step's checkpoint.
    flush_metrics: Callable[[int], None] = _do_nothing
    # The same thread calls this with the checkpoint's folder, once the checkpoint is published.
    on_checkpoint: Callable[[Location], None] = _do_nothing
    # Any thread may call this, so it must be thread-safe, and it must not raise. It gets the cause when the run's
    # storage starts to fail, and None when the storage works. Whoever runs the trainer tells the user at once.
    report_storage: Callable[[str | None], None] = _do_nothing
