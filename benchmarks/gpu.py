"""A diffusion transformer on one GPU, under the guard and in a tuned bare loop. It needs no Ray."""

import argparse
import gc
import statistics
import tempfile
import time
from collections.abc import Iterator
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
from raytrain_app.data.prepare import run_in_process
from raytrain_app.engine.flops import peak_flops
from raytrain_app.engine.loop import Trainer
from raytrain_app.engine.trainer_io import TrainerIO
from raytrain_app.job.resolved import ResolvedJob
from raytrain_app.job.resolver import JobResolver
from raytrain_app.models.mlp import TimeEmbedding
from raytrain_app.telemetry.ofu.sampler import OfuSampler

_CHANNELS, _SIDE, _PATCH, _HEAD = 4, 32, 2, 64
_WARM = 10


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.modulate, self.qkv, self.out = (
            nn.Linear(width, 6 * width),
            nn.Linear(width, 3 * width),
            nn.Linear(width, width),
        )
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width))

    def forward(self, tokens: Tensor, time: Tensor) -> Tensor:
        shift, scale, gate, shift2, scale2, gate2 = self.modulate(time)[:, None].chunk(6, -1)
        norm = partial(functional.layer_norm, normalized_shape=tokens.shape[-1:])
        heads = self.qkv(norm(tokens) * (1 + scale) + shift).unflatten(-1, (3, -1, _HEAD)).permute(2, 0, 3, 1, 4)
        tokens = tokens + gate * self.out(functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))
        return tokens + gate2 * self.mlp(norm(tokens) * (1 + scale2) + shift2)


