"""Saves a whole model of transformers, and what belongs beside it."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from raytrain_app.errors import JobError, format_list
from raytrain_app.integrations.huggingface import (
    describe_failure,
    find_file,
    from_pretrained,
    import_transformers,
    muted_warnings,
)
from raytrain_app.integrations.library_models import library_class
from raytrain_app.integrations.model_comparison import compare

_KEY = "raytrain export"
_MAX_LISTED_NAMES = 5
# Larger weights are split into several files with an index, as those of a run's own exports are.
MAX_SHARD_SIZE = "2GB"


def save(model: Any, folder: Path, *, shown_as: str) -> str:
    """Saves a model that has no adapter, opens it again to check it, and returns the line of Python that does so."""
    # The configuration names the model's class, and a user's subclass would mean nothing to the library.
    model.__class__ = library_class(model)
    name = type(model).__name__
    _settle_tied_embeddings(model)
    advice = "Build the model from a configuration that describes it, or open it with raytrain_app.load."
    try:
        model.save_pretrained(folder, max_shard_size=MAX_SHARD_SIZE)
        with muted_warnings():
            opened = type(model).from_pretrained(folder, dtype=torch.float32, ignore_mismatched_sizes=True)
    except (RuntimeError, ValueError) as error:
        raise JobError(
            f"transformers cannot save this {name} and open it ({describe_failure(error)}). {advice}"
        ) from None
    comparison = compare(model, opened)
    if names := comparison.different + comparison.rounded:
        raise JobError(
            f"transformers would not open this model as it is, because it differs from a {name} of its configuration "
            f"in: {format_list(names, _MAX_LISTED_NAMES)}. {advice}"
        )
    return f"transformers.{name}.from_pretrained({shown_as!r})"


def _settle_tied_embeddings(model: Any) -> None:
    """transformers stores tied weights once, so a head that has come to differ from the embedding must be untied."""
    head = model.get_output_embeddings()
    if head is None or not hasattr(head, "weight"):
        return
    table = model.get_input_embeddings()
    configs = [
        each for each in (model.config, model.config.get_text_config()) if getattr(each, "tie_word_embeddings", False)
    ]
    if not configs or not hasattr(table, "weight") or head.weight is table.weight:
        return
    if torch.equal(head.weight, table.weight):
        head.weight = table.weight
        return
    for config in configs:
        config.tie_word_embeddings = False


def copy_preprocessor(auto_class: str, name: str, folder: Path) -> Any:
    """Saves the tokenizer or the image processor of a name or a folder, and returns it."""
    preprocessor = from_pretrained(auto_class, name, _KEY)
    preprocessor.save_pretrained(folder)
    return preprocessor


def prepare_for_generation(
    model: Any, folder: Path, *, defaults_from: str | None, end_ids: Sequence[int], warn: Callable[[str], None]
) -> None:
    """Gives the model a generation config that stops where `predict` does, and saves that.

    `defaults_from` names a model whose settings, such as its temperature, are taken if it can still be found.
    """
    if not model.can_generate():
        return
    config_class = import_transformers(_KEY).GenerationConfig
    config = model.generation_config
    if defaults_from is not None and find_file(defaults_from, "generation_config.json", _KEY):
        config = config_class.from_pretrained(defaults_from)
    try:
        config.validate(strict=True)
    except ValueError as error:
        warn(f"The settings for generation are left out, since transformers refuses them: {describe_failure(error)}")
        config = config_class.from_model_config(model.config)

    own_ids = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
    all_ids = [each for each in dict.fromkeys([*own_ids, *end_ids]) if each is not None]
    config.eos_token_id = all_ids[0] if len(all_ids) == 1 else all_ids or None
    # Otherwise transformers may build the settings again from the model's configuration when it opens the folder.
    config._from_model_config = False
    # Training switched the cache off, and generation is far slower without it.
    config.use_cache = True
    for module in model.modules():
        if hasattr(getattr(module, "config", None), "use_cache"):
            module.config.use_cache = True
    model.generation_config = config
    config.save_pretrained(folder)
