"""What it costs to run the user's code at every read, beside a torch `DataLoader` in the same process.

The figures are samples for each second of CPU time, so they hold for one core.
"""

import argparse
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.photographs import PillowPhotographs, reading_rate, resolve_job, samples_per_cpu_second, write_jpegs
from raytrain_app.config import live

_BATCH_SIZE = 32
# Vectors are so cheap that a fair time needs more of them.
_VECTOR_FACTOR = 16


class NoisyVectors(torch.utils.data.Dataset):
    def __init__(self, length: int) -> None:
        self.length = length

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return torch.randn(32), index % 4


def unchanged(sample: dict[str, np.ndarray], rng: np.random.Generator) -> dict[str, np.ndarray]:
    return sample


def rate(folder: Path, dataset: Any, *, cache: bool, transform: bool = False) -> float:
    overrides = {"train.steps": len(dataset) // _BATCH_SIZE, "data.transform": "live:same" if transform else None}
    with live.registered({"live:dataset": dataset, "live:same": unchanged}):
        return reading_rate(resolve_job(folder, [{"path": "live:dataset", "cache": cache}], overrides))


def compare(folder: Path, label: str, dataset: Any) -> None:
    loader = torch.utils.data.DataLoader(dataset, batch_size=_BATCH_SIZE, shuffle=True)
    loader_rate = samples_per_cpu_second(lambda: loader)
    in_place_rate = rate(folder, dataset, cache=False)
    extra_us = 1e6 / in_place_rate - 1e6 / loader_rate
    transform_us = 1e6 / rate(folder, dataset, cache=True, transform=True) - 1e6 / rate(folder, dataset, cache=True)
    print(f"{label}:")
    print(f"  DataLoader    {loader_rate:9,.0f} samples a second")
    print(f"  cache: false  {in_place_rate:9,.0f}, or {in_place_rate / loader_rate:.2f} of that ({extra_us:+.0f} us)")
    print(f"  A transform that does nothing takes {transform_us:.0f} us for each sample.")


def measure_start_up(folder: Path) -> None:
    for length in (10**3, 10**9):
        with live.registered({"live:dataset": NoisyVectors(length)}):
            start = time.process_time()
            resolve_job(folder, [{"path": "live:dataset", "cache": False}], {})
        print(f"Start-up with {length:,} rows takes {1000 * (time.process_time() - start):.0f} ms.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, default=16)
    rows = parser.parse_args().batches * _BATCH_SIZE
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        compare(folder, "Augmented photographs at 224 px", PillowPhotographs(write_jpegs(folder / "jpegs", rows)))
        compare(folder, "Vectors of 32 values", NoisyVectors(_VECTOR_FACTOR * rows))
        measure_start_up(folder)


if __name__ == "__main__":
    main()
