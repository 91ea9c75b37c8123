"""A diffusion transformer on one GPU, under the guard and in a tuned bare loop. It needs no Ray."""

import argparse
import gc
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

from raytrain_app.config.jobfile import read_job
from raytrain_app.data.plan import DataShard
from raytrain_app.engine.flops import peak_flops
from raytrain_app.engine.loop import Trainer
from raytrain_app.engine.trainer_io import TrainerIO
from raytrain_app.job.resolved import ResolvedJob
from raytrain_app.job.resolver import resolve
from raytrain_app.models.mlp import TimeEmbedding
from raytrain_app.telemetry.ofu.sampler import OfuSampler

_CHANNELS = 4
_IMAGE_SIZE = 32
_PATCH_SIZE = 2
_PATCHES_PER_SIDE = _IMAGE_SIZE // _PATCH_SIZE
_HEAD_WIDTH = 64
_DIFFUSION_STEPS = 1000
_WARMUP_STEPS = 10


class Block(nn.Module):
    """A transformer block whose layer norms are shifted, scaled and gated by the time embedding."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.modulate = nn.Linear(width, 6 * width)
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width))

    def forward(self, tokens: Tensor, time: Tensor) -> Tensor:
        shift, scale, gate, shift2, scale2, gate2 = self.modulate(time)[:, None].chunk(6, -1)
        norm = partial(functional.layer_norm, normalized_shape=tokens.shape[-1:])
        qkv = self.qkv(norm(tokens) * (1 + scale) + shift)
        query, key, value = qkv.unflatten(-1, (3, -1, _HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value)
        tokens = tokens + gate * self.out(attended.transpose(1, 2).flatten(2))
        return tokens + gate2 * self.mlp(norm(tokens) * (1 + scale2) + shift2)


class Transformer(nn.Module):
    """At width 768 and depth 12, this has the size of Peebles and Xie's DiT-B/2."""

    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.embed = nn.Conv2d(_CHANNELS, width, kernel_size=_PATCH_SIZE, stride=_PATCH_SIZE)
        self.time = TimeEmbedding(width, 1e-3, 1.0)
        self.positions = nn.Parameter(0.02 * torch.randn(_PATCHES_PER_SIDE**2, width))
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))
        self.out = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, _CHANNELS * _PATCH_SIZE**2))

    def forward(self, noised: Tensor, t: Tensor) -> Tensor:
        tokens = self.embed(noised).flatten(2).transpose(1, 2) + self.positions
        time = functional.silu(self.time(t))
        for block in self.blocks:
            tokens = block(tokens, time)
        patches = self.out(tokens).transpose(1, 2).unflatten(2, (_PATCHES_PER_SIDE, -1))
        return functional.pixel_shuffle(patches, _PATCH_SIZE)


def guarded(resolved: ResolvedJob, device: torch.device, clock: "Clock") -> None:
    """Trains with raytrain's loop, which fetches each batch one step before it is used."""

    def batches(steps_taken: int) -> Iterator[object]:
        return clock.time_steps(iter(resolved.training_batches(DataShard(), steps_taken)), prefetched=1)

    io = TrainerIO(batches)
    Trainer(resolved.build_task(), resolved.config, device, io).run()


def bare(resolved: ResolvedJob, device: torch.device, clock: "Clock") -> None:
    """Trains with a tuned loop. Its one batch stays on the device, and the host never waits for the device."""
    train = resolved.config.train
    model = resolved.build_task().build_model().to(device)
    if train.compile:
        model.compile()
    parameters = list(model.parameters())
    optimizer = torch.optim.AdamW(parameters, lr=1e-4, weight_decay=0, fused=True)
    ema = [parameter.detach().clone() for parameter in parameters]
    clean = torch.randn(train.batch_size, _CHANNELS, _IMAGE_SIZE, _IMAGE_SIZE, device=device)
    betas = torch.linspace(1e-4, 0.02, _DIFFUSION_STEPS, device=device)
    alphas_cumprod = (1 - betas).cumprod(0)[:, None, None, None]
    for _ in clock.time_steps(iter(range(train.steps)), prefetched=0):
        t = torch.randint(_DIFFUSION_STEPS, (len(clean),), device=device)
        noise = torch.randn_like(clean)
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            predicted = model(alphas_cumprod[t].sqrt() * clean + (1 - alphas_cumprod[t]).sqrt() * noise, t)
        optimizer.zero_grad()
        functional.mse_loss(predicted.float(), noise).backward()
        nn.utils.clip_grad_norm_(parameters, max_norm=1.0)
        optimizer.step()
        with torch.no_grad():
            torch._foreach_lerp_(ema, parameters, 1e-4)


