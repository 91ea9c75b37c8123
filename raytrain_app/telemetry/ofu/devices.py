"""GPUs and their samples. A GPU is identified by its UUID, because CUDA, NVML and DCGM number GPUs differently."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

_BRAND_WORDS = ("NVIDIA", "Tesla", "GeForce")


class BackendUnavailable(Exception):
    """A back end cannot measure, or has stopped measuring. The message says why."""


@dataclass(frozen=True)
class Gpu:
    """One GPU of a node. `index` is its number in NVML and nvidia-smi, and `max_clock_mhz` is 0 if it is unknown."""

    uuid: str
    index: int
    name: str
    max_clock_mhz: float


@dataclass(frozen=True)
class Sample:
    """One measurement of a GPU over an interval."""

    gpu: Gpu
    # The interval, as `time.time()` on the GPU's node.
    start: float
    end: float
    # The percentage of the interval in which the tensor cores were active.
    activity: float
    # The SM clock at the end of the interval.
    clock_mhz: float


def normalise_uuid(uuid: str) -> str:
    """Returns a form in which UUIDs can be compared. NVIDIA's tools put "GPU-" in front, and torch does not."""
    return uuid.lower().removeprefix("gpu-")


def select_gpus(gpus: Sequence[Gpu], uuids: Collection[str]) -> list[Gpu]:
    """Returns the GPUs that have these UUIDs, or all of them if `uuids` is empty."""
    requested_uuids = {normalise_uuid(uuid) for uuid in uuids}
    missing_uuids = requested_uuids - {normalise_uuid(gpu.uuid) for gpu in gpus}
    if missing_uuids:
        raise BackendUnavailable(f"it does not list the GPU {min(missing_uuids)}, which may be a MIG slice")
    if not gpus:
        raise BackendUnavailable("it lists no GPU")
    if not requested_uuids:
        return list(gpus)
    return [gpu for gpu in gpus if normalise_uuid(gpu.uuid) in requested_uuids]


def short_name(name: str) -> str:
    """Returns a card's name for a metric key, such as "H100" for "NVIDIA H100 80GB HBM3".

    It leaves out the brand, and ends with the first word that has a digit.
    """
    words = []
    for word in re.findall(r"[A-Za-z0-9]+", name):
        if word in _BRAND_WORDS:
            continue
        words.append(word)
        if not word.isalpha():
            break
    return "_".join(words) or "GPU"
