"""What one rank has lost and learnt while the ranks retry one step."""

from dataclasses import dataclass

import numpy as np

from raytrain_app.core.batch import Batch
from raytrain_app.engine.guard.search import Findings
from raytrain_app.engine.objective import MicroBatchError, nonfinite_inputs

NOBODY = np.zeros(0, np.int64)


@dataclass
class Event:
    """An incident before its samples have their names."""

    kind: str
    action: str
    phase: str
    rows: np.ndarray
    detail: str = ""
    local: bool = True  # False if no one rank is to blame


_PHASES = {"nonfinite_input": "transfer", "nonfinite_loss": "forward"}


class Recovery:
    def __init__(self, batch: Batch, policy: str, size: int | None, scale: float, inputs_checked: bool) -> None:
        self.rows = np.arange(len(batch))  # those still in the step
        self.size = size
        self.scale = scale
        self.events: list[Event] = []
        self.blamed = 0  # rows dropped for what the model made of them, not for their inputs
        self.gave_up = False
        self.retried = False  # the one retry that a fault without a culprit gets has been used
        self.overflowing = False  # the fault is known to be an fp16 overflow
        self.oom_size: int | None = None  # what running out of memory has cut the size to
        self.spike: float | None = None  # the global norm, if that was a spike
        self._policy = policy
        self._first_size = size
        self._share = len(batch)
        self._failed_alone: set[int] = set()
        if not inputs_checked and len(bad := nonfinite_inputs(batch)):
            self.blame("nonfinite_input", bad)

    def blame(self, kind: str, rows: np.ndarray, detail: str = "") -> None:
        """Applies the policy to rows found faulty."""
        if self._policy == "drop_rank":
            rows = self.rows
        self.gave_up |= self._policy == "skip_step"
        self._drop(Event(kind, "dropped", _PHASES.get(kind, "backward"), rows, detail))

    def found(self, findings: Findings) -> None:
        for kind, rows in findings.blamed.items():
            if len(self.rows):
                self.blame(kind, np.sort(rows))
        self.blamed += findings.count * (self._policy == "drop_samples")

    def note(self, kind: str, action: str, detail: str, local: bool = True) -> None:
        self.events.append(Event(kind, action, _PHASES.get(kind, "backward"), NOBODY, detail, local))

    def out_of_memory(self, mishaps: list[MicroBatchError]) -> None:
        for mishap in mishaps:
            rows = mishap.rows
            if len(rows) > 1:
                self.size = self.oom_size = (len(rows) + 1) // 2
            if self._policy == "skip_step":
                self.gave_up = True
                self.events.append(Event("oom", "skipped", mishap.phase, rows, mishap.detail))
            elif len(rows) > 1 or int(rows[0]) not in self._failed_alone:  # once may be another process's doing
                self._failed_alone.update(rows.tolist() if len(rows) == 1 else ())
                self.events.append(Event("oom", "retried", mishap.phase, rows, mishap.detail))
            else:
                self._drop(Event("oom", "dropped", mishap.phase, rows, f"does not fit alone: {mishap.detail}"))
                self.size, self.oom_size = self._first_size, None  # the sample was at fault, not the size

    def refused(self, mishap: MicroBatchError) -> bool:
        """Whether an exception came from a micro-batch that only this recovery made so small, as BatchNorm's do."""
        planned = self._share // -(-self._share // (self._first_size or self._share))
        if (
            len(mishap.rows) >= planned
            or not self.events
            or (mishap.failure and mishap.failure.kind is ConnectionError)
        ):
            return False
        self.gave_up, self.oom_size = True, None
        self.note(self.events[-1].kind, "skipped", f"the model refused a batch of {len(mishap.rows)}: {mishap.detail}")
        return True

    def _drop(self, event: Event) -> None:
        self.events.append(event)
        self.rows = np.setdiff1d(self.rows, event.rows)
