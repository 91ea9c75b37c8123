"""Whole jobs on the engine alone, with plain processes in place of Ray."""

import json
import pickle
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors.torch import load_file

from raytrain_app.config.jobfile import read_job
from raytrain_app.data.plan import DataShard
from raytrain_app.engine.loop import Trainer
from raytrain_app.engine.trainer_io import TrainerIO
from raytrain_app.job.resolver import resolve
from raytrain_app.telemetry.outages import OutageLog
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


class StorageReport(NamedTuple):
    cause: str | None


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


def run_engine(job, folder, world_size=1, prepare=None, may_fail=False, deadline=120):
    """Trains or resumes in `folder`, publishes the ranks' metrics, and returns each rank's result.

    Each rank calls `prepare(trainer, io, rank)` before it trains. The console's messages go to messages.txt.
    """
    resolved = resolve(job)
    folder.mkdir(exist_ok=True)

    def train(rank):
        io = trainer_io(resolved, DataShard(rank, world_size), folder)
        trainer = Trainer(resolved.build_task(), resolved.config, torch.device("cpu"), io)
        # The file is unbuffered, so that it has all the metrics of a rank that is killed.
        metrics_file = Path(metrics_folder, str(rank)).open("ab", buffering=0)  # noqa: SIM115
        io.send_metrics = lambda metrics: metrics_file.write(pickle.dumps((trainer.attempt, [metrics])))
        io.report_storage = lambda cause: metrics_file.write(pickle.dumps((trainer.attempt, StorageReport(cause))))
        if prepare:
            prepare(trainer, io, rank)
        return trainer.run()

    with tempfile.TemporaryDirectory() as metrics_folder:
        results = on_ranks(world_size, train, may_fail=may_fail, deadline=deadline)
        publisher = Publisher(folder, resolved.metric_schema(), lambda row: None)
        outages = OutageLog(publisher, job.run.storage_timeout_s)
        for path in Path(metrics_folder).iterdir():
            with path.open("rb") as file:
                while file.peek(1):
                    attempt, sent = pickle.load(file)
                    if isinstance(sent, StorageReport):
                        outages.report("workers", sent.cause)
                        outages.publish()
                    else:
                        publisher.record_metrics(attempt, sent)
        publisher.publish()
    (folder / "messages.txt").write_text("\n".join(message.text for message in publisher.messages))
    return results


def trainer_io(resolved, shard, folder, run_id=""):
    """Returns a TrainerIO that loads the shard's batches in the rank's own process."""
    validation_batches = resolved.validation_batches(shard)
    return TrainerIO(
        batches=lambda steps_taken: resolved.training_batches(shard, steps_taken),
        validation=None if validation_batches is None else lambda: validation_batches,
        folder=Location.of(folder),
        run_id=run_id,
        read_watch=resolved.mixture.watch,
        resumes_version_1=resolved.resumes_version_1,
        has_corrected_data=resolved.has_corrected_data,
    )


def lines(path):
    """Returns the records of a JSON Lines file, which must hold no NaN or infinity."""

    def refuse(constant):
        raise AssertionError(f"{constant} is not strict JSON")

    return [json.loads(line, parse_constant=refuse) for line in Path(path).read_text().splitlines()]


def steady_metrics(folder):
    """Returns the rows of metrics without the figures that depend on the clock."""

    def is_timed(key):
        return any(word in key for word in ("goodput", "badput", "per_sec", "time", "memory", "ray_data"))

    rows = lines(folder / "metrics.jsonl")
    return [{key: value for key, value in row.items() if not is_timed(key)} for row in rows]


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
