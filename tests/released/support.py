"""Every use of the package's internal names in this folder. The other modules use only the public interface."""

import hashlib
import uuid
from pathlib import Path
from unittest import mock

import torch

from raytrain_app.config.jobfile import read_job
from raytrain_app.config.schema import Job
from raytrain_app.core.metrics import Attempt
from raytrain_app.data.plan import DataShard
from raytrain_app.data.prepare import run_in_process
from raytrain_app.engine.checkpoint.checkpoints import read_checkpoint, write_checkpoint
from raytrain_app.engine.loop import Trainer
from raytrain_app.job.resolver import JobResolver, resolve
from raytrain_app.runfolder.record import RunRecord
from raytrain_app.sweeps.file import Sweep
from raytrain_app.telemetry.publisher import Publisher
from raytrain_app.utils.storage import Location
from tests.support.jobs import trainer_io
from tests.support.ranks import on_ranks

JOB_SCHEMA = Job
SWEEP_SCHEMA = Sweep


def batches(config, overrides):
    """The job's global training batches and its validation batches, as a task finds them in `samples.host`."""
    resolved = resolve(read_job(config, overrides))
    return list(resolved.training_batches(DataShard(), 0)), list(resolved.validation_batches(DataShard()))


def train_without_ray(config, overrides, world_size=1, on_warning=lambda text: None, prepare=lambda: None):
    """Trains or resumes a run as `raytrain train` does, on plain gloo ranks. Returns the run's folder."""
    resolver = JobResolver(read_job(config, overrides))
    resolver.prepare(run_in_process)
    folder = Path(resolver.job.run.storage, resolver.job.run.name)
    folder.mkdir(parents=True, exist_ok=True)
    record = RunRecord(Location.of(folder))
    resolved = resolver.resolve_run(record)
    assert not record.is_finished(resolver.settings(), resolved.config.train.steps)
    for warning in resolved.warnings:
        on_warning(warning)
    record.write_start(resolved.stored_config, resolver.identity(), resolved.mixture.spec, resolved.has_corrected_data)
    run_id = record.id
    attempt_id = uuid.uuid4().hex

    def train(rank):
        prepare()
        io = trainer_io(resolved, DataShard(rank, world_size), folder, run_id)
        trainer = Trainer(resolved.build_task(), resolved.config, torch.device("cpu"), io)
        attempt = Attempt(attempt_id, trainer.state.step, world_size, 0.0, trainer.start_message)
        rank_metrics = []
        io.send_metrics = rank_metrics.append
        assert trainer.run()
        return attempt, rank_metrics

    results = on_ranks(world_size, train)
    publisher = Publisher(folder, resolved.metric_schema(), lambda row: None)
    for attempt, rank_metrics in results:
        publisher.record_metrics(attempt, rank_metrics)
    publisher.close()
    for message in publisher.messages:
        if message.is_warning:
            on_warning(message.text)
    record.write_summary(publisher.progress.summary("finished"))
    return folder


def set_best_loss(checkpoint_folder, loss):
    snapshot = read_checkpoint(Location.of(checkpoint_folder))
    snapshot.values["state"]["best"] = loss
    write_checkpoint(Location.of(checkpoint_folder), snapshot, before_publishing=lambda: None)


def cache_keys(scratch, tasks):
    """For `record.py`: each key in the cache's index, with the text that it is the hash of."""
    index = {path.name for path in (scratch / "runs/.cache/index").iterdir()}
    with mock.patch.object(hashlib, "sha256", wraps=hashlib.sha256) as sha256:
        for task in tasks:
            JobResolver(read_job(scratch / "runs" / task / "config.yaml"))
    hashed = {hashlib.sha256(call.args[0]).hexdigest()[:32]: call.args[0] for call in sha256.call_args_list}
    assert index <= hashed.keys()
    return {key: text.decode() for key, text in hashed.items() if key in index}
