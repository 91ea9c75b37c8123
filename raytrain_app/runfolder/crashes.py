"""Works out from the deaths of workers which rows end their process, and keeps those in `crashes.json`."""

import hashlib
import json
import math
import threading
from collections import Counter
from dataclasses import dataclass

from raytrain_app.core.crashes import Conviction, CrashFindings, CrashRecord, RowId, Suspicion
from raytrain_app.errors import JobError
from raytrain_app.utils.storage import Location

FILE = "crashes.json"
FORMAT_VERSION = 1

# A row that dies alone is convicted if it has been in this many deaths. A kill may be chance, but a fatal signal
# hardly is. A micro-batch of sound rows is halved after as many deaths as a kill needs.
_DEATHS_TO_CONVICT = 3
_DEATHS_TO_CONVICT_BY_SIGNAL = 2
# This many convictions are forgiven while the run gets no further. There may be more if other rows have passed their
# screening, because the model then does not crash on every row.
_MAX_STREAK = 5
_MAX_STREAK_AMONG_SOUND_ROWS = 20
_MAX_FORGIVEN = 100


@dataclass(frozen=True)
class _Death:
    """A death in work that the run has yet to complete."""

    rows: frozenset[RowId]
    has_signal: bool
    step: int
    # The work is complete once this step is.
    last_step: int


