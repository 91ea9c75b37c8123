"""The models and data that `speed` gives every contender, and the step counter inside them."""

import secrets
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import torch.distributed as dist
from torch import Tensor, nn

from benchmarks.turns import step_counter
from raytrain_app import demo
from raytrain_app.config.jobfile import read_job
from raytrain_app.config.schema import Job
from raytrain_app.core.batch import Arrays, Batch
from raytrain_app.core.contract import Samples
from raytrain_app.data.plan import DataShard
from raytrain_app.data.prepare import run_in_process
from raytrain_app.job.resolved import ResolvedJob
from raytrain_app.job.resolver import JobResolver
from raytrain_app.models.policy import Inputs, PolicyNetwork

WORLD = 2
FAULTS = ("NaN input", "NaN loss", "NaN gradient", "OOM in forward", "OOM in backward")
_MARK = 1000  # a sample whose first value is this, plus a fault's position, carries that fault
_KEPT_BATCHES = 64


def counted(model: nn.Module, counter: str) -> nn.Module:
    """Rank 0 counts its forward passes."""
    steps = step_counter(counter) if dist.get_rank() == 0 else np.zeros(1)

    def tick(*_: Any) -> None:
        steps[0] += 1

    model.register_forward_pre_hook(tick)
    return model


class Layers(nn.Module):
    def __init__(self, width: int, faulty: bool) -> None:
        super().__init__()
        self.layers = nn.Sequential(*[each for _ in range(8) for each in (nn.Linear(width, width), nn.ReLU())][:-1])
        self._faulty, self._struck = faulty, set[int]()

    def forward(self, x: Tensor) -> Tensor:
        output = self.layers(x)
        if not self._faulty:
            return output
        fault = x[:, :1] - _MARK
        self._run_out(3, fault)
        if output.requires_grad:
            output.register_hook(lambda _: self._run_out(4, fault))
        return output * torch.where(fault == 1, torch.nan, 1) + torch.sqrt(0 * output + (fault != 2))

    def _run_out(self, number: int, fault: Tensor) -> None:
        if number not in self._struck and (fault == number).any():
            self._struck.add(number)
            raise torch.OutOfMemoryError("CUDA out of memory.")


def layers(width: int, faulty: bool, counter: str) -> nn.Module:
    return counted(Layers(width, faulty), counter)


def policy(embodiments: dict[str, tuple[int, int]], horizon: int, inputs: Inputs, counter: str) -> nn.Module:
    return counted(PolicyNetwork(embodiments, horizon, inputs), counter)


@dataclass(frozen=True)
class Workload:
    name: str
    width: int | None  # None for the demo's policy
    rows: int  # a rank
    folder: Path
    steps: int = 20_000  # more than a timed run gets to
    faults: tuple[int, ...] = ()
    id: str = ""

    @property
    def counter(self) -> Path:
        return self.folder / f"{self.id}.steps"

    @property
    def log(self) -> Path:
        return self.folder / f"{self.id}.log"

    def anew(self) -> "Workload":
        """For one run, with a counter of its own."""
        fresh = replace(self, id=secrets.token_hex(4))
        fresh.counter.write_bytes(bytes(8))
        return fresh

    def job(self) -> Job:
        counter = {"counter": str(self.counter)}
        settings = {"run.storage": self.folder, "data.validation": 0, "optim.lr": 1e-4, "scaling.workers": WORLD}
        settings |= {"train.steps": self.steps, "train.batch_size": WORLD * self.rows, "scaling.gpu": False}
        settings |= {"optim.schedule": "constant", "optim.warmup_steps": 0, "wandb.mode": "offline"}
        settings["checkpoint.every_minutes"] = (
            2 * 10 / 60
        )  # the default's 10 s, for a run that is stopped half the time
        if self.width is None:
            return read_job(demo.JOB_FILE, settings | {"task.model": f"{__name__}:policy", "task.model_args": counter})
        arguments = counter | {"width": self.width, "faulty": bool(self.faults)}
        task = {"use": "supervised", "model": f"{__name__}:layers", "model_args": arguments}
        return read_job({"task": task, "data": {"sources": [{"path": self._table(self.width)}]}}, settings)

    def _table(self, width: int) -> Path:
        path = self.folder / f"{self.name}-{'-'.join(map(str, self.faults))}.parquet"
        if not path.exists():
            rows = WORLD * self.rows * min(_KEPT_BATCHES, self.steps)
            x, target = np.random.default_rng(0).standard_normal((2, rows, width), np.float32)
            for fault in self.faults:
                x[fault, 0] = _MARK + fault if fault else np.nan
            columns = {"x": x, "target": target}
            pq.write_table(
                pa.table({k: pa.FixedSizeListArray.from_arrays(v.ravel(), width) for k, v in columns.items()}), path
            )
        return path

    def resolved(self) -> ResolvedJob:
        resolver = JobResolver(self.job())
        resolver.prepare(run_in_process)
        return resolver.resolve()

    def kept(self, share: DataShard) -> list[Arrays]:
        """The product's own first batches. The others keep them in memory, and so pay nothing for data."""
        batches = zip(range(_KEPT_BATCHES), self.resolved().training_batches(share, 0), strict=False)
        return [batch.to_columns() if self.width is None else dict(batch.inputs) for _, batch in batches]

    def batches(self) -> Iterator[Arrays]:
        kept = self.kept(DataShard(dist.get_rank(), WORLD))
        return (kept[step % len(kept)] for step in range(self.steps))


class Loss(nn.Module):
    """The model and its loss, for the other contenders."""

    def __init__(self, workload: Workload) -> None:
        super().__init__()
        torch.manual_seed(0)
        self._task, self._is_policy = workload.resolved().build_task(), workload.width is None
        self.model = self._task.build_model()

    def forward(self, batch: Arrays) -> Tensor:
        if not self._is_policy:
            return nn.functional.mse_loss(self.model(torch.as_tensor(batch["x"])), torch.as_tensor(batch["target"]))
        samples = Samples(Batch.from_columns(batch), torch.device("cpu"))
        mask = samples.masks["action"]
        return (self._task.losses(self.model, samples)["action"] * mask).sum() / mask.sum()
