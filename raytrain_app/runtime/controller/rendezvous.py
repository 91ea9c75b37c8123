"""How the workers form a process group. Ray's own backend would make the controller import torch, a slow start."""

import os
import uuid
from dataclasses import dataclass
from typing import Any

import ray
import ray.train
from ray._common.network_utils import build_address
from ray.train._internal.utils import get_address_and_port
from ray.train.backend import Backend, BackendConfig

from raytrain_app.utils import imports


@dataclass
class Rendezvous(BackendConfig):
    backend: str
    timeout_s: int
    local: bool  # on a cluster of our own, on this machine

    @property
    def backend_cls(self) -> type:
        return _Backend


class _Backend(Backend):
    """It has no `on_shutdown`. The workers are about to be killed, and asking them to leave waits for a hung one."""

    share_cuda_visible_devices = True

    def on_start(self, worker_group: Any, backend_config: Rendezvous) -> None:
        if backend_config.local:  # torch's TCP store listens on every interface, whatever address it is given
            folder = ray._private.worker._global_node.get_session_dir_path()
            place = "file://" + os.path.join(folder, f"rendezvous-{uuid.uuid4().hex}")
        else:
            place = "tcp://" + build_address(*worker_group.execute_single(0, get_address_and_port))
        worker_group.execute(_join, place, backend_config)


def _join(place: str, settings: Rendezvous) -> None:
    with imports.paused_gc():
        from ray.train.torch import config

    context = ray.train.get_context()
    config._set_torch_distributed_env_vars()
    ranks = context.get_world_rank(), context.get_world_size()
    config._setup_torch_process_group(settings.backend, *ranks, place, settings.timeout_s)
