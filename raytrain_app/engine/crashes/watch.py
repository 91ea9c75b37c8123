"""One rank's knowledge of rows that end their process, and its record of the rows that the model is running."""

from pathlib import Path
from types import TracebackType

import numpy as np

from raytrain_app.core.batch import Batch
from raytrain_app.core.crashes import Breadcrumb, Conviction, CrashFindings, RowId, row_ids
from raytrain_app.core.read_watch import ReadWatch
from raytrain_app.engine.crashes.injection import CrashInjector


class CrashWatch:
    """Whoever runs the model on a batch does so inside `with watch.running(batch)`.

    None of this is part of the run's state. The driver keeps the findings, and gives them to each group.
    """

    def __init__(self) -> None:
        self.findings = CrashFindings()
        self.injector: CrashInjector | None = None
        self._breadcrumb: Breadcrumb | None = None
        self._reads = ReadWatch()
        self._stage = "training"
        self._step = 0
        self._last_suspected_step = -1
        # These rows of the current shard have been run alone, and the process has survived.
        self._cleared: set[RowId] = set()
        self.passes_survived = 0
        self._announced_limits: set[tuple[str, int]] = set()

    def start(self, findings: CrashFindings, breadcrumb: Path | None = None) -> None:
        self.findings = findings
        self._last_suspected_step = max((item.last_step for item in findings.suspects.values()), default=-1)
        if breadcrumb is not None and (self._breadcrumb is None or self._breadcrumb.path != breadcrumb):
            self._breadcrumb = Breadcrumb(breadcrumb)

    def share_with(self, reads: ReadWatch) -> None:
        """Gives the data pipeline the findings and the breadcrumb. Call it after each `start`."""
        self._reads = reads
        reads.findings = self.findings
        reads.breadcrumb = self._breadcrumb

    def close(self) -> None:
        self._reads.breadcrumb = None
        if self._breadcrumb is not None:
            self._breadcrumb.close()
            self._breadcrumb = None

    def begin(self, stage: str, step: int, batch: Batch, *, is_first_batch: bool = True) -> None:
        """Says which shard the next passes belong to. Only a validation has more than one batch."""
        self._stage = stage
        self._step = step
        self._cleared.clear()
        self.passes_survived = 0
        if self.injector is not None:
            self.injector.begin(stage, step, batch, is_first_batch=is_first_batch)

    def running(self, batch: Batch, phase: str = "forward") -> "CrashWatch":
        """Returns a context in which a death is put down to these rows. Such contexts must not be nested."""
        if self._breadcrumb is not None:
            self._breadcrumb.write_rows(
                batch.tags["source"],
                batch.tags["index"],
                step=self._step,
                stage=self._stage,
                phase=phase,
                passes_survived=self.passes_survived,
                has_cleared_all=bool(self._cleared) and self._cleared.issuperset(row_ids(batch)),
            )
        if self.injector is not None:
            self.injector.maybe_crash(phase, batch)
        return self

    def __enter__(self) -> None:
        return None

    def __exit__(
        self, error_type: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        # A model that calls `sys.exit` is about to end its process.
        if self._breadcrumb is not None and not isinstance(error, SystemExit):
            self._breadcrumb.clear()

    def has_convicted_rows(self, batch: Batch) -> bool:
        return bool(self.findings.convicted) and bool(self.findings.is_convicted(batch).any())

    def convicted_rows(self, batch: Batch, rows: np.ndarray) -> dict[Conviction, np.ndarray]:
        """Returns those of `rows` that are convicted, grouped by how they ended their process."""
        if not self.findings.convicted:
            return {}
        ids = row_ids(batch)
        groups: dict[Conviction, list[int]] = {}
        for row in rows[self.findings.is_convicted(batch)[rows]]:
            groups.setdefault(self.findings.convicted[ids[row]], []).append(row)
        return {conviction: np.array(members) for conviction, members in groups.items()}

    def suspect_rows(self, batch: Batch) -> list[int]:
        """Returns the rows to screen. Those that have died alone come first, so that one case is closed at a time."""
        if self._step > self._last_suspected_step:
            return []
        lone_deaths = {}
        for row, row_id in enumerate(row_ids(batch)):
            suspicion = self.findings.suspects.get(row_id)
            if suspicion is not None and self._step <= suspicion.last_step:
                lone_deaths[row] = suspicion.lone_deaths
        return sorted(lone_deaths, key=lambda row: -len(lone_deaths[row]))

    def lone_deaths(self, batch: Batch) -> list[tuple[int, ...]]:
        """Returns `Suspicion.lone_deaths` for each row."""
        suspects = self.findings.suspects
        return [suspects[row].lone_deaths if row in suspects else () for row in row_ids(batch)]

    def mark_cleared(self, batch: Batch) -> None:
        self._cleared.update(row_ids(batch))
        self.passes_survived += 1

    def limit(self, micro_batch_size: int | None) -> int | None:
        """Returns the micro-batch size to use at this stage. None means the whole shard."""
        limit = self.findings.micro_batch_limits.get("training" if self._stage == "probe" else self._stage)
        if limit is None:
            return micro_batch_size
        return min(limit, micro_batch_size or limit)

    def take_limit_notice(self) -> str:
        """Returns the detail of an incident about this stage's limit, but only once for each limit."""
        limit = self.findings.micro_batch_limits.get(self._stage)
        if limit is None or (self._stage, limit) in self._announced_limits:
            return ""
        self._announced_limits.add((self._stage, limit))
        return (
            f"micro-batches are cut to {limit:,} samples, because larger ones kept ending their process although no "
            "single row did, as when the host runs out of memory"
        )
