"""What the driver can learn about a job's language model before it reads any data."""

import inspect
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from torch import nn

from raytrain_app.config.references import factory_arguments, import_object
from raytrain_app.core.preview import preview_model
from raytrain_app.errors import JobError
from raytrain_app.integrations import causal_models, recognition
from raytrain_app.integrations.tokenizer_files import has_tokenizer

# A factory that sizes its model to the data is previewed with the vocabulary of the byte tokenizer.
_PLACEHOLDER_VOCAB_SIZE = 257


@dataclass(frozen=True)
class ModelProfile:
    """The defaults describe a model of which nothing is known."""

    vocab_size: int | None = None
    # This is the transformers configuration. The fields after it apply only to a model that has one.
    config: Any = None
    context_length: int | None = None
    # This is the name or folder of the tokenizer that came with the model or with its configuration.
    tokenizer: str | None = None
    is_pretrained: bool = False
    # A pretrained model that is frozen beneath a fresh head is not fine-tuned.
    is_fine_tuned: bool = False
    # These are the job's `model_args` that were handed on to transformers.
    library_arguments: tuple[str, ...] = ()


def profile_hub_model(name: str, model_args: Mapping[str, Any]) -> ModelProfile:
    """Reads only the model's configuration."""
    config = causal_models.load_config(name, model_args)
    base = causal_models.adapter_base(name)
    return ModelProfile(
        vocab_size=getattr(config.get_text_config(), "vocab_size", None),
        config=config,
        context_length=causal_models.context_length(config),
        tokenizer=_first_tokenizer(name, base or ""),
        is_pretrained=True,
        is_fine_tuned=True,
        library_arguments=tuple(model_args),
    )


def profile_factory(reference: str, model_args: Mapping[str, Any], vocab_size: int | None) -> ModelProfile:
    factory = import_object(reference, "task.model")
    arguments: Mapping[str, Any] = {}
    if not isinstance(factory, nn.Module):
        try:
            arguments = factory_arguments(factory, model_args, {"vocab_size": vocab_size or _PLACEHOLDER_VOCAB_SIZE})
        except JobError:
            # A subclass of the task may offer more arguments. If it does not, the resolver reports this error.
            return ModelProfile()
    is_sized_to_data = "vocab_size" in arguments and "vocab_size" not in model_args and not vocab_size
    if is_sized_to_data and not recognition.may_use_library(factory):
        # A preview would show nothing, and the first use of the meta device takes over a second.
        return ModelProfile()
    model = preview_model(factory, arguments)
    if model is None:
        return ModelProfile()

    model_vocab_size = None if is_sized_to_data else recognition.vocabulary_size(model)
    language_model = recognition.language_model(model)
    if language_model is None:
        return ModelProfile(vocab_size=model_vocab_size, is_fine_tuned=recognition.is_fine_tuned(model))

    config = language_model.config
    stored_arguments = [name for name in _extra_keywords(factory, model_args) if name in vars(config)]
    return ModelProfile(
        vocab_size=model_vocab_size,
        config=config,
        context_length=usable_context_length(model),
        tokenizer=_first_tokenizer(config.name_or_path),
        is_pretrained=bool(recognition.pretrained_parameters(model)),
        is_fine_tuned=recognition.is_fine_tuned(model),
        library_arguments=tuple(stored_arguments),
    )


def usable_context_length(model: nn.Module) -> int | None:
    """Returns how many tokens fit into a Hugging Face model's context beside any learnt prompt."""
    language_model = recognition.language_model(model)
    length = None if language_model is None else causal_models.context_length(language_model.config)
    return None if length is None else length - recognition.virtual_token_count(model)


def _first_tokenizer(*names: str) -> str | None:
    return next((name for name in names if has_tokenizer(name)), None)


def _extra_keywords(factory: Any, model_args: Mapping[str, Any]) -> list[str]:
    """Returns the arguments that the factory takes through `**kwargs`."""
    with suppress(ValueError):
        parameters = inspect.signature(factory).parameters
        return [name for name in model_args if name not in parameters]
    return []
