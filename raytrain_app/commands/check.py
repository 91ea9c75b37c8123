"""`raytrain check` resolves a job, prepares its data and takes one training step, all in this process."""

from itertools import islice

from raytrain_app.commands.device import local_device
from raytrain_app.config.schema import Job, Scaling, replace_keys
from raytrain_app.data.plan import DataShard
from raytrain_app.engine.loop import Trainer
from raytrain_app.engine.trainer_io import TrainerIO
from raytrain_app.engine.validation import validate
from raytrain_app.errors import JobError, RunFailed
from raytrain_app.job.resolved import ResolvedJob
from raytrain_app.job.resolver import resolve
from raytrain_app.telemetry.console import Console

_FIRST_STEP = 1


def check(job: Job, console: Console) -> Job:
    """Returns the job as a run would store it, or raises JobError. It writes nothing but the prepared data."""
    resolved = resolve(job, console.info_throttled)
    for line in resolved.describe_sources():
        console.info(line)
    for warning in resolved.warnings:
        console.warn(warning)
    _take_first_step(resolved, console)
    return resolved.stored_config


def _take_first_step(resolved: ResolvedJob, console: Console) -> None:
    """Trains on rank 0's shard of the first batch, validates on one batch, and says how that went."""
    # No faults are injected, and a bad sample is dropped alone, so that only a real problem can skip the step.
    config = replace_keys(resolved.config, {"guard.faults": [], "guard.policy": "drop_samples"})
    shard = DataShard(rank=0, world_size=_smallest_world_size(config.scaling))
    batch = next(iter(resolved.training_batches(shard, steps_taken=0)))
    device = local_device(config.scaling)
    io = TrainerIO(lambda steps_taken: [batch])
    try:
        trainer = Trainer(resolved.build_task(), config, device, io)
        result = trainer.step(batch)
        _validate_one_batch(trainer, resolved, shard)
    except RunFailed as error:
        raise JobError(_summarise_traceback(str(error))) from error
    if result.action == "skipped":
        raise JobError(f"The first step was skipped, for {result.cause}. Check the data and the model. {result.detail}")

    trainer.meter.record_step(_FIRST_STEP, batch, result)
    metrics = trainer.meter.collect_metrics(trainer.state, close_window=True)
    for incident in metrics.incidents:
        console.warn(incident.describe())
    loss = None if metrics.train is None else metrics.train.loss(trainer.task_runner.terms)
    loss_text = "no tokens" if loss is None else f"loss {loss:.4g}"
    num_parameters = sum(parameter.numel() for parameter in trainer.state.parameters)
    console.info(f"One step of {len(batch)} samples ran on {device}, with {num_parameters:,} parameters: {loss_text}.")


def _smallest_world_size(scaling: Scaling) -> int:
    """The fewest workers have the largest shards, so this is the case that needs the most memory."""
    if scaling.workers == "auto":
        return 1
    if isinstance(scaling.workers, list):
        return min(scaling.workers)
    return scaling.workers


def _validate_one_batch(trainer: Trainer, resolved: ResolvedJob, shard: DataShard) -> None:
    """Makes a broken metric fail here, and not at the run's first validation."""
    batches = resolved.validation_batches(shard)
    if batches is None:
        return
    first_batch = islice(batches, 1)
    with trainer.group.sync_errors("in validation"):
        micro_batch_size = trainer.state.micro_batch.size()
        validate(trainer.task_runner, first_batch, _FIRST_STEP, micro_batch_size, meter=trainer.meter)


def _summarise_traceback(traceback: str) -> str:
    """Returns a message with the exception, and with the innermost frame that is in the user's own code."""
    lines = traceback.splitlines()
    # The frames of a traceback are indented, so the last line that is not indented holds the exception.
    unindented_lines = [line for line in lines if line and not line.startswith(" ")]
    exception = unindented_lines[-1] if unindented_lines else ""

    all_frames = [line.strip() for line in lines if line.startswith('  File "')]
    user_frames = [frame for frame in all_frames if "/torch/" not in frame and "/raytrain_app/" not in frame]
    frames = user_frames or all_frames
    innermost_frame = frames[-1] if frames else ""
    return f"A trial step raised {exception}\n  {innermost_frame}\nCheck task.model against the data."
