"""Step time beside other trainers on two CPU ranks, and which faults each survives. Needs the `benchmarks` extra."""

import argparse
import multiprocessing
import os
import socket
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from multiprocessing.process import BaseProcess
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from benchmarks import contenders
from benchmarks.turns import Program, pair
from benchmarks.workloads import FAULTS, WORLD, Workload
from raytrain_app.config.jobfile import dump_job

NAMES = ("plain", "raytrain", "tuned", "accelerate", "lightning", "ray_train")
SIZES = {"256": (256, 64), "768": (768, 128), "policy": (None, 64)}  # width, and rows a rank
_FORK = multiprocessing.get_context("forkserver")
_FORK.set_forkserver_preload(["torch._dynamo", "benchmarks.contenders", "accelerate", "lightning"])
_WARM_STEPS = 10
_WARM_S = {"raytrain": 12, "ray_train": 5}  # Ray Data's processes start beside the first steps
_TURNS = 2  # of each, in a pair
_HUNG_S = {"raytrain": 180, "ray_train": 90}


def _rank(name: str, workload: Workload, rank: int, port: int) -> bool:
    sizes = dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(WORLD))
    os.environ.update(sizes, RANK=str(rank), LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    store = dist.FileStore(str(workload.folder / f"{workload.id}.store"), WORLD)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=WORLD)
    finite = getattr(contenders, name)(workload)
    dist.barrier()
    return finite


def _process(name: str, workload: Workload, rank: int, port: int) -> None:
    """Exits with 0 if the weights ended finite, as far as it knows."""
    for descriptor in (1, 2):
        os.dup2(os.open(workload.log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    if name == "raytrain":
        (file := workload.folder / f"{workload.id}.yaml").write_text(dump_job(workload.job()))
        os.execv(sys.executable, [sys.executable, "-m", "raytrain_app", "train", file, f"run.name=run-{workload.id}"])
    finite = contenders.ray_train(workload) if name == "ray_train" else _rank(name, workload, rank, port)
    os._exit(0 if finite else 1)


def start(name: str, workload: Workload, stack: ExitStack) -> tuple[Program, list[BaseProcess]]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    ranks = range(1 if name in ("raytrain", "ray_train") else WORLD)
    processes = [_FORK.Process(target=_process, args=(name, workload, rank, port)) for rank in ranks]
    for process in processes:
        process.start()
    return stack.enter_context(closing(Program([each.pid for each in processes], workload.counter))), processes


def duel(name: str, yardstick: str, workload: Workload, pairs: int) -> np.ndarray:
    """`[pairs, 2]`: the seconds a step of the contender, and of the yardstick."""
    own = workload.anew()
    with ExitStack() as stack:
        contender, _ = start(name, own, stack)
        try:
            contender.warm(_WARM_STEPS, _WARM_S.get(name, 1))
        except RuntimeError as error:
            sys.exit(f"{name} failed on {workload.name}. {error}\n{own.log.read_text()}")
        warm = contender.steps
        other, _ = start(yardstick, workload.anew(), stack)
        other.warm(warm)  # older optimiser states have more denormal numbers, which are slow
        seconds = np.array([pair(contender, other, _TURNS) for _ in range(pairs)])
    print(f"  {name}, {workload.name}, ms:", *(f"{a:.1f}/{b:.1f}" for a, b in 1000 * seconds), file=sys.stderr)
    return seconds


def timings(names: Sequence[str], workloads: Sequence[Workload], pairs: int) -> None:
    yardstick, *others = names
    results = {name: [duel(name, yardstick, each, pairs) for each in workloads] for name in others}
    table = {"": [each.name for each in workloads]}
    table[yardstick] = [
        f"{1000 * np.median(np.array(size)[..., 1]):.1f} ms" for size in zip(*results.values(), strict=True)
    ]
    for name, sizes in results.items():
        ratios = [seconds[:, 0] / seconds[:, 1] for seconds in sizes]
        table[name] = [f"{np.median(r):.2f} ({min(r):.2f}-{max(r):.2f}), {r.mean():.2f}" for r in ratios]
    print(f"Step time over {yardstick}'s: the median of {pairs} pairs, their range, and their mean")
    for name, cells in table.items():
        print(f"{name:11}", *(f"{cell:24}" for cell in cells), flush=True)


def survives(name: str, workload: Workload) -> bool:
    """Whether it ends, with finite weights."""
    workload = workload.anew()
    workload.resolved()  # here, or the ranks would race to write it
    with ExitStack() as stack:
        _, processes = start(name, workload, stack)
        end = time.monotonic() + _HUNG_S.get(name, 15)
        for process in processes:
            process.join(max(0, end - time.monotonic()))
        if any(process.exitcode != 0 for process in processes):
            return False
    exported = workload.folder / f"run-{workload.id}/final/model.safetensors"
    return name != "raytrain" or all(each.isfinite().all() for each in load_file(exported).values())


def faults(names: Sequence[str], folder: Path) -> None:
    """One that survives all five at once is not tried on each."""
    every = Workload("faults", 32, 8, folder, steps=10, faults=tuple(range(len(FAULTS))))
    for name in names:
        if name == "raytrain" and survives(name, every):
            survived = list(FAULTS)
        elif survives(name, replace(every, faults=(len(FAULTS),))):  # a mark that does no harm
            survived = [FAULTS[each] for each in every.faults if survives(name, replace(every, faults=(each,)))]
        else:
            sys.exit(f"{name} fails without any fault.")
        print(f"{name:11} survives {len(survived)} of {len(FAULTS)}. {', '.join(survived)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="pairs of timings")
    parser.add_argument("--sizes", nargs="*", choices=SIZES, default=list(SIZES))
    parser.add_argument("--contenders", nargs="+", choices=NAMES, default=NAMES, help="the first is the yardstick")
    parser.add_argument("--no-faults", action="store_true")
    arguments = parser.parse_args()
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory() as name:
        workloads = [Workload(size, *SIZES[size], Path(name)) for size in arguments.sizes]
        for workload in workloads:
            workload.resolved()
        if workloads:
            timings(arguments.contenders, workloads, arguments.rounds)
        if not arguments.no_faults:
            faults(arguments.contenders, Path(name))


if __name__ == "__main__":
    main()
