"""The settings of the `supervised` task, and the loss and the metrics that they name."""

import os
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, Self

from pydantic import Field, model_validator
from torch import Tensor, nn
from torch.nn import functional

from raytrain_app.config.section import Count, Positive, Section, Text
from raytrain_app.core.contract import Samples
from raytrain_app.core.metrics import Term
from raytrain_app.core.notes import Note
from raytrain_app.core.spec import DataSpec, Labels, Tokens
from raytrain_app.errors import JobError
from raytrain_app.integrations.classifier_configs import ProblemType
from raytrain_app.tasks.checks import logits_of
from raytrain_app.tasks.classification import Classifier, binary_accuracy
from raytrain_app.tasks.loss_checks import activation_notes, loss_notes
from raytrain_app.tasks.losses import BUILT_IN_LOSSES, Loss, ScoredSettings, UserLoss, find_loss

_CROSS_ENTROPY = "cross_entropy"
_ACCURACY = "accuracy"
_DEFAULT_IGNORE_INDEX = -100
# Validation computes one of these beside the metrics that the job names.
_REGRESSION_METRICS = {"mse": "mse", "smoothl1": "smoothl1"}
_CLASSIFICATION_METRICS = {_ACCURACY: _ACCURACY}
_REGRESSION_LOSSES = (nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss)
# Under each of these losses, an output above the threshold means yes.
_BINARY_THRESHOLDS = {
    nn.BCEWithLogitsLoss: 0.0,
    functional.binary_cross_entropy_with_logits: 0.0,
    nn.BCELoss: 0.5,
    functional.binary_cross_entropy: 0.5,
}


class ImageNormalisation(Section):
    """The model gets `(pixel - mean) / std`, for pixels from 0 to 1. A single value applies to every channel."""

    mean: Annotated[list[float], Field(min_length=1)]
    std: Annotated[list[Positive], Field(min_length=1)]

    @model_validator(mode="after")
    def _check_lengths(self) -> Self:
        if len(self.mean) != len(self.std) or len(self.mean) not in (1, 3):
            raise ValueError("mean and std must both have 1 value, or both have 3")
        return self


class SupervisedSettings(ScoredSettings):
    """The keys of the `supervised` task. docs/tasks.md explains each."""

    loss: Text = "mse"
    ignore_index: int | None = None
    num_classes: Count | None = None
    image_normalisation: ImageNormalisation | None = None
    padding_id: Annotated[int, Field(ge=0)] | None = None

    @property
    def hub_model(self) -> str | None:
        """Returns `model` if it names a Hugging Face model or folder, and None if it names a factory."""
        if self.model and (os.path.isdir(self.model) or ("/" in self.model and ":" not in self.model)):
            return self.model
        return None

    @property
    def uses_cross_entropy(self) -> bool:
        return self.loss.lower() == _CROSS_ENTROPY


def target_tokens(settings: SupervisedSettings) -> Tokens:
    """Returns how the data pipeline must read `target`. A target that the loss ignores is not counted as a token."""
    if settings.uses_cross_entropy:
        ignore = _DEFAULT_IGNORE_INDEX if settings.ignore_index is None else settings.ignore_index
        return Labels("target", mask="loss_mask", ignore=ignore, count=settings.num_classes)
    # A subclass of the settings may have a key of this name for its own use.
    if settings.ignore_index is not None and type(settings) is SupervisedSettings:
        raise JobError("task.ignore_index applies only to `loss: cross_entropy`. Set it on your own loss instead.")

    loss_fn = _find_other_loss(settings.loss)
    is_regressed = not isinstance(loss_fn, UserLoss) or isinstance(loss_fn.function, _REGRESSION_LOSSES)
    loss_ignore = getattr(loss_fn, "ignore_index", None)
    has_class_metric = any(name.lower() in (_ACCURACY, _CROSS_ENTROPY) for name in settings.metrics.values())
    # A named model needs the number of classes for its head.
    needs_classes = has_class_metric or (settings.hub_model is not None and loss_ignore is not None)
    declares_classes = settings.num_classes is not None and type(settings) is SupervisedSettings
    is_binary = _binary_threshold(loss_fn) is not None
    if declares_classes and (is_regressed or is_binary):
        raise JobError(f"task.num_classes does not apply to the loss {settings.loss}. Use cross_entropy, or remove it.")
    if (needs_classes or declares_classes) and not is_binary:
        return Labels("target", "loss_mask", ignore=loss_ignore, is_regressed=is_regressed, count=settings.num_classes)
    return Tokens("target", mask="loss_mask", ignore=loss_ignore, is_regressed=is_regressed)


def _find_other_loss(name: str) -> Loss:
    if name.lower() == _ACCURACY:
        raise JobError("task.loss: accuracy has no gradient. Use cross_entropy, which also reports val/accuracy.")
    return find_loss(name, "task.loss", other_names=[_CROSS_ENTROPY])


def _binary_threshold(loss_fn: Loss) -> float | None:
    """Returns the threshold if the loss is one of torch's binary cross-entropies, and otherwise None."""
    function = getattr(loss_fn, "function", None)
    while isinstance(function, partial):
        function = function.func
    for known, threshold in _BINARY_THRESHOLDS.items():
        if function is known or (isinstance(known, type) and isinstance(function, known)):
            return threshold
    return None


