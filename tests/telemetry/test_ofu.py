"""OFU, from the programs' output and NVML's structures to the row. The hardware is synthetic."""

import ctypes
import itertools
import subprocess
import sys
import threading
import time
from contextlib import closing, suppress

import pynvml
import pytest
from hypothesis import given
from hypothesis import strategies as st

from raytrain_app.config.schema import Ofu
from raytrain_app.core.metrics import LossSums, RankMetrics
from raytrain_app.telemetry.ofu import programs
from raytrain_app.telemetry.ofu.aggregator import OfuAggregator
from raytrain_app.telemetry.ofu.devices import Gpu, Sample, Unavailable, short_name
from raytrain_app.telemetry.ofu.nvml import nvml
from raytrain_app.telemetry.ofu.sampler import OfuSampler
from tests.support.nvidia import H100, assert_gone, stand_ins, started

FOUR = [(f"GPU-0{n}", H100, 9.0, 10 * (n + 1), 1000 + n) for n in range(4)]


def test_real_captures(robots):
    def capture(name):
        return (robots.parent / "dmon" / f"{name}.txt").read_text().splitlines()

    assert list(programs.parse_dmon(capture("gpm_8gpu_idle"))) == [(n, 0, 210) for n in range(1, 8)]  # 0 has a dash
    for name, first_clock in (("default_r535", 1665), ("legacy_2016", 1683), ("date_time_2024", 1695)):
        rows = list(programs.dmon_rows(capture(name)))
        assert len(rows) == sum(bool(line.strip()) for line in capture(name)) - 2
        assert (rows[0]["gpu"], rows[0]["pclk"]) == (0, first_clock)
        with pytest.raises(Unavailable, match="no mmaact column"):
            list(programs.parse_dmon(capture(name)))


WORDS = st.sampled_from(["#", "gpu", "GPU", "mmaact", "pclk", "-", "nan", "inf", "1e999", "0", "7", "²"]) | st.text(
    max_size=4
)


@given(st.lists(st.lists(WORDS, max_size=4).map(" ".join), max_size=12))
def test_junk_never_hides_or_spoils_what_follows(junk):
    assert list(programs.parse_dcgm([*junk, "GPU 3  0.25  1410"]))[-1] == (3, 25, 1410)
    with suppress(Unavailable):
        assert list(programs.parse_dmon([*junk, "# PCLK gpu MMAACT ", "# MHz Idx %", "", " 1500 2 40 "]))[-1] == (
            2,
            40,
            1500,
        )


def test_short_names():
    names = [H100, "NVIDIA A100-SXM4-80GB", "Tesla V100-PCIE-16GB", "NVIDIA B200", "NVIDIA GeForce RTX 4090"]
    assert list(map(short_name, names)) == ["H100", "A100", "V100", "B200", "RTX_4090"]


def until(sampler, enough):
    samples, deadline = [], time.monotonic() + 30
    while time.monotonic() < deadline:
        new, problem = sampler.drain()
        if problem or enough(samples := samples + new):
            return samples, problem
        time.sleep(0.02)
    raise AssertionError("the sampler neither measured nor complained")


@pytest.mark.parametrize(("backend", "capability"), [("dmon", 9.0), ("dcgm", 8.0), ("auto", 8.0)])
def test_of_four_gpus_only_the_jobs_3_and_1_count(tmp_path, monkeypatch, backend, capability):
    monkeypatch.setenv("PATH", stand_ins(tmp_path, [(*gpu[:2], capability, *gpu[3:]) for gpu in FOUR]))
    with closing(OfuSampler(Ofu(backend=backend), ["03", "GPU-01"])) as sampler:
        samples, problem = until(sampler, lambda samples: len(samples) >= 4)
    assert not problem
    assert {(s.gpu.index, s.activity, s.clock_mhz, s.gpu.max_clock_mhz) for s in samples} == {
        (3, 40, 1003, 2000),
        (1, 20, 1001, 2000),
    }
    assert_gone(started(tmp_path))


