"""What the loop needs from whoever runs it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from raytrain_app.core.batch import Batch
from raytrain_app.core.metrics import RankMetrics
from raytrain_app.utils.storage import Location


def _nothing(*_: object) -> None:
    return None


@dataclass
class TrainerIO:
    """Batches are this rank's share of each global batch. Without a `folder`, nothing is saved."""

    batches: Callable[[int], Iterable[Batch]]  # given the number of steps already taken
    validation: Callable[[], Iterable[Batch]] | None = None
    send_metrics: Callable[[RankMetrics], None] = _nothing
    folder: Location | None = None
    run_id: str = ""
    # Asked before each step: whether to save a checkpoint after it, and whether to stop there. One rank's yes will do.
    poll_signals: Callable[[], tuple[bool, bool]] = lambda: (False, False)
    # These two are called on rank 0's writer thread: before a step's checkpoint is published, and after.
    flush_metrics: Callable[[int], None] = _nothing
    on_checkpoint: Callable[[Location], None] = _nothing
