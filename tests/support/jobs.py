"""Whole jobs on the engine alone, with plain processes in place of Ray."""

import json
import pickle
import tempfile
import uuid
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file

from raytrain_app.config.jobfile import read_job
from raytrain_app.core.metrics import Attempt
from raytrain_app.data.plan import DataShard
from raytrain_app.engine.loop import Trainer
from raytrain_app.engine.trainer_io import TrainerIO
from raytrain_app.job.resolver import resolve
from raytrain_app.telemetry.publisher import Publisher
from raytrain_app.utils.storage import Location
from tests.support import toys
from tests.support.ranks import on_ranks

SGD = {
    "optim.name": "sgd",
    "optim.lr": 0.1,
    "optim.schedule": "constant",
    "optim.warmup_steps": 0,
    "optim.clip_norm": None,
}


def table_job(path, overrides=None):
    job = {
        "run": {"storage": str(path.parent / "runs")},
        "task": {"use": "supervised", "model": "tests.support.toys:TableNet"},
        "data": {"sources": [{"path": str(path)}]},
        "train": {"steps": 20, "batch_size": 16, "log_every": 5},
    }
    return read_job(job, overrides)


def policy_job(*roots, **overrides):
    job = {
        "run": {"storage": str(roots[0].parent / "runs")},
        "task": {"use": "policy", "horizon": 4, "model_args": {"width": 32, "depth": 1}},
        "data": {"sources": [{"path": str(root)} for root in roots]},
        "train": {"steps": 10, "batch_size": 8},
    }
    return read_job(job, {key.replace("__", "."): value for key, value in overrides.items()})


def run_engine(job, folder, world_size=1, prepare=None, may_fail=False):
    """Trains or resumes in `folder`, publishes what the ranks reported, and returns their results."""
    resolved = resolve(job)
    folder.mkdir(exist_ok=True)

    def train(rank):
        share, mail = DataShard(rank, world_size), Path(mailbox, str(rank)).open("ab", buffering=0)  # noqa: SIM115
        held_out = resolved.validation_batches(share)
        host = TrainerIO(
            lambda step: resolved.training_batches(share, step),
            held_out and (lambda: held_out),
            folder=Location.of(folder),
        )
        trainer = Trainer(resolved.build_task(), resolved.config, torch.device("cpu"), host)
        attempt = Attempt(attempt_id, trainer.state.step, world_size, 0.0, trainer.origin)
        host.send_metrics = lambda report: mail.write(pickle.dumps((attempt, [report])))
        if prepare:
            prepare(trainer, host, rank)
        return trainer.run()

    attempt_id = uuid.uuid4().hex
    with tempfile.TemporaryDirectory() as mailbox:
        results = on_ranks(world_size, train, may_fail=may_fail)
        publisher = Publisher(folder, resolved.metric_schema(), lambda row: None)
        for path in Path(mailbox).iterdir():
            with path.open("rb") as mail:
                while mail.peek(1):
                    publisher.record(*pickle.load(mail))
        publisher.publish()
    (folder / "news.txt").write_text("\n".join(message.text for message in publisher.messages))
    return results


def lines(path):
    def refuse(constant):
        raise AssertionError(f"{constant} is not strict JSON")

    return [json.loads(line, parse_constant=refuse) for line in Path(path).read_text().splitlines()]


def steady_metrics(folder):
    """The rows without the figures that depend on the clock."""
    timed = ("goodput", "badput", "per_sec", "time", "memory")
    return [
        {k: v for k, v in row.items() if not any(word in k for word in timed)}
        for row in lines(folder / "metrics.jsonl")
    ]


def exported(folder, name="final"):
    files = sorted((folder / name).glob("*.safetensors"))
    assert files
    return {f"{file.stem}/{key}": tensor for file in files for key, tensor in load_file(file).items()}


def plain_table_loop(job):
    """Stock torch on the clean rows of each of the job's global batches."""
    torch.manual_seed(0)
    model = toys.TableNet()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for batch in resolve(job).training_batches(DataShard(), 0):
        rows = np.flatnonzero(batch.inputs["x"][:, 0] == 0)
        optimizer.zero_grad()
        x, target = (torch.tensor(batch.inputs[name][rows]) for name in ("x", "target"))
        torch.nn.functional.mse_loss(model(x), target).backward()
        optimizer.step()
    return model.state_dict()
