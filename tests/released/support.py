"""Every use of the package's internal names in this folder. The other modules use only the public interface."""

import hashlib
import uuid
from pathlib import Path
from unittest import mock

import torch

from raytrain_app.assembly import Draft
from raytrain_app.config import Job
from raytrain_app.data.plan import Share
from raytrain_app.data.prepare import in_process
from raytrain_app.engine.host import Host
from raytrain_app.engine.loop import Trainer
from raytrain_app.jobfile import read_job
from raytrain_app.reports import Attempt
from raytrain_app.runfolder.record import RunRecord
from raytrain_app.storage import Location
from raytrain_app.sweeps.file import Sweep
from raytrain_app.telemetry.publisher import Publisher
from tests.support.jobs import assemble
from tests.support.ranks import on_ranks

JOB_SCHEMA = Job
SWEEP_SCHEMA = Sweep


def batches(config, overrides):
    """The job's global training batches and its validation batches, as a task finds them in `samples.host`."""
    assembly = assemble(read_job(config, overrides))
    return list(assembly.training(Share(), 0)), list(assembly.validation(Share()))


def train_without_ray(config, overrides, world=1):
    """Trains or resumes a run as `raytrain train` does, on plain gloo ranks. Returns the run's folder."""
    draft = Draft(read_job(config, overrides))
    draft.prepare(in_process)
    folder = Path(draft.job.run.storage, draft.job.run.name)
    folder.mkdir(parents=True, exist_ok=True)
    record = RunRecord(Location.of(folder))
    assembly = draft.assemble(record.resumed_data(draft.identity()))
    assert not record.is_finished(assembly.job)
    record.start(assembly.job, draft.identity(), assembly.corpus.spec)
    run_id = record.id
    attempt_id = uuid.uuid4().hex

    def train(rank):
        share = Share(rank, world)
        held_out = assembly.validation(share)
        host = Host(
            batches=lambda step: assembly.training(share, step),
            validation=held_out and (lambda: held_out),
            folder=Location.of(folder),
            run_id=run_id,
        )
        trainer = Trainer(assembly.task(), assembly.job, torch.device("cpu"), host)
        attempt = Attempt(attempt_id, trainer.state.step, world, 0.0, trainer.origin)
        reports = []
        host.report = reports.append
        assert trainer.run()
        return attempt, reports

    results = on_ranks(world, train)
    publisher = Publisher(folder, assembly.scheme(), lambda row: None)
    for attempt, reports in results:
        publisher.record(attempt, reports)
    publisher.close()
    record.end(publisher.progress.summary("finished"))
    return folder


def cache_keys(scratch, tasks):
    """For `record.py`: each key in the cache's index, with the text that it is the hash of."""
    index = {path.name for path in (scratch / "runs/.cache/index").iterdir()}
    with mock.patch.object(hashlib, "sha256", wraps=hashlib.sha256) as sha256:
        for task in tasks:
            Draft(read_job(scratch / "runs" / task / "config.yaml"))
    hashed = {hashlib.sha256(call.args[0]).hexdigest()[:32]: call.args[0] for call in sha256.call_args_list}
    assert index <= hashed.keys()
    return {key: text.decode() for key, text in hashed.items() if key in index}