@pytest.mark.parametrize(
    ("mode", "gpus", "words"),
    [
        ("die", FOUR, "ended with status 1: Failed to initialize NVML"),
        ("silent", FOUR, "printed nothing"),
        ("flood", FOUR, "floods"),
        ("steady", [("GPU-01", "NVIDIA A100", 8.0, 0, 1410)], "no GPM counters"),
        ("steady", FOUR[2:], "does not list the GPU 01"),
        ("absent", FOUR, "cannot run nvidia-smi"),
    ],
)
def test_what_cannot_be_measured_is_absent_and_explained(tmp_path, monkeypatch, mode, gpus, words):
    monkeypatch.setattr(programs, "_patience", lambda interval: 0.5 if mode == "silent" else 30)
    monkeypatch.setenv("PATH", str(tmp_path) if mode == "absent" else stand_ins(tmp_path, gpus, mode))
    with closing(OfuSampler(Ofu(backend="dmon"), ["GPU-01"])) as sampler:
        samples, problem = until(sampler, bool)
        assert not samples and words in problem
        assert_gone(started(tmp_path))


def test_the_program_does_not_outlive_a_killed_sampler(tmp_path):
    stand_ins(tmp_path, FOUR, "silent")
    code = "import sys, threading; from raytrain_app.telemetry.ofu.child import follow\n"
    code += "for line in follow([sys.argv[1], 'dmon'], threading.Event(), 60): print(line, flush=True)"
    with subprocess.Popen([sys.executable, "-c", code, tmp_path / "nvidia-smi"], stdout=subprocess.PIPE) as process:
        assert b"mmaact" in process.stdout.readline()
        process.kill()
    assert_gone(started(tmp_path))


class Driver:
    """Stands in for libnvidia-ml under the real Python wrapper, and fills in its real structures."""

    def __init__(self, supported=True):
        self.supported, self.clock, self.snapshots, self.freed = supported, itertools.count(1), {}, 0

    def call(self, name, *arguments):
        values = [getattr(each, "_obj", each) for each in arguments]
        gpu = ctypes.cast(values[0], ctypes.c_void_p).value if isinstance(values[0], pynvml.c_nvmlDevice_t) else None
        if name == "nvmlDeviceGetCount_v2":
            values[0].value = 4
        elif name in ("nvmlDeviceGetHandleByIndex_v2", "nvmlGpmSampleAlloc"):
            address = values[0].value + 1 if "Handle" in name else 100 + next(self.clock)
            ctypes.cast(ctypes.pointer(values[-1]), ctypes.POINTER(ctypes.c_void_p))[0] = address
        elif name in ("nvmlDeviceGetUUID", "nvmlDeviceGetName"):
            values[1].value = FOUR[gpu - 1]["Name" in name].encode()
        elif "ClockInfo" in name:
            values[2].value = 1980 if "Max" in name else FOUR[gpu - 1][4]
        elif name == "nvmlGpmQueryDeviceSupport":
            values[1].isSupportedDevice = self.supported
        elif name == "nvmlGpmSampleGet":
            self.snapshots[ctypes.cast(values[1], ctypes.c_void_p).value] = (gpu, next(self.clock))
        elif name == "nvmlGpmMetricsGet":
            request = values[0]
            first, second = (
                self.snapshots[ctypes.cast(each, ctypes.c_void_p).value] for each in (request.sample1, request.sample2)
            )
            assert (request.version, request.numMetrics, request.metrics[0].metricId) == (1, 1, 5)
            assert first[0] == second[0] and first[1] < second[1]
            request.metrics[0].value = FOUR[first[0] - 1][3]
            request.metrics[0].nvmlReturn = pynvml.NVML_ERROR_NOT_SUPPORTED if first[0] == 1 else pynvml.NVML_SUCCESS
        else:
            assert name == "nvmlGpmSampleFree"
            self.freed += 1
        return pynvml.NVML_SUCCESS

    def install(self, monkeypatch):
        monkeypatch.setattr(
            pynvml, "_nvmlGetFunctionPointer", lambda name: lambda *arguments: self.call(name, *arguments)
        )
        for name in ("nvmlInit", "nvmlShutdown"):
            monkeypatch.setattr(pynvml, name, lambda: None)
        return self


