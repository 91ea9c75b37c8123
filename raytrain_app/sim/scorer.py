"""Scores the weights that a run has stored, in the order of their steps. It never touches a live model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from raytrain_app.config.schema import Checkpoint
from raytrain_app.core.sim import EARLIER_STEPS_KEY, SUCCESS_KEY, snapshot_folders, snapshot_name
from raytrain_app.errors import format_list
from raytrain_app.export import find_export, read_meta
from raytrain_app.sim.episodes import gather
from raytrain_app.sim.ledger import Ledger, Record
from raytrain_app.sim.plan import EnvPlan, EpisodeTask, divide
from raytrain_app.sim.results import Episode, Score, episode_warnings, pooled
from raytrain_app.utils.storage import Location


@dataclass(frozen=True)
class ScorerIO:
    # This plays the tasks with the export in a folder, and returns each task's episodes.
    play: Callable[[Location, Sequence[EpisodeTask]], list[list[Episode]]]
    # This takes the metrics of all the steps that have been scored, by step. It gets the same ones many times.
    log: Callable[[dict[int, dict[str, float]]], None]
    info: Callable[[str], None]
    # This may get the same warning more than once.
    warn: Callable[[str], None]


class Scorer:
    """All of its state is in the run's folder, so each method may be called again after an error."""

    def __init__(self, run: Location, plans: Sequence[EnvPlan], checkpoint: Checkpoint, io: ScorerIO) -> None:
        self._run = run
        self._tasks = divide(plans)
        self._ledger = Ledger(run, plans, checkpoint)
        self._monitor = checkpoint.monitor
        self._io = io

    def catch_up(self) -> None:
        """Scores every snapshot that is waiting."""
        self._publish()
        while waiting := self._oldest_waiting():
            self._score_and_store(*waiting)

    def finish(self) -> dict[str, Score]:
        """Call it once the run has written `final/`. Returns the scores of `best/`, or else of `final/`."""
        ledger = self._ledger
        self.catch_up()
        final = find_export(self._run / "final")
        meta = read_meta(final)
        if ledger.find(meta) is None:
            self._score_and_store(final, meta)
        ledger.settle(is_finished=True)
        if ledger.chooses_best and ledger.best() is None:
            self._io.warn(f"No step has a {self._monitor}, so checkpoint.monitor has not chosen best/.")

        export = find_export(self._run)
        meta = read_meta(export)
        # A `best/` that a validation has chosen may be from a step that was undone, so its scores are not logged.
        record = ledger.find(meta)
        if record is None:
            record = self._score(export, meta)
            self._warn_of_episodes(record)
        return record.scores

    def _oldest_waiting(self) -> tuple[Location, dict[str, Any]] | None:
        for step, folder in snapshot_folders(self._run):
            if folder.name == snapshot_name(step) and (folder / "meta.json").is_file():
                meta = read_meta(folder)
                if self._ledger.find(meta) is None:
                    return folder, meta
        return None

    def _score(self, folder: Location, meta: dict[str, Any]) -> Record:
        scores = gather(self._tasks, self._io.play(folder, self._tasks))
        return Record(step=meta["step"], sha256=meta["sha256"], settings=self._ledger.settings, scores=scores)

    def _score_and_store(self, folder: Location, meta: dict[str, Any]) -> None:
        ledger = self._ledger
        record = self._score(folder, meta)
        if not ledger.add(record, folder):
            return
        self._warn_of_episodes(record)
        best = ledger.best()
        remark = " (the best so far)" if best is not None and best.step == record.step else ""
        self._io.info(f"step {record.step:,}: {SUCCESS_KEY} {pooled(record.scores.values()).describe()}{remark}")
        for step in meta.get(EARLIER_STEPS_KEY, ()):
            if step not in ledger.records and not (self._run / snapshot_name(step)).exists():
                self._io.warn(
                    f"Step {step:,} has no {SUCCESS_KEY}, because its weights were lost before it was scored."
                )
        other_steps = [f"{step:,}" for step, each in ledger.records.items() if each.settings != ledger.settings]
        if other_steps and ledger.chooses_best:
            self._io.warn(
                "evaluate.envs or checkpoint.monitor has changed, so best/ is chosen afresh. "
                f"These steps are left out: {format_list(other_steps)}."
            )
        self._publish()

    def _warn_of_episodes(self, record: Record) -> None:
        for warning in episode_warnings(record.scores, record.step):
            self._io.warn(warning)

    def _publish(self) -> None:
        self._ledger.read()
        self._ledger.settle(is_finished=False)
        self._io.log(self._ledger.rows())
