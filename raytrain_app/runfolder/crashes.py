"""Works out from the deaths of workers which rows end their process, and keeps those in `crashes.json`."""

import hashlib
import json
import math
import threading
from collections import Counter
from dataclasses import dataclass

from raytrain_app.core.crashes import READ, Conviction, CrashFindings, CrashRecord, RowId, Suspicion
from raytrain_app.errors import JobError
from raytrain_app.utils.storage import Location

FILE = "crashes.json"
FORMAT_VERSION = 1
_NO_SIGNAL = "its process exited or was killed"

# A row is convicted once it has been in this many deaths, and alone in two that came at different points of screening.
# A micro-batch of sound rows is halved after as many.
_DEATHS_TO_CONVICT = 3
# After this many deaths of single rows, with no row that survived, the run ends whatever `scaling.max_failures` is.
_HOPELESS_DEATHS = 8
_MAX_FORGIVEN_CONVICTIONS = 100


@dataclass(frozen=True)
class _Death:
    """A death in work that the run has yet to complete."""

    rows: frozenset[RowId]
    # This is `CrashRecord.describe`, so it is empty without a fatal signal.
    signal: str
    passes_survived: int
    step: int
    # The work is complete once this step is.
    last_step: int
    # This is `CrashRecord.has_cleared_all`.
    has_cleared_all: bool
    # This is true if the rows were being read, and false if the model was running them.
    is_in_read: bool = False

    @property
    def accuses_one_row(self) -> bool:
        """A row that has just survived being run alone is not to blame, as when it dies waiting for another rank."""
        return len(self.rows) == 1 and not self.has_cleared_all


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
        self._has_forgiven_suspicion = False
        # These are this driver's latest deaths of single rows, as long as no row has survived being run alone.
        self._unwitnessed_deaths: list[_Death] = []
        # This counts the latest deaths, as long as each was in the probe's own passes.
        self._deaths_in_probe = 0
        self._lock = threading.Lock()
        self._save_lock = threading.Lock()

    @property
    def is_hopeless(self) -> bool:
        """Whether the model crashes on every row so surely that the run should end even if it has failures to spare."""
        return len(self._unwitnessed_deaths) >= _HOPELESS_DEATHS

    def record(self, record: CrashRecord) -> bool:
        """Returns whether this death explains the run's recent failures, so that they are to be forgiven."""
        # Validation follows its step, and the probe may borrow rows from the step after its own.
        last_step = record.step if record.stage == "training" else max(record.step + 1, record.last_step)
        death = _Death(
            rows=frozenset(record.rows),
            signal=record.describe(),
            passes_survived=record.passes_survived,
            step=record.step,
            last_step=last_step,
            has_cleared_all=record.has_cleared_all,
            is_in_read=record.stage == READ,
        )
        with self._lock:
            self._deaths.append(death)
            is_in_probe = record.stage == "probe" and not death.accuses_one_row
            self._deaths_in_probe = self._deaths_in_probe + 1 if is_in_probe else 0
            if death.passes_survived:
                self._unwitnessed_deaths = []
            elif death.accuses_one_row:
                self._unwitnessed_deaths.append(death)
            return self._judge_row(record) if death.accuses_one_row else self._limit_micro_batch(record)

    def count_deaths_like(self, record: CrashRecord) -> int:
        """Returns how many deaths in the work that is still to be completed had a row in common with this one."""
        with self._lock:
            return sum(not death.rows.isdisjoint(record.rows) for death in self._deaths)

    def record_progress(self, step: int) -> None:
        """Forgets the suspicions about the steps up to this one, which the run has completed."""
        with self._lock:
            self._deaths = [death for death in self._deaths if death.last_step > step]
            self._unwitnessed_deaths = [death for death in self._unwitnessed_deaths if death.last_step > step]
            if not self._deaths:
                self._has_forgiven_suspicion = False
                self._deaths_in_probe = 0

    def findings(self, *, screen_first_death: bool) -> CrashFindings:
        """Returns what the next group of workers must know.

        Screening takes a pass for each row. Without `screen_first_death`, a death that may be chance is spared that.
        """
        with self._lock:
            deaths_by_row = Counter(row for death in self._deaths for row in death.rows)
            lone_deaths = self._lone_deaths()
            suspects: dict[RowId, Suspicion] = {}
            read_suspects: dict[RowId, Suspicion] = {}
            steps = set()
            for death in sorted(self._deaths, key=lambda death: death.last_step):
                is_repeated = any(deaths_by_row[row] > 1 for row in death.rows)
                if screen_first_death or death.signal or is_repeated or len(death.rows) == 1:
                    found = read_suspects if death.is_in_read else suspects
                    for row in death.rows.difference(self._convicted):
                        found[row] = Suspicion(death.last_step, lone_deaths.get(row, ()))
                        steps.add(death.step)
            limits = dict(self._micro_batch_limits)
            return CrashFindings(dict(self._convicted), suspects, limits, frozenset(steps), read_suspects)

    def explain_giving_up(self) -> str:
        """Returns sentences for the last message of a run that lost too many workers. It may have nothing to say."""
        rows = {death.rows for death in self._unwitnessed_deaths}
        if len(rows) > 1:
            how = self._unwitnessed_deaths[-1].signal or _NO_SIGNAL
            if self._unwitnessed_deaths[-1].is_in_read:
                return (
                    f"The reading of every row ends its process ({how}). {len(rows)} rows were read one at a time, and "
                    "none got through. Check the dataset, data.transform, and the libraries on the workers' nodes."
                )
            return (
                f"The model crashes on every row that it is given ({how}). {len(rows)} rows were tried one at a time, "
                "and none got through. Check task.model, and that a worker has enough memory for one row."
            )
        if self._deaths_in_probe >= _DEATHS_TO_CONVICT:
            return (
                "The model crashes on every row that the start-up probe gives it. The probe runs it on up to 8 rows at "
                "once, also in evaluation mode and without gradients. Check task.model."
            )
        if self._new_convictions > _MAX_FORGIVEN_CONVICTIONS:
            return (
                f"{len(self._convicted)} rows have each ended their process, and {FILE} lists them. Repair the data "
                "or task.model, or run the job again to go on without them."
            )
        return ""

    def save(self) -> None:
        """Writes the file, unless there is nothing to store. It may raise OSError."""
        with self._save_lock:
            with self._lock:
                convicted = dict(self._convicted)
                deaths = list(self._deaths)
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

    def _lone_deaths(self) -> dict[RowId, tuple[int, ...]]:
        """Returns `Suspicion.lone_deaths` for each row that has any."""
        lone_deaths: dict[RowId, tuple[int, ...]] = {}
        for death in self._deaths:
            if death.accuses_one_row:
                (row,) = death.rows
                lone_deaths[row] = (*lone_deaths.get(row, ()), death.passes_survived)
        return lone_deaths

    def _judge_row(self, record: CrashRecord) -> bool:
        """Convicts a row that has just died alone, if that is proven. Returns whether the failures are forgiven."""
        (row,) = record.rows
        if row in self._convicted or sum(row in death.rows for death in self._deaths) < _DEATHS_TO_CONVICT:
            return False
        # Of two different counts, one is above zero. The model therefore does not crash on every row.
        if len(set(self._lone_deaths()[row])) > 1:
            self._convicted[row] = Conviction(record.phase, record.describe() or _NO_SIGNAL)
            self._new_convictions += 1
            self._has_forgiven_suspicion = False
            self._unwitnessed_deaths = []
            return self._new_convictions <= _MAX_FORGIVEN_CONVICTIONS
        if record.passes_survived and not self._has_forgiven_suspicion:
            # One more death may close the case, and the run must not end just short of that.
            self._has_forgiven_suspicion = True
            return True
        return False

    def _limit_micro_batch(self, record: CrashRecord) -> bool:
        """Halves a micro-batch that keeps ending its process although each row is sound. Returns whether it did."""
        limit = self._micro_batch_limits.get(record.stage, math.inf)
        if not record.has_cleared_all or record.stage == "probe" or not 1 < len(record.rows) <= limit:
            return False
        repeats = [
            death
            for death in self._deaths
            if death.step == record.step
            and 1 < len(death.rows) <= limit
            and death.rows.isdisjoint(self._convicted)
            and not death.rows.isdisjoint(record.rows)
        ]
        if len(repeats) < _DEATHS_TO_CONVICT:
            return False
        self._micro_batch_limits[record.stage] = math.ceil(len(record.rows) / 2)
        return True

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
                    numbers = {key: int(item[key]) for key in ("passes_survived", "step", "last_step")}
                    death = _Death(
                        rows,
                        str(item["signal"]),
                        has_cleared_all=bool(item["has_cleared_all"]),
                        is_in_read=bool(item.get("is_in_read")),
                        **numbers,
                    )
                    self._deaths.append(death)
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