class Scoring:
    """Computes the loss and the metrics of a model's output."""

    def __init__(self, settings: SupervisedSettings, data: DataSpec) -> None:
        self._settings = settings
        target = data.columns["target"]
        classes = data.classes.get("target")
        self._classifier = None if classes is None else Classifier(classes)
        # This is the shape in which the default model returns one sample.
        self.output_shape = target.shape if self._classifier is None else self._classifier.scores_shape(target.shape)
        if settings.loss.lower() in BUILT_IN_LOSSES and self.output_shape != target.shape:
            raise JobError(
                f"task.metrics treats target as class ids, and task.loss is {settings.loss}, which treats it as a "
                "quantity. Set task.loss to cross_entropy."
            )

        self._loss_fn: Loss
        if settings.uses_cross_entropy:
            self._loss_fn = self._require_classifier("task.loss").cross_entropy
            references = _CLASSIFICATION_METRICS | settings.metrics
        else:
            self._loss_fn = _find_other_loss(settings.loss)
            references = _REGRESSION_METRICS | settings.metrics
        self._metric_fns = {name: self._find_metric(name, reference) for name, reference in references.items()}

        # The metrics of regression do not apply to class scores, so they are optional if the model may return those.
        may_classify = target.dtype != "float32" or settings.loss.lower() not in BUILT_IN_LOSSES
        self._implied_metrics = _REGRESSION_METRICS.keys() - settings.metrics.keys()
        self.metric_terms = []
        for name in self._metric_fns:
            is_optional = may_classify and name in self._implied_metrics
            self.metric_terms.append(Term(name, kind="target", optional=is_optional))

    @property
    def problem_type(self) -> ProblemType | None:
        function = getattr(self._loss_fn, "function", None)
        if self._classifier is not None or isinstance(function, nn.CrossEntropyLoss):
            return "single_label_classification"
        if _binary_threshold(self._loss_fn) is not None:
            return "multi_label_classification"
        return "regression" if function is None or isinstance(function, _REGRESSION_LOSSES) else None

    def losses(self, output: Any, samples: Samples) -> dict[str, Tensor]:
        """Returns what `Task.losses` does."""
        mask = samples.masks.get("target")
        if self._classifier is not None and isinstance(self._loss_fn, UserLoss):
            # `eval` may bring other labels, and does not examine the model first.
            self._classifier.require_fit(output, samples["target"])
        losses = {"target": self._loss_fn(output, self._target_for(self._loss_fn, samples), mask)}
        if samples.validating:
            has_target_shape = getattr(logits_of(output), "shape", None) == samples["target"].shape
            for name, metric_fn in self._metric_fns.items():
                if has_target_shape or name not in self._implied_metrics:
                    losses[f"val/{name}"] = metric_fn(output, self._target_for(metric_fn, samples), mask)
        return losses

    def notes(self, call_model: Callable[[], Any], samples: Samples) -> list[Note]:
        """Raises JobError if the model's output does not suit the loss or a metric, and returns any lesser doubts."""
        if self._settings.loss.lower() in BUILT_IN_LOSSES and not self._settings.metrics:
            return []
        output = call_model()
        notes = []
        if self._classifier is not None:
            # This comes first, because a user's loss may meet too few classes with a device assert.
            notes += self._classifier.output_notes(
                output,
                samples["target"],
                expects_logits=self._settings.uses_cross_entropy,
                knows_axis=self._settings.model is None,
            )
        for loss_fn in (self._loss_fn, *self._metric_fns.values()):
            if not isinstance(loss_fn, UserLoss):
                continue
            target = self._target_for(loss_fn, samples)
            if logits_of(output) is not output:
                loss_fn(output, target)
                if loss_fn.takes_whole_output:
                    continue
            if loss_fn is self._loss_fn:
                notes += activation_notes(loss_fn, lambda: logits_of(call_model()), target)
            notes += loss_notes(loss_fn, logits_of(output), target)
        return notes

    def _target_for(self, loss_fn: Loss, samples: Samples) -> Tensor:
        """A user's loss gets labels in the form that torch's losses expect, whatever their type in the table."""
        if self._classifier is None or not isinstance(loss_fn, UserLoss):
            return samples["target"]
        return self._classifier.safe_target(samples["target"], samples.masks.get("target"))

    def _find_metric(self, name: str, reference: str) -> Loss:
        key = f"task.metrics.{name}"
        if reference.lower() == _CROSS_ENTROPY:
            return self._require_classifier(key).cross_entropy
        if reference.lower() != _ACCURACY:
            return find_loss(reference, key, other_names=[_ACCURACY, _CROSS_ENTROPY])
        threshold = _binary_threshold(self._loss_fn)
        return self._require_classifier(key).accuracy if threshold is None else partial(binary_accuracy, threshold)

    def _require_classifier(self, key: str) -> Classifier:
        if self._classifier is None:
            raise JobError(
                f"{key} needs target to be read as labels of one class each. It is not with a binary loss, nor with a "
                "task that defines its own `layout`."
            )
        return self._classifier
