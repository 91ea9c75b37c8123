"""Has the workers form their process group. Ray's `TorchConfig` would make the controller import torch."""

import os
import uuid
from dataclasses import dataclass
from typing import Any

from ray.train.backend import Backend, BackendConfig

from raytrain_app.runtime import ray_compat
from raytrain_app.utils import imports


@dataclass
class RendezvousConfig(BackendConfig):
    backend: str
    timeout_s: int
    is_local_cluster: bool

    @property
    def backend_cls(self) -> type:
        return _RendezvousBackend


class _RendezvousBackend(Backend):
    """There is no `on_shutdown`. Ray kills the workers anyway, and leaving the group would wait for a hung one."""

    share_cuda_visible_devices = True

    def on_start(self, worker_group: Any, backend_config: RendezvousConfig) -> None:
        if backend_config.is_local_cluster:
            # A local run must stay on loopback, but torch's TCP store listens on every interface.
            store_file = os.path.join(ray_compat.session_folder(), f"rendezvous-{uuid.uuid4().hex}")
            init_method = f"file://{store_file}"
        else:
            init_method = f"tcp://{ray_compat.free_address_on_rank_zero(worker_group)}"
        ray_compat.run_on_all_workers(worker_group, _join_process_group, init_method, backend_config)


def _join_process_group(init_method: str, config: RendezvousConfig) -> None:
    """Runs on each worker."""
    with imports.paused_gc():
        import ray.train.torch

    context = ray.train.get_context()
    ray_compat.init_process_group(
        backend=config.backend,
        rank=context.get_world_rank(),
        world_size=context.get_world_size(),
        init_method=init_method,
        timeout_s=config.timeout_s,
    )
