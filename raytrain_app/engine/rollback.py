"""What follows a divergence: the run returns to its last healthy checkpoint, or fails so that the next start does.

The checkpoint to which it returns knows nothing of the divergence. The history of divergences is therefore also stored
beside the checkpoints, before anything else changes, and every start reads it from there.
"""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from raytrain_app.config.resolved import ResolvedConfig
from raytrain_app.core.contract import Task
from raytrain_app.core.metrics import Incident
from raytrain_app.core.selection import Best
from raytrain_app.engine.checkpoint.checkpoints import CheckpointManager, Snapshot
from raytrain_app.engine.checkpoint.saver import Saver
from raytrain_app.engine.checkpoint.stateful import Stateful, split_state
from raytrain_app.engine.guard.buffers import Buffers
from raytrain_app.engine.health import Health
from raytrain_app.engine.initial_model import initial_snapshot
from raytrain_app.engine.parallel.group import Group
from raytrain_app.engine.selection import Selection
from raytrain_app.engine.state import TrainState
from raytrain_app.errors import Diverged
from raytrain_app.utils.storage import Location

# The probe chooses the teachers only once, so they stay as they are when a run goes back to its first step.
_PARTS_NOT_RESET = ("state", "teachers")


@dataclass(frozen=True)
class History:
    """A run's divergences, and what they have done to its learning rate."""

    # The next two values hold for this `optim.lr`. A job with another rate starts them afresh.
    lr: float
    lr_factor: float = 1.0
    rollbacks_used: int = 0
    incidents: list[dict[str, Any]] = field(default_factory=list)
    # The checkpoint to which the run went back does not know that it has been found healthy.
    healthy_step: int = 0
    # Nor does it know the lowest validation loss, or the `Best` of `best/`. Both may be from a later step.
    best: float | None = None
    chosen: dict[str, Any] | None = None


class Rollback(NamedTuple):
    """All that a rank needs to go back without a collective."""

    snapshot: Snapshot
    history: History


