"""Joining a Ray cluster or starting a local one, and sizing the run to it."""

import itertools
import logging
import os
import socket
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from unittest import mock
from urllib.parse import urlparse

import ray
import torch
from ray._private import ray_constants, services

from raytrain_app.config import Scaling
from raytrain_app.errors import JobError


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
                answers = pool.map(lambda node: _listens(node["NodeManagerAddress"], node["NodeManagerPort"], 2), alive)
            alive = list(itertools.compress(alive, answers))
        nodes = [node["Resources"] for node in alive]
        return sum(min(int(node.get(name, 0) // amount) for name, amount in self.bundle.items()) for node in nodes)


def find_cluster() -> str | None:
    """The address to join: that of this process's Ray, RAY_ADDRESS, or a live `ray start` on this machine."""
    if ray.is_initialized():
        return ray.get_runtime_context().gcs_address
    address = os.environ.get("RAY_ADDRESS")
    if address == "local":
        return None
    if not address or address == "auto":
        found = services.find_bootstrap_address(None)  # a killed cluster leaves this behind
        if found and _answers(found):
            return found
        if not address:
            return None
    if "://" in address:
        raise JobError(
            f"RAY_ADDRESS is {address}. Use `ray job submit` with that address, or set the head's HOST:PORT."
        )
    if address == "auto" or not _answers(address):
        raise JobError(
            f"No Ray cluster answers at RAY_ADDRESS={address}. Start it, or unset RAY_ADDRESS to run locally."
        )
    return address


def _answers(address: str) -> bool:
    try:
        parts = urlparse(f"//{address}")
        return _listens(parts.hostname, parts.port or 6379, 5)
    except ValueError:
        return False


def _listens(host: str | None, port: int, timeout_s: float) -> bool:
    try:
        socket.create_connection((host, port), timeout_s).close()
    except OSError:
        return False
    return True


def local_demand(scaling: Scaling) -> Demand:
    """Known before any cluster starts. CPU workers may outnumber the cores."""
    gpus = torch.cuda.device_count()
    least, most, gpu = _workers(scaling, gpus)
    if gpu and least > gpus:
        raise JobError(_too_few_gpus(least, gpus, "this machine"))
    workers = min(most, gpus) if gpu else most
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return Demand(workers, workers, scaling.cpus_per_worker or max(1, min(8, (cores - 1) // workers)), gpu, local=True)


def joined_demand(scaling: Scaling) -> Demand:
    gpus = int(ray.cluster_resources().get("GPU", 0))
    least, most, gpu = _workers(scaling, gpus)
    demand = Demand(least, most, scaling.cpus_per_worker or 1, gpu, local=False)
    if least > (capacity := demand.capacity()) and not _may_grow():
        if gpu and least > gpus:
            raise JobError(_too_few_gpus(least, gpus, "the cluster"))
        raise JobError(
            f"scaling.workers asks for {least} workers of {demand.cpus} CPU each, and the cluster can hold {capacity}. "
            "Lower scaling.workers or scaling.cpus_per_worker, or add nodes."
        )
    return demand


def _workers(scaling: Scaling, gpus: int) -> tuple[int, int, bool]:
    gpu = gpus > 0 if scaling.gpu == "auto" else scaling.gpu
    workers = (max(1, gpus) if gpu else scaling.cpu_workers) if scaling.workers == "auto" else scaling.workers
    least, most = workers if isinstance(workers, list) else (workers, workers)
    return least, most, gpu


def _too_few_gpus(wanted: int, found: int, where: str) -> str:
    fix = f"Set scaling.workers to {found}, or" if found else "Add a GPU, or"
    return f"The job needs {wanted} GPU{'s' * (wanted > 1)}, and {where} has {found}. {fix} set scaling.gpu=false."


def _may_grow() -> bool:
    """The cluster launcher and KubeRay give their nodes a type or an instance id, and `ray start` does not."""
    nodes = ray._private.worker.global_worker.gcs_client.get_all_node_info().values()
    return any(node.node_type_name or node.instance_id for node in nodes)


@contextmanager
def environment(values: Mapping[str, str]) -> Iterator[None]:
    """Sets the variables that the user has not, for a while."""
    added = {key: value for key, value in values.items() if key not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for key in added:
            os.environ.pop(key, None)


@contextmanager
def connected(address: str | None, demand: Demand | None) -> Iterator[None]:
    """Joins `address`, or starts a cluster for `demand`. A connection that the caller made is left as it is."""
    if ray.is_initialized():
        yield
        return
    with ExitStack() as stack:
        stack.callback(ray.shutdown)
        stack.enter_context(environment({"RAY_COLOR_PREFIX": "0"}))
        if demand is None:
            try:
                ray.init(address, logging_level=logging.WARNING)
            except (ConnectionError, RuntimeError, ray.exceptions.RayError) as error:
                raise JobError(f"Cannot join the Ray cluster at {address}: {error}") from error
        else:
            stack.enter_context(loopback_only())
            cpus = max(os.cpu_count() or 1, demand.most * demand.cpus)
            ray.init(
                "local",
                num_cpus=cpus,
                num_gpus=torch.cuda.device_count(),
                include_dashboard=False,
                logging_level=logging.WARNING,
            )
        yield


@contextmanager
def loopback_only() -> Iterator[None]:
    loopback = next((name for _, name in socket.if_nameindex() if name.startswith("lo")), "lo")
    switches = {"RAY_USAGE_STATS_ENABLED": "0", ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0"}
    with (
        environment(switches | {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}),
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),  # read when Ray was imported
        # Without a dashboard, this process serves only usage statistics, and it asks the cloud metadata
        # addresses which cloud this is even when those are off.
        mock.patch.object(services, "start_api_server", return_value=(None, None)),
    ):
        yield
