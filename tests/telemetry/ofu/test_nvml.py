"""Tests the NVML back end through the real pynvml, with a fake driver underneath it."""

import ctypes
import itertools
import threading
from contextlib import closing
from typing import NamedTuple

import pynvml
import pytest

from raytrain_app.telemetry.ofu.devices import BackendUnavailable, Gpu
from raytrain_app.telemetry.ofu.nvml import sample_nvml
from tests.support.nvidia import FOUR_GPUS, H100


class Snapshot(NamedTuple):
    gpu_index: int
    tick: int


def address_of(pointer):
    return ctypes.cast(pointer, ctypes.c_void_p).value


def set_address(pointer, address):
    ctypes.cast(ctypes.pointer(pointer), ctypes.POINTER(ctypes.c_void_p))[0] = address


def index_of(handle):
    """A handle's address is its GPU's index plus one, since an address of 0 would be a null pointer."""
    return address_of(handle) - 1


class FakeDriver:
    """Stands in for libnvidia-ml. Its methods are named after the C functions, and fill in the real structures."""

    def __init__(self):
        self.supports_gpm = True
        self.snapshots_freed = 0
        self._ticks = itertools.count(1)
        self._snapshots_by_address = {}

    def get_function(self, name):
        def call(*arguments):
            # `_obj` is the object behind a `ctypes.byref`.
            values = [getattr(argument, "_obj", argument) for argument in arguments]
            getattr(self, name)(*values)
            return pynvml.NVML_SUCCESS

        return call

    def nvmlDeviceGetCount_v2(self, count):
        count.value = len(FOUR_GPUS)

    def nvmlDeviceGetHandleByIndex_v2(self, index, handle):
        set_address(handle, index.value + 1)

    def nvmlDeviceGetUUID(self, handle, buffer, size):
        buffer.value = FOUR_GPUS[index_of(handle)].uuid.encode()

    def nvmlDeviceGetName(self, handle, buffer, size):
        buffer.value = FOUR_GPUS[index_of(handle)].name.encode()

    def nvmlDeviceGetMaxClockInfo(self, handle, clock_type, clock):
        clock.value = 1980

    def nvmlDeviceGetClockInfo(self, handle, clock_type, clock):
        clock.value = FOUR_GPUS[index_of(handle)].clock_mhz

    def nvmlGpmQueryDeviceSupport(self, handle, support):
        support.isSupportedDevice = self.supports_gpm

    def nvmlGpmSampleAlloc(self, snapshot):
        set_address(snapshot, 100 + next(self._ticks))

    def nvmlGpmSampleGet(self, handle, snapshot):
        self._snapshots_by_address[address_of(snapshot)] = Snapshot(index_of(handle), next(self._ticks))

    def nvmlGpmSampleFree(self, snapshot):
        self.snapshots_freed += 1

    def nvmlGpmMetricsGet(self, request):
        """Checks the request and answers it. The metric of GPU 0 always fails."""
        earlier = self._snapshots_by_address[address_of(request.sample1)]
        later = self._snapshots_by_address[address_of(request.sample2)]
        metric = request.metrics[0]
        assert request.version == 1
        assert request.numMetrics == 1
        assert metric.metricId == 5
        assert earlier.gpu_index == later.gpu_index
        assert earlier.tick < later.tick
        metric.value = FOUR_GPUS[earlier.gpu_index].activity
        metric.nvmlReturn = pynvml.NVML_ERROR_NOT_SUPPORTED if earlier.gpu_index == 0 else pynvml.NVML_SUCCESS


@pytest.fixture
def driver(monkeypatch):
    driver = FakeDriver()
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer", driver.get_function)
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlShutdown", lambda: None)
    return driver


def test_the_requested_gpus_are_sampled_without_gaps_and_a_failed_metric_is_left_out(driver):
    with closing(sample_nvml(["03", "01", "00"], interval_s=0.001, stop=threading.Event())) as stream:
        samples = list(itertools.islice(stream, 6))
    readings = [(sample.gpu.index, sample.activity, sample.clock_mhz) for sample in samples]
    assert readings == [(1, 20, 1001), (3, 40, 1003)] * 3
    assert samples[0].gpu == Gpu(uuid="GPU-01", index=1, name=H100, max_clock_mhz=1980)
    assert samples[0].end == samples[2].start
    assert driver.snapshots_freed == 6


def test_a_card_without_gpm_counters_is_refused(driver):
    driver.supports_gpm = False
    with pytest.raises(BackendUnavailable, match="no GPM counters"):
        next(sample_nvml([], interval_s=0.001, stop=threading.Event()))