class Rollbacks:
    """Holds the history of divergences, and carries out a rollback in two stages."""

    def __init__(
        self,
        task: Task,
        config: ResolvedConfig,
        *,
        state: TrainState,
        buffers: Buffers,
        health: Health,
        selection: Selection,
        group: Group,
    ) -> None:
        self._task = task
        self._config = config
        self._state = state
        self._buffers = buffers
        self._health = health
        self._selection = selection
        self._group = group
        self._history = History(lr=config.optim.lr)
        # This is the `optim.lr` of the job that wrote the history that was loaded last.
        self._earlier_lr = config.optim.lr
        self._fresh_parts = Snapshot(tensors={}, values={})
        self._fresh_micro_batch = state.micro_batch.state_dict()
        # This is the furthest step at which the run has diverged.
        self.last_step = 0

    @property
    def incidents(self) -> list[Incident]:
        return [Incident(**incident) for incident in self._history.incidents]

    def remember_fresh_parts(self, parts: Mapping[str, Stateful]) -> None:
        """Keeps the state of a run that has not begun, for the parts that a checkpoint lacks."""
        state_dicts = {name: part.state_dict() for name, part in parts.items() if name not in _PARTS_NOT_RESET}
        self._fresh_parts = split_state(state_dicts)

    def read_history(self, saver: Saver) -> None:
        """Takes the stored history, which is newer than that in any checkpoint. Every rank must call it."""
        if self._config.optim.lr < self._earlier_lr:
            self._health.note_lower_rate()
        stored = saver.ask_writer("while looking for earlier divergences", CheckpointManager.read_divergences)
        if stored:
            is_older_checkpoint = len(self._history.incidents) < len(stored["history"]["incidents"])
            self.load_state_dict(stored["history"])
            if is_older_checkpoint:
                self._keep_later_best()

    def prepare(self, saver: Saver, folder: Location | None, warn: Callable[[str], None]) -> Rollback:
        """Discards the checkpoints that cannot be trusted, and opens the one to go back to. Every rank must call it.

        It raises Diverged if no rollback is left. Otherwise it changes no state, so it may be done again.
        """
        guard = self._config.guard
        saver.wait()
        find_step = partial(CheckpointManager.find_healthy_step, marks=self._health.marks)
        healthy_step = saver.ask_writer("while looking for a healthy checkpoint", find_step) or 0
        with self._group.sync_errors("while looking for final/"):
            has_final = not healthy_step and folder is not None and (folder / "final").exists()
        # Starting afresh would overwrite the finished model.
        is_dead_end = self._group.any(has_final)

        may_go_back = self._health.is_rate_lowered or self._history.rollbacks_used < guard.max_rollbacks
        if is_dead_end or not may_go_back:
            history = self._with_incident("stopped", self._health.verdict, healthy_step)
            _store(history, saver, healthy_step)
            message = self._explain_failure(healthy_step, is_dead_end=is_dead_end)
            self.load_state_dict(asdict(history))
            raise Diverged(message)

        history = self._with_rollback(healthy_step)
        _store(history, saver, healthy_step)
        snapshot = saver.read_newest(warn)
        return Rollback(snapshot or self._initial_snapshot(), history)

    def load(self, rollback: Rollback, saver: Saver) -> None:
        """Puts all parts back. It runs no collective, so a rank does it whole, or else raises StateLost."""
        saver.load(self._fresh_parts)
        # A rank that was built alone has a fresh list of micro-batch sizes that does not fit this group.
        self._state.micro_batch.load_state_dict(self._fresh_micro_batch)
        saver.load(rollback.snapshot)
        self.load_state_dict(asdict(rollback.history))
        self._keep_later_best()

    def state_dict(self) -> dict[str, Any]:
        return asdict(self._history)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        history = History(**state_dict)
        self._earlier_lr = history.lr
        if history.lr != self._config.optim.lr:
            history = replace(history, lr=self._config.optim.lr, lr_factor=1.0, rollbacks_used=0)
        self._history = history
        state = self._state
        state.lr_factor = history.lr_factor
        if history.best is not None and (state.best is None or history.best < state.best):
            state.best = history.best
        if state.step and state.step == history.healthy_step:
            self._health.marks.mark_healthy(state.step)
        self.last_step = max((incident["step"] for incident in history.incidents), default=0)

    def _keep_later_best(self) -> None:
        if self._history.chosen is not None:
            self._selection.keep_if_better(Best(**self._history.chosen))

    def _with_rollback(self, healthy_step: int) -> History:
        guard = self._config.guard
        verdict = self._health.verdict
        start = _describe_start(healthy_step)
        if self._health.is_rate_lowered:
            # The user has already lowered the rate, so this uses up no rollback.
            detail = f"{verdict}; the job now has a lower optim.lr, and goes back to {start}"
            return self._with_incident("rolled_back", detail, healthy_step)
        lr_factor = self._history.lr_factor * guard.rollback_lr_factor
        rollbacks_used = self._history.rollbacks_used + 1
        detail = (
            f"{verdict}; rollback {rollbacks_used} of {guard.max_rollbacks} goes back to {start}, "
            f"with optim.lr lowered to {self._history.lr * lr_factor:.3g}"
        )
        history = self._with_incident("rolled_back", detail, healthy_step)
        return replace(history, lr_factor=lr_factor, rollbacks_used=rollbacks_used)

    def _with_incident(self, action: str, detail: str, healthy_step: int) -> History:
        incident = Incident(
            step=self._state.step, rank=None, kind="diverged", action=action, phase="", samples=[], detail=detail
        )
        return replace(
            self._history,
            incidents=[*self._history.incidents, asdict(incident)],
            healthy_step=healthy_step if self._health.marks.is_healthy(healthy_step) else 0,
            best=self._state.best,
            chosen=None if self._selection.best is None else asdict(self._selection.best),
        )

    def _initial_snapshot(self) -> Snapshot:
        return initial_snapshot(self._task, self._config, self._state, self._buffers, self._group)

    def _explain_failure(self, healthy_step: int, *, is_dead_end: bool) -> str:
        state = self._state
        history = self._history
        trouble = self._health.watch.trouble
        sentences = [f"The model diverged, and the run stopped at step {state.step:,}: {self._health.verdict}."]
        if trouble is not None:
            sentences.append(
                f"The trouble began at step {trouble.first_step:,}, "
                "and any samples that were dropped or skipped since then are not to blame."
            )
        sentences.append(f"The last update had learning rate {state.lr:.3g}.")
        if history.rollbacks_used:
            sentences.append(
                f"The run had already gone back as often as guard.max_rollbacks allows ({history.rollbacks_used})."
            )

        lower_rate = f"optim.lr below {history.lr * history.lr_factor:.3g}"
        if is_dead_end:
            sentences.append(f"None of its checkpoints is healthy. Use a new run.name, with {lower_rate}.")
        elif not healthy_step:
            sentences.append(
                f"None of its checkpoints is known to be healthy. Run the job again with {lower_rate}, "
                "and it starts from its initial weights."
            )
        elif self._health.marks.is_healthy(healthy_step):
            sentences.append(
                f"Run the job again with {lower_rate}, and it continues from the last healthy checkpoint, "
                f"at step {healthy_step:,}."
            )
        else:
            sentences.append(
                f"Run the job again with {lower_rate}, and it tries the checkpoint at step {healthy_step:,}. "
                "An earlier release wrote that one, so it is not known to be healthy."
            )
        if any(group.lr for group in self._config.optim.groups):
            sentences.append("Lower the rates in optim.groups too, because they do not follow optim.lr.")
        if not self._config.guard.max_rollbacks and not is_dead_end:
            sentences.append("With guard.max_rollbacks, a run does that by itself.")
        return " ".join(sentences)


def _store(history: History, saver: Saver, healthy_step: int) -> None:
    """Stores the history beside the checkpoints, and deletes those after `healthy_step`."""
    discard = partial(CheckpointManager.discard_after, step=healthy_step, values={"history": asdict(history)})
    saver.ask_writer("while discarding checkpoints", discard)


def _describe_start(step: int) -> str:
    return f"the checkpoint at step {step:,}" if step else "the initial weights"
