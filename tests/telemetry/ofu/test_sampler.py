"""Tests the sampler with its back ends. The hardware is synthetic, except in the test that is marked `gpu`."""

import os
import time
from contextlib import ExitStack, closing
from statistics import fmean
from typing import NamedTuple

import pytest

from raytrain_app.config.schema import Ofu
from raytrain_app.telemetry.ofu import programs
from raytrain_app.telemetry.ofu.sampler import DrainResult, OfuSampler
from tests.support.nvidia import FOUR_GPUS, FakeGpu, assert_gone, stand_ins, started

A100 = FakeGpu("GPU-01", "NVIDIA A100", capability=8.0, activity=0, clock_mhz=1410)


def drain_until(sampler, min_samples):
    """Drains the sampler until it has given `min_samples` samples in all, or has a problem."""
    samples = []
    deadline = time.monotonic() + 30
    while time.monotonic() < deadline:
        result = sampler.drain()
        samples += result.samples
        if result.problem or len(samples) >= min_samples:
            return DrainResult(samples, result.problem)
        time.sleep(0.02)
    raise AssertionError("the sampler gave neither enough samples nor a problem")


@pytest.mark.parametrize(("backend", "capability"), [("dmon", 9.0), ("dcgm", 8.0), ("auto", 8.0)])
def test_only_the_gpus_of_the_job_are_sampled(tmp_path, monkeypatch, backend, capability):
    gpus = [gpu._replace(capability=capability) for gpu in FOUR_GPUS]
    monkeypatch.setenv("PATH", stand_ins(tmp_path, gpus))
    with closing(OfuSampler(Ofu(backend=backend), uuids=["03", "GPU-01"])) as sampler:
        samples, problem = drain_until(sampler, min_samples=4)
    assert not problem
    readings = {(sample.gpu.index, sample.activity, sample.clock_mhz, sample.gpu.max_clock_mhz) for sample in samples}
    assert readings == {(3, 40, 1003, 2000), (1, 20, 1001, 2000)}
    assert_gone(started(tmp_path))


def test_a_process_with_many_open_files_is_sampled(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", stand_ins(tmp_path, FOUR_GPUS))
    with ExitStack() as stack:
        for _ in range(1024):
            stack.enter_context(open(os.devnull))
        sampler = stack.enter_context(closing(OfuSampler(Ofu(backend="dmon"), uuids=["GPU-01"])))
        samples, problem = drain_until(sampler, min_samples=1)
    assert not problem
    assert samples[0].activity == 20


@pytest.mark.parametrize(
    ("mode", "gpus", "expected_problem"),
    [
        ("die", FOUR_GPUS, "ended with status 1: Failed to initialize NVML"),
        ("silent", FOUR_GPUS, "printed nothing"),
        ("flood", FOUR_GPUS, "floods"),
        ("steady", [A100], "no GPM counters"),
        ("steady", FOUR_GPUS[2:], "does not list the GPU 01"),
        ("absent", FOUR_GPUS, "cannot run nvidia-smi"),
    ],
)
def test_what_cannot_be_measured_is_absent_and_explained(tmp_path, monkeypatch, mode, gpus, expected_problem):
    silence_timeout_s = 0.5 if mode == "silent" else 30
    monkeypatch.setattr(programs, "_silence_timeout_s", lambda interval_s: silence_timeout_s)
    path = str(tmp_path) if mode == "absent" else stand_ins(tmp_path, gpus, mode)
    monkeypatch.setenv("PATH", path)
    with closing(OfuSampler(Ofu(backend="dmon"), uuids=["GPU-01"])) as sampler:
        samples, problem = drain_until(sampler, min_samples=1)
        assert not samples
        assert expected_problem in problem
        assert_gone(started(tmp_path))


class Measurement(NamedTuple):
    ofu: float
    calls_per_sec: float


def measure_on_gpu(work, backend, uuid):
    """Calls `work` over and over for 12 s, while the GPU is sampled."""
    import torch

    with closing(OfuSampler(Ofu(backend=backend, interval_s=1), uuids=[uuid])) as sampler:
        start = time.time()
        calls = 0
        while time.time() < start + 12:
            work()
            torch.cuda.synchronize()
            calls += 1
        samples, problem = sampler.drain()
        calls_per_sec = calls / (time.time() - start)
    assert not problem, problem
    assert len(samples) > 4
    # The first two samples are left out as warm-up.
    ofu = fmean(sample.activity * sample.clock_mhz / sample.gpu.max_clock_mhz for sample in samples[2:])
    return Measurement(ofu, calls_per_sec)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["auto", "dmon"])
def test_ofu_follows_a_real_matrix_product(backend):
    import torch

    from raytrain_app.engine.flops import peak_flops
    from tests.support.toys import make_job

    card = torch.cuda.get_device_properties(0)
    peak = peak_flops(make_job(), card.name, "bf16")
    if not peak or card.major < 9:
        pytest.skip(f"the {card.name} has no known peak or no GPM counters")

    size = 16384
    matrix = torch.randn(size, size, dtype=torch.bfloat16, device="cuda:0")
    idle = measure_on_gpu(lambda: time.sleep(0.1), backend, str(card.uuid))
    assert idle.ofu < 1
    busy = measure_on_gpu(lambda: matrix @ matrix, backend, str(card.uuid))
    flops_per_call = 2 * size**3
    assert busy.ofu == pytest.approx(100 * busy.calls_per_sec * flops_per_call / peak, abs=10)
