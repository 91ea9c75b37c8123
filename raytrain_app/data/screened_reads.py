"""Acts on the driver's findings about rows whose reading ends the process, as a segfault in a decoder does.

Suspects are read alone, so that the next death points to one row, and convicted rows are not read at all.
`engine/crashes/screening.py` does the same for the model's passes, and the driver judges both alike.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from raytrain_app.core.batch import Batch
from raytrain_app.core.crashes import READ, RowId
from raytrain_app.core.read_watch import ReadWatch
from raytrain_app.data.source import RowRequest


@dataclass(frozen=True)
class ScreenedRead:
    """One request for rows of the source at the position `source_id`."""

    request: RowRequest
    source_id: int
    load: Callable[[RowRequest], Batch]
    watch: ReadWatch
    # This is the last step whose samples are being loaded. It is 0 if that is not known.
    last_step: int

    def run(self, embodiment_id: int) -> Batch:
        """Returns the request's samples. Each convicted row is a placeholder of this embodiment."""
        source = self.request.source
        has_own_numbers = "#index" in source.store.columns
        if has_own_numbers and source.in_place is not None:
            # Such a row's number is known only once it has been read.
            return self.load(self.request)
        indices = source.store.arrays["#index"][self.request.rows] if has_own_numbers else self.request.rows
        findings = self.watch.findings
        if not findings.convicted and not findings.read_suspects:
            with self.watch.reading(self.source_id, indices, last_step=self.last_step):
                return self.load(self.request)

        ids = [RowId(self.source_id, index) for index in indices.tolist()]
        is_convicted = np.array(
            [row in findings.convicted and findings.convicted[row].phase == READ for row in ids], bool
        )
        kept = np.flatnonzero(~is_convicted)
        self._screen({position: ids[position] for position in kept.tolist()})
        batch = self._read(kept, indices[kept])
        if not is_convicted.any():
            return batch
        convicted = np.flatnonzero(is_convicted)
        placeholders = self._placeholders(batch, convicted, indices[convicted], embodiment_id)
        return Batch.join([batch, placeholders]).take(np.argsort(np.concatenate([kept, convicted])))

    def _screen(self, ids: dict[int, RowId]) -> None:
        """Reads each suspect alone. One that has died alone comes first, after a witness that moves it in the order."""
        suspects = self.watch.findings.read_suspects
        lone_deaths = {position: suspects[row].lone_deaths for position, row in ids.items() if row in suspects}
        order = sorted(lone_deaths, key=lambda position: -len(lone_deaths[position]))
        if not order:
            return
        first = order[0]
        witness_reads = len(lone_deaths[first])
        while witness_reads in lone_deaths[first]:
            witness_reads += 1
        others = [position for position in reversed(ids) if ids[position] != ids[first]]
        witness = min(others, key=lambda position: len(lone_deaths.get(position, ())), default=None)
        # Without another row, the number of deaths alone has to decide.
        witnesses = [] if witness is None else [witness] * witness_reads
        for reads_survived, position in enumerate([*witnesses, *order], start=witness_reads - len(witnesses)):
            self._read(np.array([position]), np.array([ids[position].row]), reads_survived)

    def _read(self, positions: np.ndarray, indices: np.ndarray, reads_survived: int = 0) -> Batch:
        request = self.request
        request = replace(
            request,
            rows=request.rows[positions],
            noise_keys=request.noise_keys[positions],
            read_keys=request.read_keys[positions],
        )
        with self.watch.reading(self.source_id, indices, last_step=self.last_step, reads_survived=reads_survived):
            return self.load(request)

    def _placeholders(self, like: Batch, positions: np.ndarray, indices: np.ndarray, embodiment_id: int) -> Batch:
        count = len(positions)
        columns = {name: np.zeros((count, *each.shape[1:]), each.dtype) for name, each in like.to_columns().items()}
        batch = Batch.from_columns(columns)
        batch.tags.pop("error", None)
        batch.tags.update(
            key=self.request.noise_keys[positions], index=indices, embodiment=np.full(count, embodiment_id)
        )
        arrays = self.request.source.store.arrays
        for tag in ("episode", "frame"):
            batch.tags[tag][:] = arrays[f"#{tag}"][self.request.rows[positions]] if f"#{tag}" in arrays else -1
        batch.mark_unreadable(dict.fromkeys(range(count), "its reading ends the process"))
        return batch
