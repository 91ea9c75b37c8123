"""The largest difference between a fine-tuning run's weights and those of a plain torch or peft loop.

It trains a small network on a table, with plain processes in place of Ray. Run it from the repository's root.
"""

import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import peft
import torch

import raytrain_app
from raytrain_app.config.schema import Job
from raytrain_app.data.plan import DataShard
from raytrain_app.job.resolver import resolve
from tests.finetune.support import FAULTY_ROWS, ScaledTableNet
from tests.support import datasets
from tests.support.jobs import SGD, run_engine, table_job

_STEPS = 24
_LR = 0.01
_FINETUNE = {
    "freeze": {"freeze": ["first.*"]},
    "lora": {"lora": {"r": 2, "lora_alpha": 8, "target_modules": "all-linear"}},
}


class Case(NamedTuple):
    # This maps rows to the faults that they cause.
    faulty_rows: dict[int, int]
    # The run is started once for each of these, and takes an equal share of its steps on that many workers.
    world_sizes: tuple[int, ...]


_CASES = {
    "clean": Case({}, (1,)),
    "five faults": Case(FAULTY_ROWS, (1,)),
    "resumed": Case({}, (1, 1)),
    "3 workers": Case({}, (3,)),
    "five faults, resumed on 3 workers": Case(FAULTY_ROWS, (2, 3)),
}


def plain_loop(job: Job) -> dict[str, torch.Tensor]:
    """Trains on the clean rows of each of the job's global batches."""
    torch.manual_seed(job.run.seed)
    model = ScaledTableNet()
    if job.finetune.lora:
        model = peft.get_peft_model(model, peft.LoraConfig(**job.finetune.lora)).get_base_model()
    else:
        model.first.requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters(), _LR, weight_decay=0)
    for batch in resolve(job).training_batches(DataShard(), 0):
        rows = np.flatnonzero(batch.inputs["x"][:, 0] == 0)
        x, target = (torch.tensor(batch.inputs[name][rows]) for name in ("x", "target"))
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(x), target).backward()
        optimizer.step()
    return model.state_dict()


def largest_difference(finetune: dict[str, Any], case: Case, folder: Path) -> float:
    table = datasets.table(folder / "table.parquet", codes=case.faulty_rows)
    overrides = SGD | {
        "task.model": "tests.finetune.support:ScaledTableNet",
        "finetune": finetune,
        "data.validation": 0,
        "optim.name": "adamw",
        "optim.lr": _LR,
    }
    for part, world_size in enumerate(case.world_sizes, start=1):
        job = table_job(table, overrides | {"train.steps": _STEPS * part // len(case.world_sizes)})
        run_engine(job, folder / "run", world_size)
    weights = raytrain_app.load(folder / "run", weights="model").model.state_dict()
    return max((weights[name] - expected).abs().max().item() for name, expected in plain_loop(job).items())


def main() -> None:
    for kind, finetune in _FINETUNE.items():
        for name, case in _CASES.items():
            with tempfile.TemporaryDirectory() as folder:
                print(f"{kind:8}{name:36}{largest_difference(finetune, case, Path(folder)):.1e}", flush=True)


if __name__ == "__main__":
    main()
