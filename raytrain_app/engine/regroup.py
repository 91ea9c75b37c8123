"""Takes a trainer out of one process group and into the next, so that losing a worker undoes no step.

Every rank holds the whole state, and a batch is a function of the step. Any survivor can therefore go on with any
other workers. The survivors may be up to a step apart, so the one that is furthest hands its state to the others.
Whoever runs the trainer decides who is in the next group, and forms it between `leave` and `join`.
"""

from typing import NamedTuple

from raytrain_app.engine.handover import hand_over
from raytrain_app.engine.loop import Trainer


class Position(NamedTuple):
    """How far a trainer has come. A greater position is further."""

    step: int
    # This is the negative of the work that is due after that step.
    work_done: int


def position_of(trainer: Trainer) -> Position | None:
    """Returns None if the trainer does not hold the run's state yet."""
    if trainer.attempt is None:
        return None
    return Position(trainer.state.step, -trainer.due.count())


def leave(trainer: Trainer) -> None:
    """Lets go of the process group. Until `join`, the trainer is a world of one rank, which can save by itself."""
    trainer.replica.reducer.detach()
    trainer.group.detach()


def join(trainer: Trainer, generation: int) -> None:
    """Makes the trainer a rank of the default process group, after `leave`. Every rank must call it.

    If it raises PeerLost, the trainer's state is still whole, and it can leave and join again.
    """
    group = trainer.group
    group.attach()
    trainer.generation = generation
    trainer.meter.restart_rates()
    trainer.saver.regroup()
    # The attempt is compared too, because a rollback starts a new one at an earlier step.
    own_standing = (position_of(trainer), trainer.attempt and trainer.attempt.id)
    standings = group.all_gather_object(own_standing)
    positions = [position for position, _ in standings if position is not None]
    if not positions:
        trainer.replica.attach(copy_from_rank_zero=True)
        trainer.start()
        return

    source = [position for position, _ in standings].index(max(positions))
    receivers = [rank for rank, standing in enumerate(standings) if standing != standings[source]]
    trainer.meter.record_time("restarts")
    own_records = (trainer.attempt, trainer.last_metrics) if group.rank == source else None
    attempt, last_metrics = group.all_gather_object(own_records)[source] or (None, None)
    if receivers:
        hand_over(trainer.parts, group, source=source, receivers=receivers)
    assert attempt is not None
    message = f"Going on from step {trainer.state.step:,}, with no step undone."
    trainer.describe_attempt(attempt_id=attempt.id, step=attempt.step, seconds=attempt.seconds, message=message)
    if group.rank in receivers and last_metrics is not None:
        # The source may be the only rank that has these metrics, and it may be lost before it has delivered them.
        trainer.last_metrics = last_metrics
        trainer.io.send_metrics(last_metrics)

    trainer.micro_batches.take_own_item()
    trainer.micro_batches.share()
    trainer.replica.attach(copy_from_rank_zero=False)
    trainer.meter.record_time("restarts")
