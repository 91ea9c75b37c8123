"""Tells the user how much memory each worker needs, and refuses a job that cannot fit."""

import os

from raytrain_app.commands.dry_run.placement import worker_range
from raytrain_app.config.schema import Job
from raytrain_app.engine.state_fit import Room, StateTooLarge, require_room
from raytrain_app.engine.state_size import SHARD_SETTINGS, StateSize, format_bytes

_WORKER_COUNTS = (2, 4, 8, 64)
_HEADING = "scaling.shard"
_COLUMN_WIDTH = 12


def planned_workers(job: Job, gpus: int) -> int:
    """Returns the fewest workers that the job accepts, or else as many as it would get on this machine."""
    fewest, most = worker_range(job.scaling, gpus)
    return most if job.scaling.workers == "auto" else fewest


def describe_memory(size: StateSize, job: Job, gpus: int) -> list[str]:
    """Returns the lines of a table with a row for each setting, and a column for each of some numbers of workers."""
    workers = planned_workers(job, gpus)
    counts = sorted({workers, *_WORKER_COUNTS})
    rows = [[_HEADING, *(f"{count} worker " if count == 1 else f"{count} workers " for count in counts)]]
    for shard in SHARD_SETTINGS:
        marks = ["*" if (shard, count) == (job.scaling.shard, workers) else " " for count in counts]
        sizes = [format_bytes(size.state_bytes(shard, count)) for count in counts]
        rows.append([shard, *(text + mark for text, mark in zip(sizes, marks, strict=True))])

    lines = ["Each worker's memory for weights, gradients, optimiser state and EMA (* is this job):"]
    for name, *cells in rows:
        line = f"  {name:<{len(_HEADING)}}" + "".join(f"{cell:>{_COLUMN_WIDTH}}" for cell in cells)
        lines.append(line.rstrip())
    blocks = "1 block" if len(size.blocks) == 1 else f"{len(size.blocks)} blocks"
    lines.append(
        f"  With `full`, a step gathers about {format_bytes(size.gathered_bytes('full', 2))} more. The model has "
        f"{blocks}, and {format_bytes(size.root.weight_bytes)} of weights outside them."
    )
    return lines


def require_room_here(size: StateSize, job: Job, room: Room | None, gpus: int) -> None:
    """Raises JobError unless the job fits workers that each have this room."""
    workers = planned_workers(job, gpus)
    # With any other address, or with none, workers on the CPU may each have a machine of their own.
    is_bound_here = os.environ.get("RAY_ADDRESS") == "local"
    if room is not None and is_bound_here:
        room = room.shared_by(workers)
    try:
        require_room(size, room, shard=job.scaling.shard, workers=workers)
    except StateTooLarge as error:
        if gpus or is_bound_here or job.scaling.gpu is False:
            raise
        raise StateTooLarge(f"{error} If the job is meant for GPUs elsewhere, set scaling.gpu=true.") from None
