"""The models and data that `speed` gives every contender, and the clock inside them."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import torch.distributed as dist
from torch import Tensor, nn

from raytrain_app import demo
from raytrain_app.assembly import Assembly, Draft
from raytrain_app.batch import Arrays, Batch
from raytrain_app.config import Job
from raytrain_app.contract import Samples
from raytrain_app.data.plan import Share
from raytrain_app.data.prepare import in_process
from raytrain_app.jobfile import read_job
from raytrain_app.models.policy import Inputs, PolicyNetwork

WORLD = 2
FAULTS = ("NaN input", "NaN loss", "NaN gradient", "OOM in forward", "OOM in backward")
_MARK = 1000  # a sample whose first value is this, plus a fault's position, carries that fault
_KEPT_BATCHES = 64


def clocked(model: nn.Module, marks: tuple[int, int], file: str) -> nn.Module:
    """Rank 0 writes the mean time between its forward passes numbered `marks`."""
    calls, times = iter(range(2**62)), []

    def tick(*_: Any) -> None:
        if next(calls) in marks:
            times.append(time.perf_counter())
            if len(times) == 2 and not dist.get_rank():
                Path(file).write_text(str((times[1] - times[0]) / (marks[1] - marks[0])))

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


def layers(width: int, faulty: bool, marks: tuple[int, int], file: str) -> nn.Module:
    return clocked(Layers(width, faulty), marks, file)


def policy(
    embodiments: dict[str, tuple[int, int]], horizon: int, inputs: Inputs, marks: tuple[int, int], file: str
) -> nn.Module:
    return clocked(PolicyNetwork(embodiments, horizon, inputs), marks, file)


@dataclass(frozen=True)
class Workload:
    name: str
    width: int | None  # None for the demo's policy
    rows: int  # a rank
    timed: int  # steps
    folder: Path
    warm: int = 20
    faults: tuple[int, ...] = ()

    @property
    def steps(self) -> int:
        return self.warm + self.timed + 1

    @property
    def clock(self) -> Path:
        return self.folder / f"{self.name}.seconds"

    def job(self) -> Job:
        clock = {"marks": [self.warm, self.warm + self.timed], "file": str(self.clock)}
        settings = {"run.storage": self.folder, "data.validation": 0, "optim.lr": 1e-4, "scaling.workers": WORLD}
        settings |= {"train.steps": self.steps, "train.batch_size": WORLD * self.rows, "scaling.gpu": False}
        if self.width is None:
            return read_job(demo.JOB_FILE, settings | {"task.model": f"{__name__}:policy", "task.model_args": clock})
        arguments = clock | {"width": self.width, "faulty": bool(self.faults)}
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

    def assembly(self) -> Assembly:
        draft = Draft(self.job())
        draft.prepare(in_process)
        return draft.assemble()

    def kept(self, share: Share) -> list[Arrays]:
        """The product's own first batches. The others keep them in memory, and so pay nothing for data."""
        batches = zip(range(_KEPT_BATCHES), self.assembly().training(share, 0), strict=False)
        return [batch.to_columns() if self.width is None else dict(batch.inputs) for _, batch in batches]

    def batches(self) -> Iterator[Arrays]:
        kept = self.kept(Share(dist.get_rank(), WORLD))
        return (kept[step % len(kept)] for step in range(self.steps))


class Loss(nn.Module):
    """The model and its loss, for the other contenders."""

    def __init__(self, workload: Workload) -> None:
        super().__init__()
        torch.manual_seed(0)
        self._task, self._is_policy = workload.assembly().task(), workload.width is None
        self.model = self._task.build_model()

    def forward(self, batch: Arrays) -> Tensor:
        if not self._is_policy:
            return nn.functional.mse_loss(self.model(torch.as_tensor(batch["x"])), torch.as_tensor(batch["target"]))
        samples = Samples(Batch.from_columns(batch), torch.device("cpu"))
        mask = samples.masks["action"]
        return (self._task.losses(self.model, samples)["action"] * mask).sum() / mask.sum()
