"""Other ways to train a workload with AdamW, clipping and an EMA. Each returns whether its weights ended finite."""

import copy
import logging
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from benchmarks.workloads import WORLD, Loss, Workload
from raytrain_app.core.batch import Arrays
from raytrain_app.data.plan import DataShard

LR, DECAY = 1e-4, 0.999


class Ema:
    def __init__(self, model: nn.Module, sync_errors: bool = False) -> None:
        self._live = [each.detach() for each in model.parameters()]
        self._averages, self._together = copy.deepcopy(self._live), sync_errors

    def update(self) -> None:
        if self._together:
            torch._foreach_lerp_(self._averages, self._live, 1 - DECAY)
        else:
            for average, live in zip(self._averages, self._live, strict=True):
                average.lerp_(live, 1 - DECAY)


def _finite(model: nn.Module) -> bool:
    return all(each.isfinite().all() for each in model.parameters())


def _loop(model: nn.Module, batches: Iterable[Arrays], tuned: bool = False) -> bool:
    optimizer = torch.optim.AdamW(model.parameters(), LR, weight_decay=0, fused=tuned or None)
    ema = Ema(model, tuned)
    for batch in batches:
        optimizer.zero_grad()
        model(batch).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=tuned or None)
        optimizer.step()
        ema.update()
    return _finite(model)


def plain(workload: Workload) -> bool:
    return _loop(DistributedDataParallel(Loss(workload)), workload.batches())


def tuned(workload: Workload) -> bool:
    model = DistributedDataParallel(Loss(workload), gradient_as_bucket_view=True, bucket_cap_mb=25)
    return _loop(model, workload.batches(), tuned=True)


def accelerate(workload: Workload) -> bool:
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True), Loss(workload)
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), LR, weight_decay=0))
    assert isinstance(model, DistributedDataParallel)
    ema = Ema(model)
    for batch in workload.batches():
        optimizer.zero_grad()
        accelerator.backward(model(batch))
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        ema.update()
    return _finite(model)


def lightning(workload: Workload) -> bool:
    import lightning as framework

    class Module(framework.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.loss = Loss(workload)
            self.ema = Ema(self.loss)

        def training_step(self, batch: Arrays) -> torch.Tensor:
            return self.loss(batch)

        def on_train_batch_end(self, *_: Any) -> None:
            self.ema.update()

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.AdamW(self.parameters(), LR, weight_decay=0)

    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    module, options = Module(), {"max_steps": workload.steps, "max_epochs": 1, "gradient_clip_val": 1.0}
    framework.Trainer(accelerator="cpu", devices=WORLD, strategy="ddp", **options, **quiet).fit(
        module, workload.batches()
    )
    return _finite(module)


def ray_train(workload: Workload) -> bool:
    """As its documentation has it: a dataset given to the trainer, which splits it with `streaming_split`."""
    import ray.data
    import ray.train.torch
    from ray.train import RunConfig, ScalingConfig

    from raytrain_app.runtime.cluster.connection import connected

    # A rank's batch has every robot, which plain DDP needs.
    kept = [batch for rank in range(WORLD) for batch in workload.kept(DataShard(rank, WORLD))]
    rows = {name: np.concatenate([batch[name] for batch in kept]) for name in kept[0]}
    passes = -(-WORLD * workload.steps // len(kept))

    def work() -> bool:
        torch.set_num_threads(1)
        warnings.simplefilter("ignore")
        batches = ray.train.get_dataset_shard("train").iter_batches(batch_size=workload.rows)
        return _loop(ray.train.torch.prepare_model(Loss(workload)), batches)

    with connected(None, WORLD + 1):  # a CPU more than the workers hold, or its data would never load
        ray.data.DataContext.get_current().enable_progress_bars = False
        # Its best case. While rows are still to be made, the splitter's loop takes most of a core.
        blocks = ray.data.range(1).map_batches(lambda _: rows).to_arrow_refs()
        data = {"train": ray.data.from_arrow_refs(blocks * passes)}
        own, scaling = RunConfig(workload.id, str(workload.folder)), ScalingConfig(num_workers=WORLD)
        trainer = ray.train.torch.TorchTrainer(work, scaling_config=scaling, run_config=own, datasets=data)
        return trainer.fit().return_value
