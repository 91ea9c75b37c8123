"""A Ray Train backend that forms no process group. The workers form their own, anew whenever one leaves or joins."""

from dataclasses import dataclass

from ray.train.backend import Backend, BackendConfig


@dataclass
class WithoutProcessGroup(BackendConfig):
    # `TorchTrainer` reads this, and sets it if it is empty. Nothing uses it.
    backend: str = "gloo"

    @property
    def backend_cls(self) -> type:
        return _Backend


class _Backend(Backend):
    share_cuda_visible_devices = True