class Transformer(nn.Module):
    """At width 768 and depth 12, the size of Peebles and Xie's DiT-B/2."""

    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.embed, self.time = nn.Conv2d(_CHANNELS, width, _PATCH, _PATCH), TimeEmbedding(width, 1e-3, 1.0)
        self.places = nn.Parameter(0.02 * torch.randn((_SIDE // _PATCH) ** 2, width))
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))
        self.out = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, _CHANNELS * _PATCH**2))

    def forward(self, noised: Tensor, t: Tensor) -> Tensor:
        tokens, time = self.embed(noised).flatten(2).transpose(1, 2) + self.places, functional.silu(self.time(t))
        for block in self.blocks:
            tokens = block(tokens, time)
        return functional.pixel_shuffle(self.out(tokens).transpose(1, 2).unflatten(2, (_SIDE // _PATCH, -1)), _PATCH)


def guarded(resolved: ResolvedJob, device: torch.device, clock: "Clock") -> None:
    host = TrainerIO(lambda step: clock.around(iter(resolved.training_batches(DataShard(), step)), ahead=1))
    Trainer(resolved.build_task(), resolved.config, device, host).run()


def bare(resolved: ResolvedJob, device: torch.device, clock: "Clock") -> None:
    """Its one batch stays on the device, and it never waits for that."""
    model, compiled = resolved.build_task().build_model().to(device), resolved.config.train.compile
    if compiled:
        model.compile()
    live = list(model.parameters())
    optimizer, ema = torch.optim.AdamW(live, 1e-4, weight_decay=0, fused=True), [p.detach().clone() for p in live]
    clean = torch.randn(resolved.config.train.batch_size, _CHANNELS, _SIDE, _SIDE, device=device)
    signal = (1 - torch.linspace(1e-4, 0.02, 1000, device=device)).cumprod(0)[:, None, None, None]
    for _ in clock.around(iter(range(resolved.config.train.steps)), ahead=0):
        t, noise = torch.randint(1000, (len(clean),), device=device), torch.randn_like(clean)
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            predicted = model(signal[t].sqrt() * clean + (1 - signal[t]).sqrt() * noise, t)
        optimizer.zero_grad()
        functional.mse_loss(predicted.float(), noise).backward()
        nn.utils.clip_grad_norm_(live, 1.0)
        optimizer.step()
        with torch.no_grad():
            torch._foreach_lerp_(ema, live, 1e-4)


@dataclass
class Clock:
    """Times whole steps, and waits for the device only at the two ends."""

    device: torch.device
    timed: int
    start: float = 0.0
    end: float = 0.0

    def around(self, items: Iterator[object], ahead: int) -> Iterator[object]:
        for number, item in enumerate(items, -ahead):
            if number in (_WARM, _WARM + self.timed):
                if self.device.type == "cuda":
                    torch.cuda.synchronize(self.device)
                self.start, self.end = self.end, time.time()
            yield item


def build(folder: Path, arguments: argparse.Namespace) -> ResolvedJob:
    target = np.random.default_rng(0).standard_normal((4 * arguments.batch, _CHANNELS, _SIDE, _SIDE), np.float32)
    np.savez(folder / "latents.npz", target=target)
    size = {"width": arguments.width, "depth": arguments.depth}
    job = {
        "run": {"storage": folder},
        "task": {"use": "diffusion", "model": "benchmarks.gpu:Transformer", "model_args": size},
        "data": {"validation": 0, "sources": [{"path": folder / "latents.npz"}]},
        "train": {"steps": _WARM + arguments.steps + 2, "batch_size": arguments.batch, "compile": arguments.compile},
        "optim": {"lr": 1e-4},
        "ofu": {"interval_s": 1},
    }
    resolver = JobResolver(read_job(job))
    resolver.prepare(run_in_process)
    return resolver.resolve()


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("width", 768), ("depth", 12), ("batch", 256), ("steps", 60), ("rounds", 3)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--compile", action="store_true")
    arguments = parser.parse_args(argv)
    device = torch.device("cuda:0" if (on_gpu := torch.cuda.is_available()) else "cpu")
    with tempfile.TemporaryDirectory() as folder:
        resolved = build(Path(folder), arguments)
        with torch.device("meta"), FlopCounterMode(display=False) as counter:
            model = Transformer(arguments.width, arguments.depth)
            model(torch.zeros(1, _CHANNELS, _SIDE, _SIDE), torch.zeros(1)).sum().backward()
        name = torch.cuda.get_device_name(device) if on_gpu else "CPU"
        print(f"{sum(each.numel() for each in model.parameters()):,} parameters on {name}")
        peak, ratios = peak_flops(resolved.config, name, "bf16"), []
        sampler = (
            OfuSampler(resolved.config.ofu, {str(torch.cuda.get_device_properties(device).uuid)}) if on_gpu else None
        )
        for _ in range(arguments.rounds):
            seconds = []
            for loop in (bare, guarded):
                gc.unfreeze()
                gc.collect()
                if on_gpu:
                    torch.cuda.reset_peak_memory_stats(device)
                loop(resolved, device, clock := Clock(device, arguments.steps))
                seconds.append(step := (clock.end - clock.start) / arguments.steps)
                samples, problem = sampler.drain() if sampler else ([], "no GPU")
                during = [each for each in samples if clock.start <= each.start and each.end <= clock.end]
                ofu = [each.activity * each.clock_mhz / each.gpu.max_clock_mhz for each in during]
                figures = [
                    f"{1000 * step:.1f} ms a step",
                    f"MFU {counter.get_total_flops() * arguments.batch / step / peak:.1%}" if peak else "no MFU",
                    f"OFU {statistics.fmean(ofu):.1f}%" if ofu else f"no OFU ({problem or 'too short a run'})",
                    f"peak {torch.cuda.max_memory_allocated(device) / 2**30:.1f} GiB" if on_gpu else "no GPU memory",
                ]
                print(f"{loop.__name__:8}", ", ".join(figures))
            ratios.append(seconds[1] / seconds[0])
        print(f"guarded over bare: {statistics.median(ratios):.3f} ({min(ratios):.3f}-{max(ratios):.3f})")
        if sampler:
            sampler.close()


if __name__ == "__main__":
    main()
