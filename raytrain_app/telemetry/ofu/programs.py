"""The back ends that parse a program's output: `nvidia-smi dmon`, and DCGM's `dcgmi dmon` for cards before Hopper."""

import math
import re
import threading
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

from raytrain_app.telemetry.ofu.devices import BackendUnavailable, Gpu, Sample, normalise_uuid, select_gpus
from raytrain_app.telemetry.ofu.subprocess_output import read_output, stream_lines

# nvidia-smi's id of the GPM metric for tensor activity, which it prints in the column `mmaact`.
_GPM_TENSOR_ACTIVITY = "5"
# DCGM's ids of the fields for tensor activity and for the SM clock.
_DCGM_FIELDS = "1004,100"
_HOPPER_COMPUTE_CAPABILITY = 9
# The dmon back end gives up after this many rows in a row without values.
_MAX_EMPTY_ROWS = 24
_MAX_PLAUSIBLE_CLOCK_MHZ = 100_000
# This matches one GPU in the table that `dcgmi discovery -l` prints. It captures DCGM's number and the UUID.
_DCGM_DEVICE = re.compile(r"^\|\s*(\d+)\s*\| Name:.*?Device UUID: (\S+)", re.MULTILINE | re.DOTALL)
_DCGM_READING = re.compile(r"\s*GPU\s+(?P<number>\d{1,4})\s+(?P<activity>\S+)\s+(?P<clock>\S+)\s*")


class Reading(NamedTuple):
    """One line of a program's output. `gpu_number` is that program's own, and `activity` is a percentage."""

    gpu_number: int
    activity: float
    clock_mhz: float


def sample_dmon(uuids: Collection[str], interval_s: float, stop: threading.Event) -> Iterator[Sample]:
    """Yields samples from `nvidia-smi dmon`, until `stop` is set."""
    gpus = {gpu.index: gpu for gpu in select_gpus(_list_gpus(), uuids)}
    _require_gpm_counters(gpus)
    # dmon takes only whole seconds.
    interval_s = max(1, round(interval_s))
    gpu_numbers = ",".join(map(str, gpus))
    command = ["nvidia-smi", "dmon", "--gpm-metrics", _GPM_TENSOR_ACTIVITY, "-d", str(interval_s), "-i", gpu_numbers]
    lines = stream_lines(command, stop, _silence_timeout_s(interval_s))
    yield from _to_samples(parse_dmon(lines), gpus, interval_s)


def sample_dcgm(uuids: Collection[str], interval_s: float, stop: threading.Event) -> Iterator[Sample]:
    """Yields samples from `dcgmi dmon`, until `stop` is set."""
    gpus = _by_dcgm_number(select_gpus(_list_gpus(), uuids))
    interval_ms = round(1000 * interval_s)
    gpu_numbers = ",".join(map(str, gpus))
    command = ["dcgmi", "dmon", "-e", _DCGM_FIELDS, "-d", str(interval_ms), "-i", gpu_numbers]
    lines = stream_lines(command, stop, _silence_timeout_s(interval_s))
    yield from _to_samples(parse_dcgm(lines), gpus, interval_s)


def parse_dmon_table(lines: Iterable[str]) -> Iterator[dict[str, float | None]]:
    """Yields each row of dmon's output by column name. A dash, which means no value, becomes None and never zero.

    The columns differ between drivers, so their names are read from every header.
    """
    column_names: list[str] = []
    for line in lines:
        cells = line.replace("#", " ").lower().split()
        if line.lstrip().startswith("#"):
            # A header has two lines. The one without "gpu" holds the units.
            if "gpu" in cells:
                column_names = cells
        elif column_names and len(cells) == len(column_names):
            yield {name: _parse_number(cell) for name, cell in zip(column_names, cells, strict=True)}


def parse_dmon(lines: Iterable[str]) -> Iterator[Reading]:
    """Yields the readings in the output of `nvidia-smi dmon`. It raises if that output has none to give."""
    empty_rows = 0
    for row in parse_dmon_table(lines):
        missing_columns = {"mmaact", "pclk"} - row.keys()
        if missing_columns:
            raise BackendUnavailable(f"nvidia-smi dmon prints no {min(missing_columns)} column")
        if row["gpu"] is not None and row["mmaact"] is not None and row["pclk"] is not None:
            empty_rows = 0
            yield Reading(gpu_number=int(row["gpu"]), activity=row["mmaact"], clock_mhz=row["pclk"])
        else:
            empty_rows += 1
            if empty_rows == _MAX_EMPTY_ROWS:
                raise BackendUnavailable("nvidia-smi dmon prints no values")


