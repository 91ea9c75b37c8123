"""Step time beside other trainers on two CPU ranks, and which faults each survives. Needs the `benchmarks` extra."""

import argparse
import json
import multiprocessing
import os
import secrets
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import load_file

from benchmarks import contenders
from benchmarks.workloads import FAULTS, WORLD, Workload
from raytrain_app.jobfile import dump_job

NAMES = ("plain", "raytrain", "tuned", "accelerate", "lightning", "ray_train")
# Width, rows a rank, and steps that take about seven seconds.
SIZES = {"256": (256, 64, 450), "768": (768, 128, 64), "policy": (None, 64, 350)}
_FORK = multiprocessing.get_context("forkserver")
_FORK.set_forkserver_preload(["torch._dynamo", "benchmarks.contenders", "accelerate", "lightning"])
# In timed spans. Ray Data's processes start beside the product's first steps, and mostly before stock Ray Train's.
_WARM = {"raytrain": 2.0, "ray_train": 0.5}
_HUNG_S = 15


def product(workload: Workload) -> bool:
    """The whole command, with Ray Data, the guard, checkpoints, the monitor and offline wandb."""
    job = workload.job()
    job.run.name, job.wandb.mode = secrets.token_hex(4), "offline"
    (file := workload.folder / "job.yaml").write_text(dump_job(job))
    done = subprocess.run([sys.executable, "-m", "raytrain_app", "train", file], capture_output=True, text=True)
    if done.returncode:
        print(done.stdout, done.stderr)
        return False
    run = workload.folder / job.run.name
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    waits = [row["time/data_wait"] for row in rows if row["global_step"] > workload.warm and "time/data_wait" in row]
    if not workload.faults:
        print(f"  raytrain waited for data {statistics.fmean(waits):.2f}% of the time", file=sys.stderr)
    return all(each.isfinite().all() for each in load_file(run / "final/model.safetensors").values())


def _rank(rank: int, port: int, name: str, workload: Workload) -> None:
    sizes = dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(WORLD))
    os.environ.update(sizes, RANK=str(rank), LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    if workload.faults:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    dist.init_process_group(
        "gloo", store=dist.FileStore(str(workload.folder / f"store-{port}"), WORLD), rank=rank, world_size=WORLD
    )
    finite = getattr(contenders, name)(workload)
    dist.barrier()
    os._exit(0 if finite else 1)


def _on_ray(workloads: Sequence[Workload]) -> None:
    import ray

    from raytrain_app.runtime.cluster import connected

    for descriptor in (1, 2):
        os.dup2(os.open(workloads[0].folder / "ray.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    with connected(None, WORLD + 1):  # a CPU more than the workers hold, or its data would never load
        for number, workload in enumerate(workloads):
            try:
                if contenders.ray_train(workload):
                    (workload.folder / f"survived-{number}").touch()
            except ray.train.TrainingFailedError as error:
                print(error)


def _processes(target: Callable[..., None], arguments: Sequence[tuple[object, ...]], deadline_s: float) -> bool:
    processes = [_FORK.Process(target=target, args=each) for each in arguments]
    for process in processes:
        process.start()
    end = time.monotonic() + deadline_s
    for process in processes:
        wait([process.sentinel], max(0, end - time.monotonic()))
        process.kill()
        process.join()
    return all(process.exitcode == 0 for process in processes)


def run(name: str, workloads: Sequence[Workload]) -> list[bool]:
    """Whether each ended, with finite weights."""
    if name == "raytrain":
        return [product(each) for each in workloads]
    if name == "ray_train":
        _processes(_on_ray, [(workloads,)], 180 * len(workloads))
        marks = [each.folder / f"survived-{number}" for number, each in enumerate(workloads)]
        return [mark.exists() and not mark.unlink() for mark in marks]
    results = []
    for workload in workloads:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        ranks = [(rank, port, name, workload) for rank in range(WORLD)]
        results.append(_processes(_rank, ranks, _HUNG_S if workload.faults else 600))
    return results


def timings(names: Sequence[str], workloads: Sequence[Workload], rounds: int) -> None:
    seconds: dict[tuple[str, str], list[float]] = defaultdict(list)
    for number in range(rounds):
        for name in names[:: -1 if number % 2 else 1]:
            own = [replace(each, warm=max(each.warm, int(_WARM.get(name, 0) * each.timed))) for each in workloads]
            for workload, finished in zip(own, run(name, own), strict=True):
                if not finished:
                    sys.exit(f"{name} failed on {workload.name}.")
                seconds[name, workload.name].append(float(workload.clock.read_text()))
                print(f"  {name}, {workload.name}: {1000 * seconds[name, workload.name][-1]:.2f} ms", file=sys.stderr)
    print(f"Step time over {names[0]}'s in the same round: the median of {rounds}, and the range")
    print(f"{'':11}", *(f"{each.name:18}" for each in workloads))
    print(
        f"{names[0]:11}", *(f"{f'{1000 * statistics.median(seconds[names[0], w.name]):.1f} ms':18}" for w in workloads)
    )
    for name in names[1:]:
        cells = []
        for workload in workloads:
            pairs = zip(seconds[name, workload.name], seconds[names[0], workload.name], strict=True)
            ratios = [own / base for own, base in pairs]
            cells.append(f"{statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})")
        print(f"{name:11}", *(f"{cell:18}" for cell in cells), flush=True)


def faults(names: Sequence[str], folder: Path) -> None:
    """A run survives if it ends with finite weights. One that survives all five at once is not tried on each."""
    base = Workload("faults", 32, 8, 8, folder, warm=1, faults=tuple(range(len(FAULTS))))
    each = [replace(base, faults=(number,)) for number in (*base.faults, len(FAULTS))]  # the last is harmless
    for workload in each:
        workload.assembly()  # here, or the ranks would race to write it
    for name in names:
        *survived, control = [True] * len(each) if name == "raytrain" and product(base) else run(name, each)
        if not control:
            sys.exit(f"{name} fails without any fault.")
        listed = ", ".join(fault for fault, lived in zip(FAULTS, survived, strict=True) if lived)
        print(f"{name:11} survives {sum(survived)} of {len(FAULTS)}. {listed}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--sizes", nargs="*", choices=SIZES, default=list(SIZES))
    parser.add_argument("--contenders", nargs="+", choices=NAMES, default=NAMES, help="the first is the yardstick")
    parser.add_argument("--no-faults", action="store_true")
    arguments = parser.parse_args()
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory() as name:
        workloads = [Workload(size, *SIZES[size], Path(name)) for size in arguments.sizes]
        for workload in workloads:
            workload.assembly()
        if workloads:
            timings(arguments.contenders, workloads, arguments.rounds)
        if not arguments.no_faults:
            faults(arguments.contenders, Path(name))


if __name__ == "__main__":
    main()
