"""What a worker leaves behind when it dies inside the model, and what the driver tells the next workers about that.

A worker keeps a `Breadcrumb`. After its death, `take_crash_record` reads that on the same node. The driver's
`CrashLedger` turns such records into `CrashFindings`, on which `engine/crashes/` acts.
"""

import faulthandler
import mmap
import re
import struct
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, TextIO

import numpy as np

from raytrain_app.core.batch import Batch
from raytrain_app.errors import format_list
from raytrain_app.utils.user_code import find_model_frame, parse_frames

# This is both the stage and the phase while rows are being read.
READ = "read"
STAGES = ("training", "probe", "validation", READ)
PHASES = ("forward", "backward", READ)

# The file starts with the number of rows, which is 0 while the model is not running. The fields of `_Header` follow,
# and then the source and the index of each row.
_COUNT = struct.Struct("q")
_HEADER = struct.Struct("6q")
_ROWS_OFFSET = _COUNT.size + _HEADER.size
_ROW_BYTES = 16
_INITIAL_ROWS = 1024
_MAX_NAMED_ROWS = 8

_FATAL_SIGNAL = re.compile(r"^Fatal Python error: (.+)$", re.MULTILINE)
_LINE_NUMBER = re.compile(r'", line (\d+)')


class RowId(NamedTuple):
    """A row of the data. It is the same in every epoch and on any number of workers."""

    # This is a position in `DataSpec.sources`.
    source: int
    row: int


def row_ids(batch: Batch) -> list[RowId]:
    return list(map(RowId, batch.tags["source"].tolist(), batch.tags["index"].tolist()))


class Conviction(NamedTuple):
    """How a row ended its process. These become the fields of the same names in its incidents."""

    phase: str
    detail: str


class Suspicion(NamedTuple):
    """Why a row is to be screened."""

    # The row is no longer suspected after this step.
    last_step: int
    # This has `CrashRecord.passes_survived` for each death in which the row was alone.
    lone_deaths: tuple[int, ...] = ()


@dataclass(frozen=True)
class CrashFindings:
    """What the deaths of workers have shown so far. All ranks must be given the same."""

    # These rows are dropped without being run.
    convicted: Mapping[RowId, Conviction] = field(default_factory=dict)
    # Each of these rows is run alone before it is run with others.
    suspects: Mapping[RowId, Suspicion] = field(default_factory=dict)
    # If larger micro-batches ended their process although each row was sound, this has the limit for that stage.
    micro_batch_limits: Mapping[str, int] = field(default_factory=dict)
    # These are the steps in which, or in whose validation, the suspects' process died.
    suspect_steps: frozenset[int] = frozenset()
    # Each of these rows is read alone before it is read with others.
    read_suspects: Mapping[RowId, Suspicion] = field(default_factory=dict)

    def is_convicted(self, batch: Batch) -> np.ndarray:
        """Returns a flag for each row."""
        if not self.convicted:
            return np.zeros(len(batch), bool)
        return np.array([row in self.convicted for row in row_ids(batch)], bool)

    def without_convicted(self, batch: Batch) -> Batch:
        return batch.take(np.flatnonzero(~self.is_convicted(batch))) if self.convicted else batch


@dataclass(frozen=True)
class CrashRecord:
    """What the model was running, or which rows were being read, when the process died."""

    step: int
    # These are one of `STAGES` and one of `PHASES`.
    stage: str
    phase: str
    # No row is listed twice.
    rows: tuple[RowId, ...]
    # This is faulthandler's dump. It is empty if the process exited or was killed.
    trace: str = ""
    # The process had just survived this many passes of screening, each on one row.
    passes_survived: int = 0
    # This says whether those passes included all of `rows`.
    has_cleared_all: bool = False
    # Rows are read ahead of their step. This is the last step that they may belong to, or 0 if it is not known.
    last_step: int = 0

    @property
    def fatal_signal(self) -> str:
        """The signal's name, such as "Segmentation fault", or an empty string."""
        match = _FATAL_SIGNAL.search(self.trace)
        return match[1] if match else ""

    def describe(self) -> str:
        """Returns a phrase such as "Segmentation fault in model.py, line 12". It is empty without a fatal signal."""
        _, _, from_own_stack = self.trace.partition("Current thread")
        own_stack, _, _ = from_own_stack.partition("\n\n")
        # faulthandler lists the innermost frame first.
        frame = find_model_frame(parse_frames(own_stack))
        if not self.fatal_signal or frame is None:
            return self.fatal_signal
        line_number = _LINE_NUMBER.findall(frame.text)[-1]
        return f"{self.fatal_signal} in {Path(frame.path).name}, line {line_number}"

    def name_rows(self, source_names: Sequence[str]) -> str:
        return format_list((f"{source_names[source]} row {row}" for source, row in self.rows), _MAX_NAMED_ROWS)


