"""Makes the configuration of a transformers classifier describe the model as it was trained."""

from typing import Any, Literal

from torch import nn

from raytrain_app.integrations.library_models import library_class

ProblemType = Literal["single_label_classification", "multi_label_classification", "regression"]
_CLASS_ENDINGS = ("ForImageClassification", "ForSequenceClassification", "ForTokenClassification")


def head_modules(model: Any) -> set[nn.Module]:
    """Returns the modules that are not part of the backbone."""
    if model.base_model is not model:
        return set(model.modules()) - set(model.base_model.modules())
    # Some classifiers, such as CLIP's, do not say which part is their backbone.
    return set(model.classifier.modules()) if hasattr(model, "classifier") else set()


def describe_head(model: Any, problem_type: ProblemType | None) -> None:
    """Sets the number of classes, since a factory may have replaced the head, and what its outputs mean.

    transformers' pipelines choose between a softmax, a sigmoid and neither by `problem_type`.
    """
    if not library_class(model).__name__.endswith(_CLASS_ENDINGS):
        return
    head = head_modules(model)
    # peft keeps the matrices of an adapter in layers of their own.
    layers = [
        layer
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear) and layer in head and ".lora_" not in name
    ]
    if layers and layers[-1].out_features != model.config.num_labels:
        # This also replaces the names of the old head's classes.
        model.config.num_labels = layers[-1].out_features
    if problem_type is not None:
        model.config.problem_type = problem_type
