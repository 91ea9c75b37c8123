"""The back end that reads NVML's GPM counters, on Hopper and newer."""

import threading
import time
from collections.abc import Collection, Iterator
from contextlib import ExitStack, suppress
from typing import Any

import pynvml

from raytrain_app.telemetry.ofu.devices import Gpu, Sample, Unavailable, chosen

_MOST_EMPTY = 5


def nvml(uuids: Collection[str], interval_s: float, stop: threading.Event) -> Iterator[Sample]:
    try:
        with ExitStack() as stack:
            pynvml.nvmlInit()
            stack.callback(pynvml.nvmlShutdown)
            handles = {}
            for index in range(pynvml.nvmlDeviceGetCount()):
                with suppress(pynvml.NVMLError):  # another job's GPU may be closed to us
                    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
                    handles[_describe(index, handle)] = handle
            counters = [_Counter(gpu, handles[gpu], stack) for gpu in chosen(list(handles), uuids)]
            empty = 0
            while not stop.wait(interval_s):
                samples = [sample for counter in counters if (sample := counter.read())]
                if (empty := 0 if samples else empty + 1) == _MOST_EMPTY:
                    raise Unavailable("its counters give no values")
                yield from samples
    except pynvml.NVMLError as error:
        raise Unavailable(f"NVML says: {error}") from None


def _describe(index: int, handle: Any) -> Gpu:
    clock = pynvml.nvmlDeviceGetMaxClockInfo(handle, pynvml.NVML_CLOCK_SM)
    return Gpu(pynvml.nvmlDeviceGetUUID(handle), index, pynvml.nvmlDeviceGetName(handle), clock)


class _Counter:
    """A metric is the difference of two snapshots, which take turns as the earlier one."""

    def __init__(self, gpu: Gpu, handle: Any, stack: ExitStack) -> None:
        if not pynvml.nvmlGpmQueryDeviceSupport(handle).isSupportedDevice:
            raise Unavailable(f"the {gpu.name} has no GPM counters, which came with Hopper")
        self._gpu, self._handle = gpu, handle
        self._snapshots = [pynvml.nvmlGpmSampleAlloc() for _ in range(2)]
        for snapshot in self._snapshots:
            stack.callback(pynvml.nvmlGpmSampleFree, snapshot)
        pynvml.nvmlGpmSampleGet(handle, self._snapshots[0])
        self._since = time.time()

    def read(self) -> Sample | None:
        request = pynvml.c_nvmlGpmMetricsGet_t()
        request.version, request.numMetrics = pynvml.NVML_GPM_METRICS_GET_VERSION, 1
        request.sample1, request.sample2 = self._snapshots
        request.metrics[0].metricId = pynvml.NVML_GPM_METRIC_ANY_TENSOR_UTIL
        pynvml.nvmlGpmSampleGet(self._handle, self._snapshots[1])
        start, self._since = self._since, time.time()
        self._snapshots.reverse()
        metric = pynvml.nvmlGpmMetricsGet(request).metrics[0]
        if metric.nvmlReturn != pynvml.NVML_SUCCESS or not 0 <= metric.value <= 100:  # the wrapper checks neither
            return None
        clock = pynvml.nvmlDeviceGetClockInfo(self._handle, pynvml.NVML_CLOCK_SM)
        return Sample(self._gpu, start, self._since, metric.value, clock)
