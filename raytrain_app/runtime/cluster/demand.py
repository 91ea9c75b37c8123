"""Turns the job's `scaling` keys into a number of workers, and the resources of each, that the cluster can hold."""

import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import ray
import torch
import yaml

from raytrain_app.config.schema import Scaling
from raytrain_app.errors import JobError
from raytrain_app.runtime import ray_compat

NodeResources = Mapping[str, float]
_MAX_DEFAULT_CPUS_PER_WORKER = 8


@dataclass(frozen=True)
class ResourceDemand:
    """What a run asks of the cluster. A run of fixed size has `min_workers == max_workers`."""

    min_workers: int
    max_workers: int
    cpus_per_worker: int
    use_gpu: bool
    is_local_cluster: bool  # True if raytrain started the cluster itself, on this machine.

    @property
    def bundle(self) -> dict[str, int]:
        """The resources of one worker, as a placement group's bundle."""
        if self.use_gpu:
            return {"CPU": self.cpus_per_worker, "GPU": 1}
        return {"CPU": self.cpus_per_worker}

    def capacity(self, without_nodes: Collection[str] = ()) -> int:
        """Returns how many workers the live nodes could hold if nothing else ran on them."""
        return self.capacity_of([node["Resources"] for node in _live_nodes() if node["NodeID"] not in without_nodes])

    def capacity_of(self, nodes: list[NodeResources]) -> int:
        """Returns how many workers these nodes could hold."""
        workers = 0
        for node in nodes:
            workers += min(int(node.get(resource, 0) // amount) for resource, amount in self.bundle.items())
        return workers

    def max_concurrent_runs(self) -> int | None:
        """Returns how many such runs the cluster could ever hold at once, or None if no limit is known."""
        if self.is_local_cluster:
            return _local_gpu_count() // self.max_workers if self.use_gpu else None
        nodes = _largest_cluster()
        if nodes is None:
            return None
        return self.capacity_of(nodes) // self.min_workers


def local_demand(scaling: Scaling, concurrent_runs: int = 1) -> ResourceDemand:
    """Sizes a run for a local cluster, before that cluster starts. CPU workers may outnumber the cores."""
    gpus = _local_gpu_count()
    requested = _requested_demand(scaling, gpus, concurrent_runs)
    workers = requested.max_workers
    if requested.use_gpu:
        if requested.min_workers > gpus:
            raise _too_few_gpus(requested.min_workers, gpus, "this machine has")
        workers = max(requested.min_workers, min(requested.max_workers, gpus // concurrent_runs))

    # One core is left for the driver, the monitor and Ray.
    spare_cores_per_worker = (_usable_cores() - 1) // (workers * concurrent_runs)
    default_cpus = max(1, min(_MAX_DEFAULT_CPUS_PER_WORKER, spare_cores_per_worker))
    return ResourceDemand(
        min_workers=requested.min_workers,
        max_workers=workers,
        cpus_per_worker=scaling.cpus_per_worker or default_cpus,
        use_gpu=requested.use_gpu,
        is_local_cluster=True,
    )


def joined_demand(scaling: Scaling, warn: Callable[[str], None], concurrent_runs: int = 1) -> ResourceDemand:
    """Sizes a run for the cluster that this process has joined. It refuses a run that could never fit."""
    nodes = _largest_cluster()
    is_autoscaling = can_autoscale()
    if nodes is None:
        gpus = int(ray.cluster_resources().get("GPU", 0))
    else:
        gpus = int(sum(node.get("GPU", 0) for node in nodes))

    demand = _requested_demand(scaling, gpus, concurrent_runs)
    if is_autoscaling and demand.use_gpu and scaling.workers == "auto":
        # A cloud may not have every GPU to give, so the run starts on the first one.
        demand = replace(demand, min_workers=1)
    if nodes is None:
        if not demand.use_gpu and scaling.gpu == "auto":
            warn("No GPU node is up, so this run takes CPUs. To have the autoscaler add GPUs, set scaling.gpu=true.")
        return demand

    capacity = demand.capacity_of(nodes)
    if demand.min_workers > capacity:
        if demand.use_gpu and demand.min_workers > gpus:
            where = "the cluster can grow to" if is_autoscaling else "the cluster has"
            raise _too_few_gpus(demand.min_workers, gpus, where)
        raise JobError(
            f"scaling.workers asks for {demand.min_workers} workers of {demand.cpus_per_worker} CPU each, "
            f"and the cluster can hold {capacity}. Lower scaling.workers or scaling.cpus_per_worker, or add nodes."
        )
    if concurrent_runs > 1:
        # Without this limit, an elastic run would grow into the room of the other runs.
        max_workers = min(demand.max_workers, capacity // concurrent_runs)
        demand = replace(demand, max_workers=max(demand.min_workers, max_workers))
    return demand


def can_autoscale() -> bool:
    """Says whether an autoscaler may add nodes to the cluster."""
    provider = _read_launcher_file().get("provider") or {}
    if "worker_ips" in provider and len(_live_nodes()) > len(provider["worker_ips"]):
        # The launcher's file lists the machines, and all of them have joined the head.
        return False
    return ray_compat.has_autoscaled_nodes()


def launcher_nodes(config: Mapping[str, Any]) -> list[NodeResources] | None:
    """Returns the head and the largest workers that a launcher file allows, or None if it omits their resources."""
    node_types = config["available_node_types"]
    max_workers = config["max_workers"]
    workers = []
    for node_type in node_types.values():
        workers += [node_type.get("resources")] * node_type.get("max_workers", max_workers)
    if not workers or not all(resources and "CPU" in resources for resources in workers):
        return None
    workers.sort(key=lambda resources: (resources.get("GPU", 0), resources["CPU"]), reverse=True)
    head = node_types[config["head_node_type"]].get("resources") or {}
    return [head, *workers[:max_workers]]


def _requested_demand(scaling: Scaling, gpus: int, concurrent_runs: int) -> ResourceDemand:
    """Settles the `auto` values for this many GPUs, without checking that the run fits."""
    use_gpu = gpus > 0 if scaling.gpu == "auto" else scaling.gpu
    workers = scaling.workers
    if workers == "auto":
        workers = max(1, gpus // concurrent_runs) if use_gpu else scaling.cpu_workers
    min_workers, max_workers = workers if isinstance(workers, list) else (workers, workers)
    return ResourceDemand(
        min_workers=min_workers,
        max_workers=max_workers,
        cpus_per_worker=scaling.cpus_per_worker or 1,
        use_gpu=use_gpu,
        is_local_cluster=False,
    )


def _largest_cluster() -> list[NodeResources] | None:
    """Returns the nodes of the cluster at its largest. With an autoscaler, only the launcher's file can tell."""
    if not can_autoscale():
        return [node["Resources"] for node in _live_nodes()]
    try:
        return launcher_nodes(_read_launcher_file())
    except (KeyError, TypeError, AttributeError):
        return None


def _read_launcher_file() -> dict[str, Any]:
    """`ray up` leaves a copy of the cluster's YAML file on the head."""
    try:
        return dict(yaml.safe_load((Path.home() / "ray_bootstrap_config.yaml").read_bytes()))
    except (OSError, yaml.YAMLError, TypeError, ValueError):
        return {}


def _live_nodes() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]


def _local_gpu_count() -> int:
    if ray.is_initialized():
        # A sweep's trial holds no GPU itself, so Ray hides them all from its torch.
        return int(ray.cluster_resources().get("GPU", 0))
    return torch.cuda.device_count()


def _usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _too_few_gpus(needed: int, available: int, where: str) -> JobError:
    noun = "GPUs" if needed > 1 else "GPU"
    fix = f"Set scaling.workers to {available}" if available else "Add a GPU"
    return JobError(f"The job needs {needed} {noun}, and {where} {available}. {fix}, or set scaling.gpu=false.")
