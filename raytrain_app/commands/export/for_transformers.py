"""Writes a model of transformers, or its peft adapter."""

from typing import Any

from torch import nn

from raytrain_app.commands.export.preprocessors import save_preprocessors
from raytrain_app.commands.export.request import Request
from raytrain_app.errors import JobError, format_list
from raytrain_app.integrations import classifier_configs, saved_adapters, saved_models
from raytrain_app.integrations.library_models import bare_model, library_class, outermost_models, patched_modules
from raytrain_app.integrations.merging import merge_adapters
from raytrain_app.tasks.supervised import SupervisedTask

_MAX_LISTED_NAMES = 5
_LOAD_ADVICE = "raytrain_app.load opens the whole model."


def applies_to(model: nn.Module) -> bool:
    return bool(outermost_models(model))


def write(request: Request) -> str:
    whole = request.trained.model
    model = _trained_library_model(whole)
    _warn_of_own_code(request, model)
    task = request.trained.task
    # A wrapper may have changed what the outputs mean.
    problem_type = task.problem_type if isinstance(task, SupervisedTask) and bare_model(whole) is model else None
    classifier_configs.describe_head(model, problem_type)
    source = saved_adapters.find_source(whole, model, request.trained.meta.get("base"))
    # peft reads the tokenizer when it opens an adapter, so the tokenizer is there before the adapter is checked.
    save_preprocessors(request, model, source)
    if request.as_adapter:
        return saved_adapters.save(whole, model, source, request.folder, shown_as=request.shown_as, warn=request.warn)
    merge_adapters(whole)
    return saved_models.save(model, request.folder, shown_as=request.shown_as)


def _trained_library_model(whole: nn.Module) -> Any:
    """Returns the one model of transformers that training changed. A frozen teacher beside it is passed over."""
    models = outermost_models(whole)
    if bare_model(whole) in models.values():
        return bare_model(whole)
    trained = {name: model for name, model in models.items() if any(each.requires_grad for each in model.parameters())}
    if not trained:
        raise JobError(
            f"{type(whole).__name__} trained only layers of its own, which transformers cannot open. Its "
            f"{format_list(models)} stayed frozen, so an export would hold nothing that was learnt. {_LOAD_ADVICE}"
        )
    if len(trained) > 1:
        raise JobError(
            f"{type(whole).__name__} trained several models of transformers, and a folder holds one: "
            f"{format_list(trained)}. {_LOAD_ADVICE} Call save_pretrained on each part of its `.model`."
        )
    return next(iter(trained.values()))


def _warn_of_own_code(request: Request, model: Any) -> None:
    """Says what the library will not have: a wrapper's layers and its `forward`, a subclass's, or hooks."""
    whole = bare_model(request.trained.model)
    exported_class = library_class(model)
    assert exported_class is not None, "the model is one of `outermost_models`"
    if type(model).forward is not exported_class.forward:
        request.warn(
            f"{type(model).__name__} is written as a {exported_class.__name__}, without its own `forward`, so the "
            f"outputs may differ. {_LOAD_ADVICE}"
        )
    if names := [name or "the model itself" for name in patched_modules(model)]:
        request.warn(
            f"Your hooks, or the `forward` that you assigned, are left out of {format_list(names, _MAX_LISTED_NAMES)}, "
            f"so the outputs may differ. {_LOAD_ADVICE}"
        )
    if whole is model:
        return
    inside = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
    outside = [name for name, tensor in (*whole.named_parameters(), *whole.named_buffers()) if id(tensor) not in inside]
    layers = dict.fromkeys(name.rpartition(".")[0] or name for name in outside)
    left_out = f", and so are these layers: {format_list(layers, _MAX_LISTED_NAMES)}" if layers else ""
    request.warn(
        f"Only the {exported_class.__name__} inside {type(whole).__name__} is written. Whatever "
        f"{type(whole).__name__}.forward does around it is left out{left_out}. {_LOAD_ADVICE}"
    )