class _Header(NamedTuple):
    step: int
    # These are positions in `STAGES` and in `PHASES`.
    stage: int
    phase: int
    passes_survived: int
    has_cleared_all: int
    last_step: int


class Breadcrumb:
    """A memory-mapped file that says which rows the model is running. The kernel keeps it, however the process ends.

    Creating one also makes faulthandler write to a file beside it.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        path.parent.mkdir(parents=True, exist_ok=True)
        self._map_file(_INITIAL_ROWS)
        self._trace_file: TextIO = _trace_path(path).open("w")
        self._had_fault_handler = faulthandler.is_enabled()
        faulthandler.enable(self._trace_file)

    def write_rows(
        self,
        sources: np.ndarray | int,
        indices: np.ndarray,
        *,
        step: int,
        stage: str,
        phase: str,
        passes_survived: int,
        has_cleared_all: bool = False,
        last_step: int = 0,
    ) -> None:
        count = len(indices)
        if count > len(self._rows):
            self._map_file(2 * count)
        self._rows[:count, 0] = sources
        self._rows[:count, 1] = indices
        header = (step, STAGES.index(stage), PHASES.index(phase), passes_survived, has_cleared_all, last_step)
        _HEADER.pack_into(self._memory, _COUNT.size, *header)
        # The count comes last, so that a death in the middle of this method blames no row.
        _COUNT.pack_into(self._memory, 0, count)

    def clear(self) -> None:
        _COUNT.pack_into(self._memory, 0, 0)

    def close(self) -> None:
        """Gives faulthandler back, for a process that goes on with other work."""
        faulthandler.disable()
        if self._had_fault_handler and sys.__stderr__ is not None:
            faulthandler.enable(sys.__stderr__)
        self._trace_file.close()

    def _map_file(self, max_rows: int) -> None:
        # The zeros are really written, because storing into a hole of a file on a full disk would end the process.
        self.path.write_bytes(bytes(_ROWS_OFFSET + max_rows * _ROW_BYTES))
        with self.path.open("r+b") as file:
            self._memory = mmap.mmap(file.fileno(), 0)
        self._rows = np.frombuffer(self._memory, np.int64, offset=_ROWS_OFFSET).reshape(max_rows, 2)


def take_crash_record(path: Path) -> CrashRecord | None:
    """Reads and deletes a dead process's breadcrumb. Returns None if its model was not running."""
    content = _take_file(path)
    trace = read_trace(path)
    _trace_path(path).unlink(missing_ok=True)
    if len(content) < _ROWS_OFFSET:
        return None
    (count,) = _COUNT.unpack_from(content)
    header = _Header(*_HEADER.unpack_from(content, _COUNT.size))
    # Native code that runs wild may have written anything into the mapped memory.
    has_rows = 0 < count <= (len(content) - _ROWS_OFFSET) // _ROW_BYTES
    if not has_rows or header.stage not in range(len(STAGES)) or header.phase not in range(len(PHASES)):
        return None
    pairs = np.frombuffer(content, np.int64, count=2 * count, offset=_ROWS_OFFSET).reshape(count, 2)
    return CrashRecord(
        step=header.step,
        stage=STAGES[header.stage],
        phase=PHASES[header.phase],
        rows=tuple(dict.fromkeys(RowId(*pair) for pair in pairs.tolist())),
        trace=trace,
        passes_survived=header.passes_survived,
        has_cleared_all=bool(header.has_cleared_all),
        last_step=header.last_step,
    )


def read_trace(path: Path) -> str:
    """Returns faulthandler's dump beside a breadcrumb, whether or not the model was running."""
    try:
        return _trace_path(path).read_text(errors="replace")
    except FileNotFoundError:
        return ""


def _trace_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.trace")


def _take_file(path: Path) -> bytes:
    try:
        content = path.read_bytes()
    except FileNotFoundError:
        return b""
    path.unlink(missing_ok=True)
    return content
