"""Joins a Ray cluster, or starts a local one."""

import json
import logging
import os
import socket
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from urllib.parse import urlparse

import ray
import torch

from raytrain_app.errors import JobError, RunFailed
from raytrain_app.runtime import ray_compat
from raytrain_app.runtime.cluster.reaper import Reaper
from raytrain_app.utils.submission import JOB_CONFIG_VARIABLE

_WANDB_KEY = "WANDB_API_KEY"
_DEFAULT_HEAD_PORT = 6379
_HEAD_TIMEOUT_S = 5


def find_cluster() -> str | None:
    """Returns the address to join, or None to start a local cluster.

    A connection that this process already has comes first, then RAY_ADDRESS, then a `ray start` on this machine.
    """
    if ray.is_initialized():
        return ray.get_runtime_context().gcs_address
    address = os.environ.get("RAY_ADDRESS")
    if address == "local":
        return None
    if not address or address == "auto":
        # A cluster that was killed leaves its address behind, so the address alone proves nothing.
        recorded_address = ray_compat.recorded_cluster_address()
        if recorded_address and _head_answers(recorded_address):
            return recorded_address
        if not address:
            return None
    if "://" in address:
        raise JobError(
            f"RAY_ADDRESS is {address}. Use `ray job submit` with that address, or set the head's HOST:PORT."
        )
    if address == "auto" or not _head_answers(address):
        raise JobError(
            f"No Ray cluster answers at RAY_ADDRESS={address}. Start it, or unset RAY_ADDRESS to run locally."
        )
    return address


def describe_connection(address: str | None) -> str:
    return f"joining Ray at {address}" if address else "starting a local Ray"


@contextmanager
def connected(address: str | None, cpus: int = 0) -> Iterator[None]:
    """Joins `address`, or starts a local cluster with at least `cpus`. It leaves an existing connection as it is."""
    if ray.is_initialized():
        yield
        return
    with ExitStack() as stack:
        stack.enter_context(default_environment({"RAY_COLOR_PREFIX": "0"}))
        if address:
            stack.callback(ray.shutdown)
            _join_cluster(address)
        else:
            reaper = stack.enter_context(closing(Reaper()))
            stack.callback(ray.shutdown)
            stack.enter_context(loopback_only())
            # A local cluster has no dashboard, and statistics for one would take CPU time from the workers.
            stack.enter_context(default_environment(ray_compat.no_dashboard_environment()))
            with reaper.marking():
                _start_local_cluster(cpus)
            reaper.set_session_folder(ray_compat.session_folder())
        yield


@contextmanager
def loopback_only() -> Iterator[None]:
    """Keeps a Ray cluster that starts inside this block, and its workers' collectives, on the loopback interface."""
    interface = next((name for _, name in socket.if_nameindex() if name.startswith("lo")), "lo")
    variables = {
        "RAY_USAGE_STATS_ENABLED": "0",
        **ray_compat.single_machine_environment(),
        "GLOO_SOCKET_IFNAME": interface,
        "NCCL_SOCKET_IFNAME": interface,
    }
    with default_environment(variables), ray_compat.single_machine_mode():
        yield


@contextmanager
def default_environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Sets environment variables for the length of the block, except those that the user has set."""
    added = {name: value for name, value in variables.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)


def accepts_connections(host: str | None, port: int, timeout_s: float) -> bool:
    try:
        socket.create_connection((host, port), timeout_s).close()
    except OSError:
        return False
    return True


def _head_answers(address: str) -> bool:
    try:
        url = urlparse(f"//{address}")
        return accepts_connections(url.hostname, url.port or _DEFAULT_HEAD_PORT, _HEAD_TIMEOUT_S)
    except ValueError:
        return False


def _join_cluster(address: str) -> None:
    try:
        with _without_wandb_key():
            ray.init(address, logging_level=logging.WARNING)
    except (ConnectionError, RuntimeError, ray.exceptions.RayError) as error:
        raise JobError(f"Cannot join the Ray cluster at {address}: {error}") from error


def _start_local_cluster(min_cpus: int) -> None:
    try:
        with _without_wandb_key(), ray_compat.without_autoscaler():
            ray.init(
                "local",
                num_cpus=max(os.cpu_count() or 1, min_cpus),
                num_gpus=torch.cuda.device_count(),
                include_dashboard=False,
                logging_level=logging.WARNING,
            )
    except Exception as error:
        # Ray raises a plain Exception when its processes take too long to start.
        raise RunFailed(f"Cannot start a local Ray: {error}\nCheck RAY_TMPDIR and the machine's load.") from error


@contextmanager
def _without_wandb_key() -> Iterator[None]:
    """Hides the wandb key from `ray.init`, because only the monitor needs it.

    Ray gives every worker the environment in which it was started, and the runtime environment of a submitted job.
    """
    hidden = {name: os.environ.pop(name) for name in (_WANDB_KEY, JOB_CONFIG_VARIABLE) if name in os.environ}
    if JOB_CONFIG_VARIABLE in hidden:
        job_config = json.loads(hidden[JOB_CONFIG_VARIABLE])
        runtime_env = job_config.setdefault("runtime_env", {})
        runtime_env.get("env_vars", {}).pop(_WANDB_KEY, None)
        # A node then unpacks the job's files only when it gets a worker. Nodes on the driver's machine would
        # otherwise replace those files while the driver reads them.
        runtime_env["config"] = runtime_env.get("config", {}) | {"eager_install": False}
        os.environ[JOB_CONFIG_VARIABLE] = json.dumps(job_config)
    try:
        yield
    finally:
        os.environ.update(hidden)
