"""The back end that reads NVML's GPU performance monitoring (GPM) counters, which Hopper and newer cards have."""

import threading
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import pynvml

from raytrain_app.telemetry.ofu.devices import BackendUnavailable, Gpu, Sample, select_gpus

# The back end gives up after this many intervals in a row in which no GPU gave a value.
_MAX_EMPTY_INTERVALS = 5


def sample_nvml(uuids: Collection[str], interval_s: float, stop: threading.Event) -> Iterator[Sample]:
    """Yields a sample of each GPU in each interval, until `stop` is set."""
    try:
        with ExitStack() as cleanup:
            pynvml.nvmlInit()
            cleanup.callback(pynvml.nvmlShutdown)
            handles = _gpu_handles()
            gpus = select_gpus(list(handles), uuids)
            counters = [_TensorCounter(gpu, handles[gpu], cleanup) for gpu in gpus]
            yield from _poll_counters(counters, interval_s, stop)
    except pynvml.NVMLError as error:
        raise BackendUnavailable(f"NVML says: {error}") from None


def _gpu_handles() -> dict[Gpu, Any]:
    """Returns NVML's handle for each GPU that this process can open."""
    handles = {}
    for index in range(pynvml.nvmlDeviceGetCount()):
        # This process may have no access to a GPU that belongs to another job.
        with suppress(pynvml.NVMLError):
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            gpu = Gpu(
                uuid=pynvml.nvmlDeviceGetUUID(handle),
                index=index,
                name=pynvml.nvmlDeviceGetName(handle),
                max_clock_mhz=pynvml.nvmlDeviceGetMaxClockInfo(handle, pynvml.NVML_CLOCK_SM),
            )
            handles[gpu] = handle
    return handles


class _TensorCounter:
    """Reads one GPU's tensor activity. NVML computes it from two snapshots of the counters, which `cleanup` frees."""

    def __init__(self, gpu: Gpu, handle: Any, cleanup: ExitStack) -> None:
        if not pynvml.nvmlGpmQueryDeviceSupport(handle).isSupportedDevice:
            raise BackendUnavailable(f"the {gpu.name} has no GPM counters, which came with Hopper")
        self._gpu = gpu
        self._handle = handle
        self._snapshots = [pynvml.nvmlGpmSampleAlloc() for _ in range(2)]
        for snapshot in self._snapshots:
            cleanup.callback(pynvml.nvmlGpmSampleFree, snapshot)
        pynvml.nvmlGpmSampleGet(handle, self._snapshots[0])
        self._last_snapshot_at = time.time()

    def read(self) -> Sample | None:
        """Returns the sample for the time since the last call, or None if NVML gives no valid value."""
        earlier_snapshot, later_snapshot = self._snapshots
        pynvml.nvmlGpmSampleGet(self._handle, later_snapshot)
        start = self._last_snapshot_at
        end = time.time()
        # The next interval starts at the later snapshot, and overwrites the earlier one.
        self._snapshots.reverse()
        self._last_snapshot_at = end

        request = pynvml.c_nvmlGpmMetricsGet_t()
        request.version = pynvml.NVML_GPM_METRICS_GET_VERSION
        request.numMetrics = 1
        request.sample1 = earlier_snapshot
        request.sample2 = later_snapshot
        request.metrics[0].metricId = pynvml.NVML_GPM_METRIC_ANY_TENSOR_UTIL
        metric = pynvml.nvmlGpmMetricsGet(request).metrics[0]
        # pynvml checks neither the status of the single metric nor its range.
        if metric.nvmlReturn != pynvml.NVML_SUCCESS or not 0 <= metric.value <= 100:
            return None
        clock_mhz = pynvml.nvmlDeviceGetClockInfo(self._handle, pynvml.NVML_CLOCK_SM)
        return Sample(gpu=self._gpu, start=start, end=end, activity=metric.value, clock_mhz=clock_mhz)


def _poll_counters(counters: Sequence[_TensorCounter], interval_s: float, stop: threading.Event) -> Iterator[Sample]:
    empty_intervals = 0
    while not stop.wait(interval_s):
        readings = [counter.read() for counter in counters]
        samples = [sample for sample in readings if sample is not None]
        if samples:
            empty_intervals = 0
        else:
            empty_intervals += 1
        if empty_intervals == _MAX_EMPTY_INTERVALS:
            raise BackendUnavailable("its counters give no values")
        yield from samples
