"""Applies `finetune.moved`, which says where a base is that is no longer where the run began with it."""

from contextlib import suppress

from raytrain_app.config.schema import Job, replace_keys
from raytrain_app.engine.checkpoint.checkpoints import CheckpointManager
from raytrain_app.errors import JobError
from raytrain_app.model_state import checkpoint_files
from raytrain_app.model_state.base.moves import names_source, require_named_sources, with_moves
from raytrain_app.model_state.base.record import BaseRecord
from raytrain_app.model_state.saved import open_saved
from raytrain_app.utils.storage import Location


def with_moved_base(job: Job) -> Job:
    """Returns the job with the new names in its task. Raises JobError if it names a base that its run has lost."""
    moved = job.finetune.moved
    if moved and not job.finetune.is_active and not job.run.init_from:
        raise JobError("finetune.moved is for a job with finetune.freeze or finetune.lora, whose run records its base.")
    task = with_moves(job.task, moved)
    for old, new in moved.items():
        if not names_source(task, new):
            raise JobError(f"finetune.moved: no key under `task` names {old}. Write it as the job does.")
    if record := _stored_base(job) or _earlier_base(job):
        require_named_sources(task, record)
    return replace_keys(job, {"task": task})


def before_moves(job: Job) -> Job:
    """Returns the job with the old names in its task, which is how its run knows it. The workers verify the base."""
    old_names = {new: old for old, new in job.finetune.moved.items()}
    return replace_keys(job, {"task": with_moves(job.task, old_names)})


def _stored_base(job: Job) -> BaseRecord | None:
    if not job.run.name or not job.finetune.is_active:
        return None
    # Storage that fails is reported when the run's folder is opened.
    with suppress(OSError):
        folder = Location.of(job.run.storage) / job.run.name / checkpoint_files.FOLDER
        state = CheckpointManager(folder, job.checkpoint.keep).read_newest_state()
        if state is not None and "base" in state:
            return BaseRecord.from_json(state["base"])
    return None


def _earlier_base(job: Job) -> BaseRecord | None:
    # A run that resumes does not need the earlier run, and a new one is told later what is wrong with it.
    with suppress(JobError, OSError):
        return open_saved(Location.of(job.run.init_from)).base if job.run.init_from else None
    return None
