"""The back ends that read a program's output: `nvidia-smi dmon`, and DCGM's `dcgmi dmon` for cards before Hopper."""

import math
import re
import threading
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress

from raytrain_app.telemetry.ofu.child import ask, follow
from raytrain_app.telemetry.ofu.devices import Gpu, Sample, Unavailable, bare, chosen

Reading = tuple[int, float, float]  # a GPU's number, its tensor activity in percent, and its clock
_MOST_EMPTY_ROWS = 24


def dmon(uuids: Collection[str], interval_s: float, stop: threading.Event) -> Iterator[Sample]:
    gpus = {gpu.index: gpu for gpu in chosen(_listed(), uuids)}
    capabilities: list[list[str]] = []
    with suppress(Unavailable):  # old drivers lack this field
        capabilities = _query("index,compute_cap")
    for index, capability in capabilities:
        # An older card may print zeros for what it cannot measure.
        if index.isdecimal() and int(index) in gpus and 0 < (number(capability) or 0) < 9:
            raise Unavailable(f"the {gpus[int(index)].name} has no GPM counters, which came with Hopper")
    seconds = max(1, round(interval_s))
    command = ["nvidia-smi", "dmon", "--gpm-metrics", "5", "-d", str(seconds), "-i", ",".join(map(str, gpus))]
    yield from _samples(parse_dmon(follow(command, stop, _patience(seconds))), gpus, seconds)


def dcgm(uuids: Collection[str], interval_s: float, stop: threading.Event) -> Iterator[Sample]:
    by_uuid = {bare(gpu.uuid): gpu for gpu in chosen(_listed(), uuids)}
    found = re.findall(r"^\|\s*(\d+)\s*\| Name:.*?Device UUID: (\S+)", ask(["dcgmi", "discovery", "-l"]), re.M | re.S)
    gpus = {int(entity): by_uuid[bare(uuid)] for entity, uuid in found if bare(uuid) in by_uuid}
    if len(gpus) < len(by_uuid):
        raise Unavailable("DCGM does not list every GPU of this run")
    command = ["dcgmi", "dmon", "-e", "1004,100", "-d", str(round(1000 * interval_s)), "-i", ",".join(map(str, gpus))]
    yield from _samples(parse_dcgm(follow(command, stop, _patience(interval_s))), gpus, interval_s)


def dmon_rows(lines: Iterable[str]) -> Iterator[dict[str, float | None]]:
    """Columns differ between drivers, so they are found by name, in every header. A dash is None, never zero."""
    names: list[str] = []
    for line in lines:
        cells = line.replace("#", " ").lower().split()
        if line.lstrip().startswith("#"):
            names = cells if "gpu" in cells else names
        elif names and len(cells) == len(names):
            yield dict(zip(names, map(number, cells), strict=True))


def parse_dmon(lines: Iterable[str]) -> Iterator[Reading]:
    empty = 0
    for row in dmon_rows(lines):
        if missing := {"mmaact", "pclk"} - row.keys():
            raise Unavailable(f"nvidia-smi dmon prints no {min(missing)} column")
        if row["gpu"] is not None and row["mmaact"] is not None and row["pclk"] is not None:
            empty = 0
            yield int(row["gpu"]), row["mmaact"], row["pclk"]
        elif (empty := empty + 1) == _MOST_EMPTY_ROWS:
            raise Unavailable("nvidia-smi dmon prints no values")


def parse_dcgm(lines: Iterable[str]) -> Iterator[Reading]:
    for line in lines:
        if match := re.fullmatch(r"\s*GPU\s+(\d{1,4})\s+(\S+)\s+(\S+)\s*", line):
            activity, clock = number(match[2]), number(match[3])
            if activity is not None and clock is not None:
                yield int(match[1]), 100 * activity, clock


def number(text: str) -> float | None:
    with suppress(ValueError):
        return value if math.isfinite(value := float(text)) else None
    return None


def _samples(readings: Iterable[Reading], gpus: dict[int, Gpu], interval_s: float) -> Iterator[Sample]:
    for index, activity, clock in readings:
        if index in gpus and 0 <= activity <= 100 and 0 <= clock < 100_000:
            yield Sample(gpus[index], time.time() - interval_s, time.time(), activity, clock)


def _listed() -> list[Gpu]:
    rows = _query("index,uuid,name,clocks.max.sm")
    return [Gpu(uuid, int(index), name, number(clock) or 0) for index, uuid, name, clock in rows if index.isdecimal()]


def _query(fields: str) -> list[list[str]]:
    text = ask(["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader,nounits"])
    rows = ([cell.strip() for cell in line.split(",")] for line in text.splitlines())
    return [row for row in rows if len(row) == fields.count(",") + 1]


def _patience(interval_s: float) -> float:
    return 10 + 3 * interval_s
