"""`TorchTrainer`, less the parts that cost start-up time and do nothing here. This leans on Ray's internals."""

import os
import uuid
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import ray
import ray.train
import torch.distributed as dist
from ray.train.torch import TorchConfig, TorchTrainer
from ray.train.torch.config import _TorchBackend
from ray.train.v2._internal.callbacks.datasets import DatasetsCallback
from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback


@dataclass
class Rendezvous(TorchConfig):
    local: bool = False  # on a cluster of our own, on this machine
    gpu: bool = False

    @property
    def backend_cls(self) -> type:
        return _Backend


class _Backend(_TorchBackend):
    def on_start(self, worker_group: Any, backend_config: Rendezvous) -> None:
        if not backend_config.local:
            super().on_start(worker_group, backend_config)
            return
        # torch's TCP store listens on every interface, whatever address it is given.
        file = os.path.join(ray._private.worker._global_node.get_session_dir_path(), f"rendezvous-{uuid.uuid4().hex}")
        worker_group.execute(_join, file, "nccl" if backend_config.gpu else "gloo", backend_config.timeout_s)

    def on_shutdown(self, worker_group: Any, backend_config: Rendezvous) -> None:
        """The workers are about to be killed. Asking them to leave the group first waits 30 s for a hung one."""


def _join(file: str, backend: str, timeout_s: int) -> None:
    context = ray.train.get_context()
    rank, world = context.get_world_rank(), context.get_world_size()
    store = dist.FileStore(file, world)
    dist.init_process_group(backend, store=store, rank=rank, world_size=world, timeout=timedelta(seconds=timeout_s))


class LeanTrainer(TorchTrainer):
    def _create_default_callbacks(self) -> list[Any]:
        # Each of these starts a Python process. One serves `datasets=`, and the other needs the dashboard.
        idle = (DatasetsCallback, PlacementGroupCleanerCallback) if self.backend_config.local else DatasetsCallback
        return [callback for callback in super()._create_default_callbacks() if not isinstance(callback, idle)]
