"""Writes what prepares an exported model's inputs: its tokenizer and generation config, or its image processor."""

from typing import Any

from raytrain_app.commands.export.request import Request
from raytrain_app.integrations import image_classifiers, saved_models, tokenizer_files
from raytrain_app.integrations.library_models import bare_model
from raytrain_app.integrations.saved_adapters import Source
from raytrain_app.tasks.causal_lm import CausalTask
from raytrain_app.tasks.image_models import UNCHANGED
from raytrain_app.tasks.supervised import SupervisedTask
from raytrain_app.utils.tokenizer import BYTE_TOKENIZER


def save_preprocessors(request: Request, model: Any, source: Source | None) -> None:
    task = request.trained.task
    if isinstance(task, CausalTask):
        _save_for_generation(request, task, model, source)
        return
    is_called_directly = bare_model(request.trained.model) is model and type(task).losses is SupervisedTask.losses
    if is_called_directly and "x" in task.data.picture_columns:
        normalisation = task.settings.image_normalisation or UNCHANGED
        shape = task.data.columns["x"].shape
        resize = task.data.resize
        image_classifiers.save_processor(
            request.folder, shape=shape, resize=resize, mean=normalisation.mean, std=normalisation.std
        )
        if resize == "crop" and shape[1] != shape[2]:
            request.warn(
                f"Training cropped the images to {shape[2]} x {shape[1]}, and transformers' image processor can crop "
                "only to a square, so it squeezes them. Crop them to those proportions before you pass them to it."
            )
        return

    # The user's own code prepared the inputs, most likely with what came with the base.
    if source is not None and tokenizer_files.has_tokenizer(source.name):
        saved_models.copy_preprocessor("AutoTokenizer", source.name, request.folder)
    elif source is not None and image_classifiers.has_processor(source.name):
        saved_models.copy_preprocessor("AutoImageProcessor", source.name, request.folder)
        request.warn(
            f"The image processor is that of {source.name}. Your own code prepared the inputs in training, so check "
            "that the two agree."
        )


def _save_for_generation(request: Request, task: CausalTask, model: Any, source: Source | None) -> None:
    end_ids: list[int | None] = []
    name = task.tokenizer_source
    if name != BYTE_TOKENIZER and tokenizer_files.has_tokenizer(name):
        tokenizer = saved_models.copy_preprocessor("AutoTokenizer", name, request.folder)
        end_ids = task.end_of_turn_ids if tokenizer.chat_template else [tokenizer.eos_token_id]
    else:
        reason = "took ids from the data, or the bytes of its text" if name == BYTE_TOKENIZER else f"cannot find {name}"
        request.warn(f"No tokenizer is written, because the run stored none and {reason}.")
    # A named model was built again from its configuration alone, which says little about generation.
    needs_defaults = source is not None and bool(task.settings.model) and ":" not in task.settings.model
    saved_models.prepare_for_generation(
        model,
        request.folder,
        defaults_from=source.name if source is not None and needs_defaults else None,
        end_ids=[each for each in end_ids if each is not None],
        warn=request.warn,
    )
