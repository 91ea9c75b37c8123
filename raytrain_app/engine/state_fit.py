"""Refuses a state that does not fit a worker, and says which setting or number of workers would make it fit."""

import bisect
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

from raytrain_app.config.schema import Job
from raytrain_app.core.contract import Task
from raytrain_app.core.notes import Note
from raytrain_app.core.preview import preserved_generators, without_weights
from raytrain_app.engine.memory import is_oom
from raytrain_app.engine.parallel.group import Group
from raytrain_app.engine.state_size import SHARD_SETTINGS, StateSize, format_bytes
from raytrain_app.errors import JobError, RunFailed
from raytrain_app.finetune.adapt import adapt

# A setting is suggested only if it leaves a fifth of the memory for activations.
_MAX_SUGGESTED_SHARE = 0.8
_MAX_SUGGESTED_WORKERS = 1024
# A root that is smaller than this is not worth a warning, whatever its share of the model.
_LARGE_ROOT_BYTES = 2**28
_MAX_ERROR_LENGTH = 300


class StateTooLarge(JobError):
    """The state alone is larger than a worker's memory."""


class Room(NamedTuple):
    """The memory that one worker can have."""

    capacity: int
    # This names whose memory it is, as in "the NVIDIA L4".
    owner: str
    is_host: bool = False

    @classmethod
    def of(cls, device: torch.device) -> "Room | None":
        """Returns None if the system does not say."""
        if device.type == "cuda":
            properties = torch.cuda.get_device_properties(device)
            share = torch.cuda.get_per_process_memory_fraction(device)
            return cls(int(properties.total_memory * share), f"the {properties.name}")
        capacity = host_bytes("MemTotal", "SwapTotal")
        return None if capacity is None else cls(capacity, "this machine", is_host=True)

    def shared_by(self, workers: int) -> "Room":
        if workers == 1 or not self.is_host:
            return self
        return self._replace(capacity=self.capacity // workers, owner=f"each of {self.owner}'s {workers} workers")


def host_bytes(*fields: str) -> int | None:
    """Returns the sum of these fields of Linux's meminfo, within a container's limit. It is None on other systems."""
    amounts = []
    with suppress(OSError):
        lines = [line.split() for line in Path("/proc/meminfo").read_text().splitlines()]
        amounts.append(sum(1024 * int(line[1]) for line in lines if line[0].rstrip(":") in fields))
    # Without a limit, this file holds the word "max".
    with suppress(OSError, ValueError):
        amounts.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(amounts, default=None)


def require_room(size: StateSize, room: Room | None, *, shard: str, workers: int) -> None:
    """Raises StateTooLarge if the state cannot fit, whatever the batch."""
    if room is not None and size.at_least().state_bytes(shard, workers) > room.capacity:
        description = _describe(size, room, shard, workers)
        raise StateTooLarge(f"The model does not fit. {description} {advise(size, room, workers)}")


def advise(size: StateSize, room: Room, workers: int) -> str:
    """Returns sentences that name the mildest setting that fits these workers, or else the fewest workers that do."""

    def fits(shard: str, count: int) -> bool:
        return size.peak_bytes(shard, count) <= _MAX_SUGGESTED_SHARE * room.capacity

    for shard in SHARD_SETTINGS:
        if fits(shard, workers):
            return f"Set scaling.shard={shard}, which needs {format_bytes(size.peak_bytes(shard, workers))}."
    counts = range(workers + 1, _MAX_SUGGESTED_WORKERS + 1)
    position = bisect.bisect_left(counts, True, key=lambda count: any(fits(shard, count) for shard in SHARD_SETTINGS))
    smaller_state = "train fewer weights with finetune.lora or finetune.freeze"
    if size.has_ema:
        smaller_state = f"set train.ema_decay=null, or {smaller_state}"
    if position == len(counts):
        return (
            f"No number of such workers would do, because a step under `shard: full` gathers about "
            f"{format_bytes(size.gathered_bytes('full', 2))}. Name smaller blocks in scaling.blocks, give the workers "
            f"more memory, or {smaller_state}."
        )
    count = counts[position]
    shard = next(shard for shard in SHARD_SETTINGS if fits(shard, count))
    machines = " Workers on one machine share its memory, so that takes more machines." if room.is_host else ""
    return (
        f"Set scaling.shard={shard} and scaling.workers={count}, which needs "
        f"{format_bytes(size.peak_bytes(shard, count))} for each worker.{machines} For fewer workers, {smaller_state}."
    )


def preview_size(task: Task, job: Job, device: torch.device) -> StateSize | None:
    """Returns the size of the state without building the model's weights, or None if that cannot be done."""
    model = without_weights(task.preview_model())
    if model is None or any(map(nn.parameter.is_lazy, model.parameters())):
        return None
    # Some of peft's initialisations need real values. Any mistake in the job shows when the model is built.
    with suppress(Exception), preserved_generators():
        adapt(model, job.finetune)
        return StateSize.of(model, job, device)
    return None


class StateFit:
    """Judges one rank's memory at the start of a run. No method runs a collective."""

    def __init__(self, task: Task, config: Job, device: torch.device, group: Group) -> None:
        self._task = task
        self._config = config
        self._device = device
        self._group = group
        self._size: StateSize | None = None

    def check(self, model: nn.Module) -> None:
        """Call it with the newly built model, before that is moved to the device."""
        self._size = StateSize.of(model, self._config, self._device)
        require_room(self._size, self._room(), shard=self._config.scaling.shard, workers=self._group.world_size)

    def notes(self) -> list[Note]:
        """Returns the doubts about sharding this model fully."""
        assert self._size is not None
        root_bytes = self._size.root.weight_bytes
        if root_bytes < max(_LARGE_ROOT_BYTES, self._size.weight_bytes / 2):
            return []
        text = (
            f"{format_bytes(root_bytes)} of task.model's {format_bytes(self._size.weight_bytes)} of weights lie in no "
            "block, so every worker gathers them for the whole of each pass. Name its layers in scaling.blocks."
        )
        return [Note(text)]

    @contextmanager
    def explaining(self, when: str) -> Iterator[None]:
        """Turns an out-of-memory error in the body into a RunFailed that says what would fit."""
        try:
            yield
        except Exception as error:
            if not is_oom(error) or isinstance(error, _Explained):
                raise
            raise self.explain(error, when) from error

    def explain(self, error: Exception, when: str) -> RunFailed:
        # An error from another rank has that rank's traceback in front of its message.
        *_, cause = str(error).strip().splitlines() or [type(error).__name__]
        shard = self._config.scaling.shard
        workers = self._group.world_size
        size = self._size or preview_size(self._task, self._config, self._device)
        room = self._room()
        if size is None or room is None:
            advice = "Give the workers more memory, or divide the state between several with scaling.shard=full."
        else:
            # The present setting has just proved too large, whatever else may be using the memory.
            proven = room._replace(capacity=min(room.capacity, size.peak_bytes(shard, workers)))
            advice = f"{_describe(size, room, shard, workers)} {advise(size, proven, workers)}"
        subject = "A worker" if isinstance(error, RunFailed) else f"Rank {self._group.rank} failed, because it"
        return _Explained(f"{subject} ran out of memory {when}. {advice}\n{cause[:_MAX_ERROR_LENGTH]}")

    def _room(self) -> Room | None:
        room = Room.of(self._device)
        workers_on_machine = min(int(os.environ.get("LOCAL_WORLD_SIZE", "1")), self._group.world_size)
        return None if room is None else room.shared_by(workers_on_machine)


class _Explained(RunFailed):
    """An out-of-memory error that already has its advice."""


def _describe(size: StateSize, room: Room, shard: str, workers: int) -> str:
    noun = "worker" if workers == 1 else "workers"
    return (
        f"With `scaling.shard: {shard}` on {workers} {noun}, a worker's weights and training state take "
        f"{format_bytes(size.state_bytes(shard, workers))}, and {room.owner} has {format_bytes(room.capacity)}."
    )