def parse_dcgm(lines: Iterable[str]) -> Iterator[Reading]:
    """Yields the readings in the output of `dcgmi dmon`, and skips all other lines."""
    for line in lines:
        match = _DCGM_READING.fullmatch(line)
        if not match:
            continue
        active_fraction = _parse_number(match["activity"])
        clock_mhz = _parse_number(match["clock"])
        if active_fraction is not None and clock_mhz is not None:
            yield Reading(gpu_number=int(match["number"]), activity=100 * active_fraction, clock_mhz=clock_mhz)


def _parse_number(text: str) -> float | None:
    """Returns None unless the text is a finite number."""
    try:
        value = float(text)
    except ValueError:
        return None
    return value if math.isfinite(value) else None


def _to_samples(readings: Iterable[Reading], gpus: Mapping[int, Gpu], interval_s: float) -> Iterator[Sample]:
    """Yields a sample for each plausible reading of one of `gpus`. Its interval ends when the reading arrives."""
    for gpu_number, activity, clock_mhz in readings:
        if gpu_number in gpus and 0 <= activity <= 100 and 0 <= clock_mhz < _MAX_PLAUSIBLE_CLOCK_MHZ:
            now = time.time()
            yield Sample(gpu=gpus[gpu_number], start=now - interval_s, end=now, activity=activity, clock_mhz=clock_mhz)


def _require_gpm_counters(gpus: Mapping[int, Gpu]) -> None:
    """Raises for a card that is older than Hopper, because dmon may print zeros for what it cannot measure."""
    try:
        rows = _query_gpus("index", "compute_cap")
    except BackendUnavailable:
        # Old drivers do not know the field `compute_cap`.
        return
    for index, capability_text in rows:
        if not index.isdecimal() or int(index) not in gpus:
            continue
        capability = _parse_number(capability_text)
        if capability is not None and 0 < capability < _HOPPER_COMPUTE_CAPABILITY:
            raise BackendUnavailable(f"the {gpus[int(index)].name} has no GPM counters, which came with Hopper")


def _by_dcgm_number(gpus: Iterable[Gpu]) -> dict[int, Gpu]:
    """Returns the GPUs by the numbers that DCGM gives them, which may differ from nvidia-smi's."""
    gpus_by_uuid = {normalise_uuid(gpu.uuid): gpu for gpu in gpus}
    gpus_by_number = {}
    for number, uuid in _DCGM_DEVICE.findall(read_output(["dcgmi", "discovery", "-l"])):
        gpu = gpus_by_uuid.get(normalise_uuid(uuid))
        if gpu is not None:
            gpus_by_number[int(number)] = gpu
    if len(gpus_by_number) < len(gpus_by_uuid):
        raise BackendUnavailable("DCGM does not list every GPU of this run")
    return gpus_by_number


def _list_gpus() -> list[Gpu]:
    gpus = []
    for index, uuid, name, max_clock in _query_gpus("index", "uuid", "name", "clocks.max.sm"):
        if index.isdecimal():
            gpus.append(Gpu(uuid=uuid, index=int(index), name=name, max_clock_mhz=_parse_number(max_clock) or 0))
    return gpus


def _query_gpus(*fields: str) -> list[list[str]]:
    """Returns these fields of each GPU, from nvidia-smi. Lines with another number of cells are skipped."""
    output = read_output(["nvidia-smi", f"--query-gpu={','.join(fields)}", "--format=csv,noheader,nounits"])
    rows = []
    for line in output.splitlines():
        cells = [cell.strip() for cell in line.split(",")]
        if len(cells) == len(fields):
            rows.append(cells)
    return rows


def _silence_timeout_s(interval_s: float) -> float:
    """Returns how long a program may print nothing before it is taken to hang."""
    return 10 + 3 * interval_s
