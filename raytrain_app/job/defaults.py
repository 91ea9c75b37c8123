"""The defaults that depend on a job's model: some of the task's settings, and the learning rate."""

from collections.abc import Mapping
from typing import Any

from raytrain_app.config import yamltext
from raytrain_app.config.schema import Job, TaskSettings, replace_keys
from raytrain_app.core.contract import FINE_TUNING_LR, LORA_LR, Task
from raytrain_app.core.notes import Note, correction
from raytrain_app.data.formats.sequences.corrections import NOT_BYTES
from raytrain_app.data.source import PreparedSource
from raytrain_app.job.encoder_defaults import trains_encoder, with_encoder_defaults
from raytrain_app.job.presets import with_lerobot_presets
from raytrain_app.tasks import BUILT_IN
from raytrain_app.tasks.causal_lm import CausalSettings
from raytrain_app.tasks.diffusion.schedules import init_from_schedule_notes
from raytrain_app.tasks.diffusion.settings import DiffusionSettings
from raytrain_app.tasks.lerobot import LeRobotSettings
from raytrain_app.utils.storage import Location
from raytrain_app.utils.tokenizer import BYTE_TOKENIZER


def fill_in_settings(job: Job, task_class: type[Task], settings: TaskSettings) -> tuple[Job, frozenset[str]]:
    """Writes the task's own choices into `settings`. A run of format version 1 has nulls.

    Returns the job with what the task freezes and any optimiser preset, and the keys of those choices.
    """
    job = with_encoder_defaults(job, settings)
    defaults = task_class.default_settings(settings)
    if defaults.new_runs_only and _began_without(job, defaults.values):
        return job, frozenset()
    for key, value in defaults.values.items():
        setattr(settings, key, value)
    if defaults.freeze and not job.finetune.is_active:
        job = replace_keys(job, {"finetune.freeze": list(defaults.freeze)})
    if isinstance(settings, LeRobotSettings):
        job = with_lerobot_presets(job, settings)
    return job, frozenset(f"task.{key}" for key in defaults.values)


def source_notes(source: PreparedSource, chosen_keys: frozenset[str]) -> list[Note]:
    """Returns a source's notes. Its text was read as bytes by format version 1 only if the job names no tokenizer."""
    return [note for note in source.notes if note.text != NOT_BYTES or "task.tokenizer" in chosen_keys]


def _began_without(job: Job, values: Mapping[str, Any]) -> bool:
    """Returns whether the job's folder holds a run in which these task keys are null."""
    if not job.run.name:
        return False
    file = Location.of(job.run.storage) / job.run.name / "config.yaml"
    try:
        stored_task = yamltext.parse(file.read_bytes(), str(file))["task"]
        return all(stored_task.get(key) is None for key in values)
    except (OSError, ValueError, KeyError, TypeError):
        # There is no such run, or its folder has a fault that is reported when the folder is opened.
        return False


def rate_depends_on_model(task_class: type[Task], settings: TaskSettings) -> bool:
    """Returns whether pretrained weights in the model would lower the default rate. A user's own default stands."""
    return _has_built_in_rate(task_class) and bool(settings.model) and task_class.default_lr(settings) > FINE_TUNING_LR


def lora_rate(task_class: type[Task], settings: TaskSettings) -> float:
    """Returns the default rate of a job with `finetune.lora`. A user's own default stands."""
    # The adapters of a policy's encoder have a group of their own, and the other layers are new.
    return (
        LORA_LR if _has_built_in_rate(task_class) and not trains_encoder(settings) else task_class.default_lr(settings)
    )


def _has_built_in_rate(task_class: type[Task]) -> bool:
    owner = next(cls for cls in task_class.__mro__ if "default_lr" in vars(cls))
    return owner in (Task, *BUILT_IN.values())


def rate_correction(task_lr: float) -> Note:
    return correction(
        f"task.model trains pretrained weights, so the default optim.lr is {FINE_TUNING_LR:g} and not {task_lr:g}.",
        "optim.lr",
    )


def stored_rate_note(task_lr: float) -> Note:
    """A run's config.yaml has its default rate written out, so running that file again keeps the rate."""
    return correction(
        f"task.model trains pretrained weights, for which the default optim.lr is {FINE_TUNING_LR:g}. "
        f"This job has the earlier default of {task_lr:g} written out, and keeps it unless you change optim.lr."
    )


def init_from_notes(settings: TaskSettings, earlier_task: Mapping[str, Any]) -> list[Note]:
    """Warns if this job gives its model's inputs another meaning than the run that it starts from did."""
    if isinstance(settings, DiffusionSettings):
        return init_from_schedule_notes(settings, earlier_task)
    if not isinstance(settings, CausalSettings):
        return []
    earlier = CausalSettings.model_construct(model=earlier_task.get("model"), tokenizer=earlier_task.get("tokenizer"))
    if (earlier.tokenizer_name == BYTE_TOKENIZER) == (settings.tokenizer_name == BYTE_TOKENIZER):
        return []
    return [
        Note(
            f"run.init_from was trained with the tokenizer {earlier.tokenizer_name}, and this job has "
            f"{settings.tokenizer_name}, which gives a text other ids. Set task.tokenizer to keep the earlier one."
        )
    ]
