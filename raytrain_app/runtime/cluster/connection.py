"""Joining a Ray cluster, or starting a local one."""

import json
import logging
import os
import socket
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from unittest import mock
from urllib.parse import urlparse

import ray
import torch
from ray._private import ray_constants, services
from ray._private.node import Node

from raytrain_app.errors import JobError
from raytrain_app.utils.submission import JOB_CONFIG

_WANDB_KEY = "WANDB_API_KEY"
# These feed the dashboard, which a cluster of our own lacks, and take CPU time from its workers.
_UNWATCHED = {
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "REPORTER_UPDATE_INTERVAL_MS": "60000",
}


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
        return listens(parts.hostname, parts.port or 6379, 5)
    except ValueError:
        return False


def listens(host: str | None, port: int, timeout_s: float) -> bool:
    try:
        socket.create_connection((host, port), timeout_s).close()
    except OSError:
        return False
    return True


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
def connected(address: str | None, cpus: int = 0) -> Iterator[None]:
    """Joins `address`, or starts a cluster with at least `cpus`. A connection that the caller made is left as it is."""
    if ray.is_initialized():
        yield
        return
    with ExitStack() as stack:
        stack.callback(ray.shutdown)
        stack.enter_context(environment({"RAY_COLOR_PREFIX": "0"}))
        if address:
            try:
                with _without_wandb_key():
                    ray.init(address, logging_level=logging.WARNING)
            except (ConnectionError, RuntimeError, ray.exceptions.RayError) as error:
                raise JobError(f"Cannot join the Ray cluster at {address}: {error}") from error
        else:
            stack.enter_context(loopback_only())
            stack.enter_context(environment(_UNWATCHED))
            resources = {"num_cpus": max(os.cpu_count() or 1, cpus), "num_gpus": torch.cuda.device_count()}
            with _without_wandb_key(), mock.patch.object(Node, "start_monitor"):  # the autoscaler's process
                ray.init("local", **resources, include_dashboard=False, logging_level=logging.WARNING)
        yield


@contextmanager
def _without_wandb_key() -> Iterator[None]:
    """Ray hands every worker the environment that it starts in, and a submitted job's. Only the monitor needs this."""
    kept = {name: os.environ.pop(name) for name in (_WANDB_KEY, JOB_CONFIG) if name in os.environ}
    if JOB_CONFIG in kept:
        config = json.loads(kept[JOB_CONFIG])
        runtime = config.setdefault("runtime_env", {})
        runtime.get("env_vars", {}).pop(_WANDB_KEY, None)
        # Nodes get the job's files when they get a worker, after the driver has read its own copy.
        runtime["config"] = runtime.get("config", {}) | {"eager_install": False}
        os.environ[JOB_CONFIG] = json.dumps(config)
    try:
        yield
    finally:
        os.environ.update(kept)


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
