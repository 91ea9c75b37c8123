"""Takes a trainer out of one process group and into the next, so that losing a worker undoes no step.

Every rank holds the whole state, and a batch is a function of the step. Any survivor can therefore go on with any
other workers. The survivors may be up to a step apart, so the one that is furthest hands its state to the others.
Whoever runs the trainer decides who is in the next group, and forms it between `leave` and `join`.
"""

import hashlib
import json
from typing import NamedTuple

from raytrain_app.engine.checkpoint.stateful import split_state
from raytrain_app.engine.handover import hand_over
from raytrain_app.engine.loop import Trainer
from raytrain_app.engine.starting import adopt_base
from raytrain_app.errors import JobError


class Position(NamedTuple):
    """How far a trainer has come. A greater position is further."""

    step: int
    # This is the negative of the work that is due after that step.
    work_done: int


class _Standing(NamedTuple):
    """What a rank that holds the run's state tells a new group about it."""

    # These are the number of divergences, since a rollback lowers the step, the position, and the last metrics' step.
    progress: tuple[int, Position, int]
    # This covers all but the tensors. At one position, only some ranks may have finished the probe, for example.
    digest: str


def position_of(trainer: Trainer) -> Position | None:
    """Returns None if the trainer does not hold the run's state yet."""
    if trainer.attempt is None:
        return None
    return Position(trainer.state.step, -trainer.due.count())


def leave(trainer: Trainer) -> None:
    """Lets go of the process group. Until `join`, the trainer is a world of one rank, which can save by itself."""
    trainer.replica.parallel.detach()
    trainer.group.detach()


def join(trainer: Trainer, generation: int) -> None:
    """Makes the trainer a rank of the default process group, after `leave`. Every rank must call it.

    If it raises PeerLost, the trainer's state is still whole, and it can leave and join again.
    """
    group = trainer.group
    group.attach()
    trainer.generation = generation
    trainer.meter.restart_rates()
    trainer.storage_faults.share()
    may_have_lost_checkpoint = trainer.saver.regroup()
    standings = group.all_gather_object(_standing_of(trainer))
    if not any(standings):
        trainer.replica.attach(copy_from_rank_zero=True)
        trainer.start()
        return

    trainer.meter.record_time("restarts")
    _catch_up(trainer, standings)
    trainer.micro_batches.take_own_item()
    trainer.micro_batches.share()
    trainer.replica.attach(copy_from_rank_zero=False)
    if may_have_lost_checkpoint and not trainer.due.save:
        trainer.save_checkpoint(wait=False)
    trainer.meter.record_time("restarts")


def _standing_of(trainer: Trainer) -> _Standing | None:
    position = position_of(trainer)
    if position is None or trainer.attempt is None:
        return None
    # The meter has this rank's own times, and the rest of it follows from the progress.
    state_dicts = {name: part.state_dict() for name, part in trainer.parts.items() if part is not trainer.meter}
    values = json.dumps([trainer.attempt.id, split_state(state_dicts).values], sort_keys=True)
    metrics_step = trainer.due_work.last_metrics.step if trainer.due_work.last_metrics else 0
    return _Standing(
        progress=(len(trainer.attempt.divergences), position, metrics_step),
        digest=hashlib.sha256(values.encode()).hexdigest(),
    )


def _catch_up(trainer: Trainer, standings: list[_Standing | None]) -> None:
    """Gives the state of the furthest rank to each rank whose own differs from it."""
    group = trainer.group
    progress_by_rank = {rank: standing.progress for rank, standing in enumerate(standings) if standing}
    source = max(progress_by_rank, key=progress_by_rank.__getitem__)
    receivers = [rank for rank, standing in enumerate(standings) if standing != standings[source]]
    own_records = (trainer.attempt, trainer.due_work.last_metrics) if group.rank == source else None
    attempt, last_metrics = group.all_gather_object(own_records)[source] or (None, None)
    if receivers:
        _share_base(trainer, source)
        newcomers = [rank for rank in receivers if standings[rank] is None]
        hand_over(
            trainer.parts, group, source=source, receivers=receivers, newcomers=newcomers, load=trainer.saver.load
        )

    # Nothing below runs a collective, so a rank that has the source's state also has its attempt.
    assert attempt is not None
    message = f"Going on from step {trainer.state.step:,}, with no step undone."
    trainer.describe_attempt(attempt_id=attempt.id, step=attempt.step, seconds=attempt.seconds, message=message)
    if group.rank in receivers:
        trainer.due_work.last_metrics = last_metrics
        if last_metrics is not None:
            # The source may be the only rank that has these metrics, and it may be lost before it has delivered them.
            trainer.io.send_metrics(last_metrics)


def _share_base(trainer: Trainer, source: int) -> None:
    """Has every rank adopt the source's base, which the state leaves out. If one cannot, the run ends."""
    base = trainer.state.base
    if base is None:
        return
    group = trainer.group
    record = group.all_gather_object(base.record)[source]
    assert record is not None
    try:
        adopt_base(base, record, saver=trainer.saver, group=group)
    except JobError:
        # The source saves by itself, because the rank that writes may be the one that has no state.
        is_source = group.rank == source
        with group.sync_errors("while saving"):
            if is_source:
                group.detach()
                try:
                    trainer.save_checkpoint(wait=True)
                finally:
                    group.attach()
        raise