class CrashLedger:
    """The driver's record of deaths inside the model. Create it once `run.json` describes the job that is to run.

    `save` may run on another thread than the other methods.
    """

    def __init__(self, folder: Location) -> None:
        self._file = folder / FILE
        self._owner = _digest_identity(folder)
        self._convicted: dict[RowId, Conviction] = {}
        self._deaths: list[_Death] = []
        self._load()

        # These are not stored, because the next start may have more memory, and gets its own allowance of failures.
        self._micro_batch_limits: dict[str, int] = {}
        self._new_convictions = 0
        # These are the rows that were convicted since the run last got further, with the step that will end that.
        self._streak: list[RowId] = []
        self._streak_ends_at = 0
        self._has_sound_rows = False
        self._lock = threading.Lock()
        self._save_lock = threading.Lock()

    def record(self, record: CrashRecord) -> bool:
        """Returns whether this death has convicted a row, and the run is to be forgiven its recent failures."""
        # Validation follows its step, and the probe may borrow rows from the step after its own.
        last_step = record.step if record.stage == "training" else record.step + 1
        death = _Death(frozenset(record.rows), bool(record.fatal_signal), step=record.step, last_step=last_step)
        with self._lock:
            self._deaths.append(death)
            self._has_sound_rows |= record.has_cleared_any
            if len(death.rows) > 1:
                self._limit_micro_batch(record)
                return False
            if not self._is_proven(death):
                return False
            (row,) = death.rows
            self._convicted[row] = Conviction(record.phase, record.describe() or "its process exited or was killed")
            self._new_convictions += 1
            self._streak.append(row)
            self._streak_ends_at = max(self._streak_ends_at, last_step)
            return not self.explain_giving_up()

    def record_progress(self, step: int) -> None:
        """Forgets the suspicions about the steps up to this one, which the run has completed."""
        with self._lock:
            self._deaths = [death for death in self._deaths if death.last_step > step]
            if step >= self._streak_ends_at:
                self._streak = []
                self._has_sound_rows = False

    def findings(self, *, screen_first_death: bool) -> CrashFindings:
        """Returns what the next group of workers must know.

        Screening takes a pass for each row. Without `screen_first_death`, a death that may be chance is spared that.
        """
        with self._lock:
            deaths_by_row = Counter(row for death in self._deaths for row in death.rows)
            lone_deaths = Counter(row for death in self._deaths if len(death.rows) == 1 for row in death.rows)
            suspects = {}
            for death in sorted(self._deaths, key=lambda death: death.last_step):
                is_repeated = any(deaths_by_row[row] > 1 for row in death.rows)
                if screen_first_death or death.has_signal or is_repeated:
                    for row in death.rows.difference(self._convicted):
                        suspects[row] = Suspicion(death.last_step, lone_deaths[row])
            return CrashFindings(dict(self._convicted), suspects, dict(self._micro_batch_limits))

    def explain_giving_up(self) -> str:
        """Returns sentences that say why convictions are no longer forgiven, or an empty string if they still are."""
        if self._crashes_on_every_row():
            _, detail = self._convicted[self._streak[-1]]
            return (
                f"Each of the {len(self._streak)} rows that were run alone ended its process ({detail}), so the "
                "fault is in the model and not in the data. Check task.model."
            )
        if len(self._streak) > _MAX_STREAK_AMONG_SOUND_ROWS or self._new_convictions > _MAX_FORGIVEN:
            return (
                f"{len(self._convicted)} rows have each ended their process, and {FILE} lists them. Repair the data "
                "or task.model, or run the job again to go on without them."
            )
        return ""

    def save(self) -> None:
        """Writes the file, unless there is nothing to store. It may raise OSError."""
        with self._save_lock:
            with self._lock:
                # Such rows are not at fault, and must be trained on once the model has been repaired.
                acquitted = self._streak if self._crashes_on_every_row() else []
                convicted = {row: how for row, how in self._convicted.items() if row not in acquitted}
                deaths = [] if acquitted else list(self._deaths)
            if not convicted and not deaths:
                self._file.delete()
                return
            values = {
                "format_version": FORMAT_VERSION,
                "job": self._owner,
                "rows": [{"source": row.source, "index": row.row, **how._asdict()} for row, how in convicted.items()],
                "deaths": [vars(death) | {"rows": sorted(death.rows)} for death in deaths],
            }
            self._file.write_bytes(f"{json.dumps(values)}\n".encode())

    def _is_proven(self, death: _Death) -> bool:
        """Returns whether a death of one row convicts it anew."""
        if death.rows <= self._convicted.keys():
            return False
        deaths = [other for other in self._deaths if death.rows <= other.rows]
        if death.has_signal:
            return len(deaths) >= _DEATHS_TO_CONVICT_BY_SIGNAL
        # A kill is not what ended a process by a fatal signal, so such a death is no evidence for it.
        return sum(not other.has_signal for other in deaths) >= _DEATHS_TO_CONVICT

    def _limit_micro_batch(self, record: CrashRecord) -> None:
        """Halves a micro-batch that keeps ending its process although each of its rows is sound alone."""
        if not record.has_cleared_all or record.stage == "probe":
            return
        unexplained = [death for death in self._deaths if death.rows.isdisjoint(self._convicted)]
        repeats = [death for death in unexplained if death.step == record.step and death.rows & set(record.rows)]
        if len(repeats) >= _DEATHS_TO_CONVICT:
            half = math.ceil(len(record.rows) / 2)
            self._micro_batch_limits[record.stage] = min(half, self._micro_batch_limits.get(record.stage, half))

    def _crashes_on_every_row(self) -> bool:
        return len(self._streak) > _MAX_STREAK and not self._has_sound_rows

    def _load(self) -> None:
        if not self._file.is_file():
            return
        try:
            values = json.loads(self._file.read_bytes())
            is_newer = values["format_version"] > FORMAT_VERSION
            if not is_newer and values["job"] == self._owner:
                for item in values["rows"]:
                    row = RowId(int(item["source"]), int(item["index"]))
                    self._convicted[row] = Conviction(str(item["phase"]), str(item["detail"]))
                for item in values["deaths"]:
                    rows = frozenset(RowId(int(source), int(index)) for source, index in item["rows"])
                    self._deaths.append(_Death(rows, item["has_signal"], int(item["step"]), int(item["last_step"])))
        except (ValueError, KeyError, TypeError):
            raise JobError(f"{self._file} is damaged. Delete it, and the run will find those rows again.") from None
        if is_newer:
            raise JobError(f"{self._file} was written by a newer release. Upgrade raytrain.")


def read_convictions(folder: Location) -> CrashFindings:
    """Returns only the rows that a run has convicted, for a command that runs its model outside of training."""
    if not (folder / FILE).is_file():
        return CrashFindings()
    return CrashFindings(convicted=CrashLedger(folder).findings(screen_first_death=False).convicted)


def _digest_identity(folder: Location) -> str:
    """Tells this job's file from that of another job, which failed before its first step and gave up the folder."""
    run_file = folder / "run.json"
    identity = json.loads(run_file.read_bytes())["identity"] if run_file.is_file() else None
    return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()
