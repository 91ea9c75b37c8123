"""GPUs and their readings. A GPU is known by its UUID: CUDA, NVML and DCGM each number them their own way."""

import itertools
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass


class Unavailable(Exception):
    """A back end cannot measure, or has stopped measuring. The message says why."""


@dataclass(frozen=True)
class Gpu:
    uuid: str
    index: int
    name: str
    max_clock_mhz: float


@dataclass(frozen=True)
class Sample:
    """Activity is a percentage over the interval, in the node's own time. The clock is read at its end."""

    gpu: Gpu
    start: float
    end: float
    activity: float
    clock_mhz: float


def bare(uuid: str) -> str:
    return uuid.lower().removeprefix("gpu-")  # torch leaves the prefix out


def chosen(gpus: Sequence[Gpu], uuids: Collection[str]) -> list[Gpu]:
    """The GPUs with these UUIDs, or all of them if none is given."""
    wanted = set(map(bare, uuids))
    if missing := wanted - {bare(gpu.uuid) for gpu in gpus}:
        raise Unavailable(f"it does not list the GPU {min(missing)}, which may be a MIG slice")
    if not gpus:
        raise Unavailable("it lists no GPU")
    return [gpu for gpu in gpus if not wanted or bare(gpu.uuid) in wanted]


def short_name(name: str) -> str:
    """`H100` for "NVIDIA H100 80GB HBM3": the words up to the first with a digit, without the maker's."""
    words = [word for word in re.findall(r"[A-Za-z0-9]+", name) if word not in ("NVIDIA", "Tesla", "GeForce")]
    plain = list(itertools.takewhile(str.isalpha, words))
    return "_".join(words[: len(plain) + 1]) or "GPU"
