"""`TorchTrainer`, less the parts that cost start-up time and do nothing here. This leans on Ray's internals."""

from typing import Any

from ray.data._internal.cluster_autoscaler.default_autoscaling_coordinator import get_or_create_autoscaling_coordinator
from ray.train.torch import TorchTrainer
from ray.train.v2._internal.callbacks.datasets import DatasetsCallback
from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback


class LeanTrainer(TorchTrainer):
    def fit(self) -> Any:
        get_or_create_autoscaling_coordinator()  # else the controller starts it, and waits for it
        return super().fit()

    def _create_default_callbacks(self) -> list[Any]:
        # Each of these starts a Python process. One serves `datasets=`, and the other needs the dashboard.
        idle = (DatasetsCallback, PlacementGroupCleanerCallback) if self.backend_config.local else DatasetsCallback
        return [callback for callback in super()._create_default_callbacks() if not isinstance(callback, idle)]