@dataclass
class Clock:
    """Times whole steps, and waits for the device only at the two ends."""

    device: torch.device
    timed_steps: int
    start: float = 0.0
    end: float = 0.0

    def time_steps(self, items: Iterator[object], prefetched: int) -> Iterator[object]:
        """Yields one item for each step of a loop that takes its items `prefetched` steps early."""
        for steps_taken, item in enumerate(items, start=-prefetched):
            if steps_taken in (_WARMUP_STEPS, _WARMUP_STEPS + self.timed_steps):
                if self.device.type == "cuda":
                    torch.cuda.synchronize(self.device)
                # At the second reading, the first one moves to `start`.
                self.start = self.end
                self.end = time.time()
            yield item


def resolve_job(folder: Path, arguments: argparse.Namespace) -> ResolvedJob:
    """Writes random latents to the folder, and returns a diffusion job on them."""
    target = np.random.default_rng(0).standard_normal(
        (4 * arguments.batch, _CHANNELS, _IMAGE_SIZE, _IMAGE_SIZE), np.float32
    )
    np.savez(folder / "latents.npz", target=target)
    size = {"width": arguments.width, "depth": arguments.depth}
    job = {
        "run": {"storage": folder},
        "task": {"use": "diffusion", "model": "benchmarks.gpu:Transformer", "model_args": size},
        "data": {"validation": 0, "sources": [{"path": folder / "latents.npz"}]},
        "train": {
            "steps": _WARMUP_STEPS + arguments.steps + 2,
            "batch_size": arguments.batch,
            "compile": arguments.compile,
        },
        "optim": {"lr": 1e-4},
        "ofu": {"interval_s": 1},
    }
    return resolve(read_job(job))


def describe_ofu(sampler: OfuSampler | None, clock: Clock) -> str:
    """Describes the GPU's utilisation during the timed steps."""
    if sampler is None:
        return "no OFU (no GPU)"
    samples, problem = sampler.drain()
    timed_samples = [sample for sample in samples if clock.start <= sample.start and sample.end <= clock.end]
    if not timed_samples:
        return f"no OFU ({problem or 'too short a run'})"
    ofu = [sample.activity * sample.clock_mhz / sample.gpu.max_clock_mhz for sample in timed_samples]
    return f"OFU {statistics.fmean(ofu):.1f}%"


def compare_loops(resolved: ResolvedJob, arguments: argparse.Namespace) -> None:
    """Prints the figures of both loops for each round, and then the ratio of their step times."""
    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda:0" if on_gpu else "cpu")
    device_name = torch.cuda.get_device_name(device) if on_gpu else "CPU"
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        model = Transformer(arguments.width, arguments.depth)
        model(torch.zeros(1, _CHANNELS, _IMAGE_SIZE, _IMAGE_SIZE), torch.zeros(1)).sum().backward()
    step_flops = counter.get_total_flops() * arguments.batch
    print(f"{sum(parameter.numel() for parameter in model.parameters()):,} parameters on {device_name}")
    peak = peak_flops(resolved.config, device_name, "bf16")
    sampler = None
    if on_gpu:
        sampler = OfuSampler(resolved.config.ofu, {str(torch.cuda.get_device_properties(device).uuid)})

    def time_loop(loop: Callable[[ResolvedJob, torch.device, Clock], None]) -> float:
        # The trainer freezes the garbage collector, which would keep the previous loop's model in memory.
        gc.unfreeze()
        gc.collect()
        if on_gpu:
            torch.cuda.reset_peak_memory_stats(device)
        clock = Clock(device, timed_steps=arguments.steps)
        loop(resolved, device, clock)
        step_seconds = (clock.end - clock.start) / arguments.steps
        figures = [
            f"{1000 * step_seconds:.1f} ms a step",
            f"MFU {step_flops / step_seconds / peak:.1%}" if peak else "no MFU",
            describe_ofu(sampler, clock),
            f"peak {torch.cuda.max_memory_allocated(device) / 2**30:.1f} GiB" if on_gpu else "no GPU memory",
        ]
        print(f"{loop.__name__:8}", ", ".join(figures))
        return step_seconds

    ratios = []
    for _ in range(arguments.rounds):
        bare_seconds = time_loop(bare)
        guarded_seconds = time_loop(guarded)
        ratios.append(guarded_seconds / bare_seconds)
    print(f"guarded over bare: {statistics.median(ratios):.3f} ({min(ratios):.3f}-{max(ratios):.3f})")
    if sampler is not None:
        sampler.close()


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("width", 768), ("depth", 12), ("batch", 256), ("steps", 60), ("rounds", 3)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--compile", action="store_true")
    arguments = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as folder:
        compare_loops(resolve_job(Path(folder), arguments), arguments)


if __name__ == "__main__":
    main()
