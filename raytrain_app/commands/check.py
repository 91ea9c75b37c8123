"""`raytrain check`: the job, its data and one step, in this process."""

from itertools import islice

import torch

from raytrain_app.config.schema import Job, replace_keys
from raytrain_app.data.plan import DataShard
from raytrain_app.engine.loop import Trainer
from raytrain_app.engine.trainer_io import TrainerIO
from raytrain_app.engine.validation import validate
from raytrain_app.errors import JobError, RunFailed
from raytrain_app.job.resolver import resolve
from raytrain_app.telemetry.console import Console


def check(job: Job, console: Console) -> Job:
    """Returns the resolved job. Of a run's storage it writes only the prepared data."""
    resolved = resolve(job, console.info_throttled)
    for line in resolved.describe_sources():
        console.info(line)
    for warning in resolved.mixture.warnings:
        console.warn(warning)

    job = replace_keys(resolved.config, {"guard.faults": [], "guard.policy": "drop_samples"})
    workers = job.scaling.workers
    share = DataShard(0, workers[0] if isinstance(workers, list) else 1 if workers == "auto" else workers)
    batch = next(iter(resolved.training_batches(share, 0)))
    device = torch.device("cuda:0" if job.scaling.gpu is not False and torch.cuda.is_available() else "cpu")
    try:
        trainer = Trainer(resolved.build_task(), job, device, TrainerIO(lambda step: [batch]))
        outcome = trainer.step(batch)
        if held_out := resolved.validation_batches(share):  # so that a broken metric shows now
            with trainer.group.sync_errors("in validation"):
                validate(trainer.objective, islice(held_out, 1), 1, trainer.state.micro_batch.size(), trainer.meter)
    except RunFailed as error:
        raise JobError(_briefly(str(error))) from error
    if outcome.action == "skipped":
        raise JobError(
            f"The first step was skipped, for {outcome.cause}. Check the data and the model. {outcome.detail}"
        )
    trainer.meter.add(1, batch, outcome)
    report = trainer.meter.collect_metrics(trainer.state, True)
    for incident in report.incidents:
        console.warn(incident.describe())
    loss = report.train and report.train.loss(trainer.objective.terms)
    parameters = sum(parameter.numel() for parameter in trainer.state.parameters)
    result = "no tokens" if loss is None else f"loss {loss:.4g}"
    console.info(f"One step of {len(batch)} samples ran on {device}, with {parameters:,} parameters: {result}.")
    return resolved.stored_config


def _briefly(failure: str) -> str:
    """The exception and the innermost frame outside torch and this package, out of a traceback."""
    lines = failure.splitlines()
    frames = [line.strip() for line in lines if line.startswith('  File "')]
    own = [frame for frame in frames if "/torch/" not in frame and "/raytrain_app/" not in frame]
    message = next((line for line in reversed(lines) if line and not line.startswith(" ")), "")
    return f"A trial step raised {message}\n  {(own or frames or [''])[-1]}\nCheck task.model against the data."