def test_nvml(monkeypatch):
    driver = Driver().install(monkeypatch)
    with closing(nvml(["03", "01", "00"], 0.001, threading.Event())) as stream:
        samples = list(itertools.islice(stream, 6))
    assert [(s.gpu.index, s.activity, s.clock_mhz) for s in samples] == [
        (1, 20, 1001),
        (3, 40, 1003),
    ] * 3  # 0's metric fails
    assert (samples[0].gpu, samples[0].end, driver.freed) == (Gpu("GPU-01", 1, H100, 1980), samples[2].start, 6)
    driver.supported = False
    with pytest.raises(Unavailable, match="no GPM counters"):
        next(nvml([], 0.001, threading.Event()))


def test_warm_up_is_discarded_and_pauses_are_kept_apart():
    fast, slow = Gpu("a", 0, H100, 2000), Gpu("b", 1, "NVIDIA B200", 1000)
    aggregator = OfuAggregator(None)
    readings = [(0, 99, 2000), (10, 50, 2000), (20, 30, 1000), (30, 4, 2000), (40, 8, 2000), (50, 77, 2000)]
    aggregator.add("one", [Sample(fast, start, start + 10, activity, clock) for start, activity, clock in readings])
    aggregator.add("two", [Sample(slow, 1010, 1020, 10, 1000)])  # this node's clock is far ahead
    pauses = [("checkpoint", 15, 15.1), ("validation", 32, 38), ("checkpoint", 41, 45)]
    one = RankMetrics(9, 0, 2, LossSums.zeros(1, 1), node="one", warm_since=5, sent_at=55, pauses=pauses)
    two = RankMetrics(9, 1, 2, LossSums.zeros(1, 1), node="two", warm_since=1005, sent_at=1055)
    assert aggregator.row([one, two]) == pytest.approx(
        {
            **dict.fromkeys(["ofu/H100", "ofu_node/one", "ofu_gpu/one/0"], (50 + 15) / 2),
            **dict.fromkeys(["ofu/B200", "ofu_node/two", "ofu_gpu/two/1", "ofu/slowest"], 10),
            "ofu/overall": 25,
            "ofu/mmaact": 30,
            "ofu/avg_pclk_mhz": 4000 / 3,
            "ofu/max_clock_mhz": 5000 / 3,
            "ofu/num_samples": 3,
            "ofu/validation": 4,
            "ofu/checkpoint": 8,
        }
    )
    one.pauses, one.sent_at = [], 61
    assert aggregator.row([one, two]) == {}  # it waits for the other node
    aggregator.add("two", [Sample(slow, 1020, 1030, 13, 1000)])
    assert aggregator.row([one, two])["ofu/overall"] == (77 + 13) / 2
    assert aggregator.row([one, two]) == {}


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["auto", "dmon"])
def test_ofu_follows_a_real_matrix_product(backend):
    import torch

    from raytrain_app.engine.flops import peak_flops
    from tests.support.toys import make_job

    card = torch.cuda.get_device_properties(0)
    if not (peak := peak_flops(make_job(), card.name, "bf16")) or card.major < 9:
        pytest.skip(f"the {card.name} has no known peak or no GPM counters")

    def measure(work):
        with closing(OfuSampler(Ofu(backend=backend, interval_s=1), [str(card.uuid)])) as sampler:
            start, count = time.time(), 0
            while time.time() < start + 12:
                work()
                torch.cuda.synchronize()
                count += 1
            samples, problem = sampler.drain()
            rate = count / (time.time() - start)
        assert not problem and len(samples) > 4, problem
        return sum(s.activity * s.clock_mhz / s.gpu.max_clock_mhz for s in samples[2:]) / len(samples[2:]), rate

    matrix = torch.randn(16384, 16384, dtype=torch.bfloat16, device="cuda:0")
    assert measure(lambda: time.sleep(0.1))[0] < 1
    ofu, rate = measure(lambda: matrix @ matrix)
    assert ofu == pytest.approx(100 * rate * 2 * 16384**3 / peak, abs=10)
