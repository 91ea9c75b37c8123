"""Tries the keys that change a job's model on a copy without weights, before any worker starts."""

from collections.abc import Iterator

from torch import nn

from raytrain_app.config.schema import Job
from raytrain_app.core.contract import Task
from raytrain_app.core.notes import Note
from raytrain_app.core.preview import preserved_generators, without_weights
from raytrain_app.engine.gradient_checkpointing import enable_gradient_checkpointing
from raytrain_app.engine.parallel.blocks import find_blocks
from raytrain_app.errors import JobError
from raytrain_app.finetune.adapt import adapt
from raytrain_app.integrations import recognition


def adapted_preview(task: Task, job: Job) -> nn.Module | None:
    """Returns the model as it will train, on the meta device. Raises JobError if the job's keys do not fit it.

    The result is None if that cannot be found out here. The workers then report any mistake.
    """
    model = without_weights(task.preview_model())
    if model is None:
        return None
    try:
        with preserved_generators():
            adapt(model, job.finetune)
        if job.train.gradient_checkpointing:
            # The modes for training are not known yet, so only a model without any such block is refused here.
            model.train()
            enable_gradient_checkpointing(model)
        if job.scaling.shard == "full":
            find_blocks(model, job.scaling.blocks)
    except JobError:
        raise
    except Exception:
        # Some of peft's initialisations need real values.
        return None
    return model


def trains_only_new_layers(preview: nn.Module | None) -> bool:
    """Returns whether the model has pretrained weights, and all of them are frozen."""
    if preview is None:
        return False
    return bool(recognition.pretrained_parameters(preview)) and not recognition.is_fine_tuned(preview)


def finetune_notes(job: Job, preview: nn.Module | None) -> Iterator[Note]:
    """Yields the doubts that show in the job. Those that need the model's weights come from the workers."""
    settings = job.finetune
    if not settings.is_active and settings.frozen_dtype == "bf16":
        yield Note("finetune.frozen_dtype has no effect without finetune.freeze or finetune.lora.")
    is_new_default_model = not job.task.get("model") and not job.run.init_from
    if settings.lora is None or preview is None or not is_new_default_model:
        return
    if type(preview).__module__.startswith("raytrain_app.") and not recognition.pretrained_parameters(preview):
        yield Note(
            "finetune.lora adapts the default model, whose frozen weights are random. Name a pretrained model in "
            "task.model, or an earlier run in run.init_from."
        )
