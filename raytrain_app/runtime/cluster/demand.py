"""Sizing a run to its cluster."""

import itertools
import os
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import ray
import torch
import yaml

from raytrain_app.config.schema import Scaling
from raytrain_app.errors import JobError
from raytrain_app.runtime.cluster.connection import listens

Node = Mapping[str, float]  # its resources


@dataclass(frozen=True)
class Demand:
    least: int
    most: int
    cpus: int
    gpu: bool
    local: bool

    @property
    def bundle(self) -> dict[str, int]:
        return {"CPU": self.cpus} | ({"GPU": 1} if self.gpu else {})

    def capacity(self, doubt: bool = False) -> int:
        """How many workers the live nodes could hold if nothing else ran there.

        Ray takes over 10 s to declare a node dead. When in `doubt`, a node whose raylet does not answer is left out.
        """
        alive = [node for node in ray.nodes() if node["Alive"]]
        if doubt:
            with ThreadPoolExecutor(64) as pool:
                answers = pool.map(lambda node: listens(node["NodeManagerAddress"], node["NodeManagerPort"], 2), alive)
            alive = list(itertools.compress(alive, answers))
        return self.room_on([node["Resources"] for node in alive])

    def room_on(self, nodes: list[Node]) -> int:
        return sum(min(int(node.get(name, 0) // amount) for name, amount in self.bundle.items()) for node in nodes)

    def copies(self) -> int | None:
        """How many such runs the cluster could ever hold at once, or None if no limit is known."""
        if self.local:
            return _local_gpus() // self.least if self.gpu else None
        nodes = _nodes_at_most()
        return None if nodes is None else self.room_on(nodes) // self.least


def local_demand(scaling: Scaling, parts: int = 1) -> Demand:
    """Known before any cluster starts. CPU workers may outnumber the cores. `parts` runs share the machine."""
    gpus = _local_gpus()
    least, most, gpu = _workers(scaling, gpus, parts)
    if gpu and least > gpus:
        raise JobError(_too_few_gpus(least, gpus, "this machine has"))
    workers = max(least, min(most, gpus // parts)) if gpu else most
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cpus = scaling.cpus_per_worker or max(1, min(8, (cores - 1) // (workers * parts)))
    return Demand(workers, workers, cpus, gpu, local=True)


def joined_demand(scaling: Scaling, warn: Callable[[str], None], parts: int = 1) -> Demand:
    nodes, grows = _nodes_at_most(), may_grow()
    gpus = int(ray.cluster_resources().get("GPU", 0) if nodes is None else sum(node.get("GPU", 0) for node in nodes))
    least, most, gpu = _workers(scaling, gpus, parts)
    if grows and gpu and scaling.workers == "auto":
        least = 1  # a cloud may not have them all to give
    if nodes is None and not gpu and scaling.gpu == "auto":
        warn("No GPU node is up, so this run takes CPUs. To have the autoscaler add GPUs, set scaling.gpu=true.")
    demand = Demand(least, most, scaling.cpus_per_worker or 1, gpu, local=False)
    if nodes is not None and least > (room := demand.room_on(nodes)):
        if gpu and least > gpus:
            raise JobError(_too_few_gpus(least, gpus, "the cluster can grow to" if grows else "the cluster has"))
        raise JobError(
            f"scaling.workers asks for {least} workers of {demand.cpus} CPU each, and the cluster can hold {room}. "
            "Lower scaling.workers or scaling.cpus_per_worker, or add nodes."
        )
    if nodes is not None and parts > 1:  # else an elastic run would take the others' room
        return replace(demand, most=max(least, min(most, room // parts)))
    return demand


def may_grow() -> bool:
    """The cluster launcher and KubeRay give their nodes a type or an instance id, and `ray start` does not."""
    nodes = ray._private.worker.global_worker.gcs_client.get_all_node_info().values()
    provider = _launcher_file().get("provider") or {}
    if "worker_ips" in provider and sum(node["Alive"] for node in ray.nodes()) > len(provider["worker_ips"]):
        return False  # all the listed machines have joined
    return any(node.node_type_name or node.instance_id for node in nodes)


def _launcher_file() -> dict[str, Any]:
    try:
        return dict(yaml.safe_load((Path.home() / "ray_bootstrap_config.yaml").read_bytes()))
    except (OSError, yaml.YAMLError, TypeError, ValueError):
        return {}


def _nodes_at_most() -> list[Node] | None:
    """The cluster at its largest. Of one that grows, only the launcher's file on the head can tell."""
    if not may_grow():
        return [node["Resources"] for node in ray.nodes() if node["Alive"]]
    try:
        return launcher_nodes(_launcher_file())
    except (KeyError, TypeError, AttributeError):
        return None


def launcher_nodes(config: Mapping[str, Any]) -> list[Node] | None:
    """The head and the most workers that a launcher file allows, if it says what each kind offers."""
    kinds, most = config["available_node_types"], config["max_workers"]
    workers = [kind.get("resources") for kind in kinds.values() for _ in range(kind.get("max_workers", most))]
    if not workers or not all(each and "CPU" in each for each in workers):
        return None
    workers.sort(key=lambda node: (node.get("GPU", 0), node["CPU"]), reverse=True)
    return [kinds[config["head_node_type"]].get("resources") or {}, *workers[:most]]


def _local_gpus() -> int:
    """Ray hides the GPUs from a sweep's trial, which holds none itself."""
    return int(ray.cluster_resources().get("GPU", 0)) if ray.is_initialized() else torch.cuda.device_count()


def _workers(scaling: Scaling, gpus: int, parts: int) -> tuple[int, int, bool]:
    gpu = gpus > 0 if scaling.gpu == "auto" else scaling.gpu
    workers = (max(1, gpus // parts) if gpu else scaling.cpu_workers) if scaling.workers == "auto" else scaling.workers
    least, most = workers if isinstance(workers, list) else (workers, workers)
    return least, most, gpu


def _too_few_gpus(wanted: int, found: int, where: str) -> str:
    fix = f"Set scaling.workers to {found}, or" if found else "Add a GPU, or"
    return f"The job needs {wanted} GPU{'s' * (wanted > 1)}, and {where} {found}. {fix} set scaling.gpu=false."
