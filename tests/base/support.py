"""Small models with a frozen trunk of each origin, and a way to train them in the test's own process."""

import json
import os
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import nn

import raytrain_app
from raytrain_app.data.plan import DataShard
from raytrain_app.engine.loop import Trainer
from raytrain_app.job.resolver import resolve
from tests.support import datasets, toys
from tests.support.jobs import SGD, table_job, trainer_io

INPUTS = torch.cat([torch.zeros(6, 1), torch.linspace(-2, 2, 24).reshape(6, 4)], dim=1)


def from_file(path, cast=False):
    model = toys.TableNet()
    model.first.load_state_dict(torch.load(path) if path.endswith(".pt") else load_file(path))
    return model.bfloat16() if cast else model


def unseeded():
    """Has other weights in each process and at each call."""
    torch.manual_seed(int.from_bytes(os.urandom(4)))
    return toys.TableNet()


def save_trunk(path, seed=1):
    torch.manual_seed(seed)
    save = torch.save if path.suffix == ".pt" else save_file
    save(nn.Linear(4, 8).state_dict(), path)
    return str(path)


def model_keys(factory, **arguments):
    return {"task.model": f"{factory.__module__}:{factory.__name__}", "task.model_args": arguments}


def make_job(root, name="run", codes=None, **keys):
    """Returns a job that freezes the trunk. Each keyword is a mapping of overrides, or a key with `__` for a dot."""
    path = root / "table.parquet"
    if not path.exists():
        datasets.table(path, codes=codes)
    overrides = SGD | {"run.name": name, "finetune.freeze": ["first.*"], "train.steps": 4, "checkpoint.every": 2}
    overrides |= keys.pop("model", {})
    return table_job(path, overrides | {key.replace("__", "."): value for key, value in keys.items()})


def folder_of(job):
    return Path(job.run.storage, job.run.name)


def start(job):
    resolved = resolve(job)
    folder_of(job).mkdir(parents=True, exist_ok=True)
    io = trainer_io(resolved, DataShard(), folder_of(job))
    return Trainer(resolved.build_task(), resolved.config, torch.device("cpu"), io)


def train(job):
    trainer = start(job)
    assert trainer.run()
    return trainer


@torch.no_grad()
def outputs(model):
    return model.eval()(INPUTS)


def loaded_outputs(path, **options):
    return outputs(raytrain_app.load(path, **options).model)


def saved_names(folder):
    """Returns the names of the tensors in all the files below the folder, without a checkpoint's prefixes."""
    return {key.rpartition("/")[-1] for file in folder.rglob("*.safetensors") for key in load_file(file)}


def meta_of(run):
    return json.loads((run / "final/meta.json").read_text())


def checkpoint_of(run, step):
    (folder,) = run.glob(f"checkpoints/step-{step:012d}-*")
    return folder
