"""Cross-entropy and accuracy, for class ids and for soft labels, with one label for a sample or for each position.

Like every loss, each returns values in the target's shape. A soft label's value is repeated along its classes.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from raytrain_app.core.notes import Note
from raytrain_app.core.spec import Classes
from raytrain_app.errors import JobError
from raytrain_app.tasks.checks import logits_of, shaped_like

_SUM_TOLERANCE = 1e-2


class _Aligned(NamedTuple):
    """The scores and the labels, with the same number of axes. Class ids have size 1 along `axis`."""

    scores: Tensor
    labels: Tensor
    # This axis runs over the classes.
    axis: int


class Classifier:
    """Scores a model's output against the column of labels that `classes` describes."""

    def __init__(self, classes: Classes) -> None:
        self._classes = classes
        self._is_soft = classes.soft_axis is not None

    def scores_shape(self, target_shape: tuple[int, ...]) -> tuple[int, ...]:
        """Returns the shape of the scores for one sample, with the classes first unless soft labels have them last."""
        if self._is_soft:
            return target_shape
        positions = target_shape[1:] if target_shape[:1] == (1,) else target_shape
        return (self._classes.count, *positions)

    def safe_target(self, target: Tensor, mask: Tensor | None) -> Tensor:
        """Returns class ids as int64, with 0 for those that do not count. Soft labels are returned as floats."""
        if self._is_soft:
            return target.float()
        return torch.where(self._is_class(target, mask), target, 0).long()

    def cross_entropy(self, output: Any, target: Tensor, mask: Tensor | None = None) -> Tensor:
        scores, labels, axis = self._align(output, self.safe_target(target, mask))
        log_probabilities = scores.log_softmax(axis)
        if self._is_soft:
            # A model may rule a class out with a score of minus infinity, which must not be multiplied by 0.
            terms = labels * torch.where(labels != 0, log_probabilities, 0)
            return -terms.sum(axis, keepdim=True).expand(target.shape)
        losses = -log_probabilities.gather(axis, labels).reshape(target.shape)
        # The labels were checked before training. One that has been corrupted since is left to the guard.
        is_corrupt = ~self._is_class(target, None)
        return torch.where(is_corrupt if mask is None else is_corrupt & mask, math.nan, losses)

    def accuracy(self, output: Any, target: Tensor, mask: Tensor | None = None) -> Tensor:
        """Returns 1 where the highest score is that of the label, or of a soft label's likeliest class."""
        scores, labels, axis = self._align(output, self.safe_target(target, mask))
        predicted = scores.argmax(axis, keepdim=True)
        if self._is_soft:
            is_right = labels.gather(axis, predicted) == labels.amax(axis, keepdim=True)
            return is_right.float().expand(target.shape)
        return (predicted == labels).float().reshape(target.shape)

    def require_fit(self, output: Any, target: Tensor) -> None:
        """Raises JobError if the output has no score for some label."""
        self._align(output, target)

    def output_notes(self, output: Any, target: Tensor, *, expects_logits: bool, knows_axis: bool) -> list[Note]:
        """Raises JobError if the output does not fit the labels, and returns any lesser doubts about it."""
        scores, _, axis = self._align(output, self.safe_target(target, None))
        notes = []
        sums = scores.sum(axis)
        if expects_logits and (scores >= 0).all() and ((sums - 1).abs() < _SUM_TOLERANCE).all():
            text = (
                "task.model returns probabilities, and cross_entropy applies a softmax, because it expects logits. "
                "The model will learn poorly. Remove the softmax from the model."
            )
            notes.append(Note(text))
        if not self._is_soft and not knows_axis and len(_class_axes(scores.shape, target.shape)) > 1:
            text = (
                f"task.model returns shape {list(scores.shape[1:])} for each sample, so its first or its last axis may "
                "run over the classes. The first is taken, as in PyTorch. If it is the last, transpose the output."
            )
            notes.append(Note(text))
        return notes

    def _is_class(self, target: Tensor, mask: Tensor | None) -> Tensor:
        # torch would wrap a count above 255 to compare it with bytes.
        ids = target if target.is_floating_point() else target.long()
        is_class = (ids >= 0) & (ids < self._classes.count)
        return is_class if mask is None else is_class & mask

    def _align(self, output: Any, target: Tensor) -> _Aligned:
        """Checks the shapes, which never waits for the device."""
        scores = logits_of(output)
        if self._classes.soft_axis is not None:
            return _Aligned(shaped_like(scores, target, "the soft or one-hot target"), target, self._classes.soft_axis)
        if not isinstance(scores, Tensor) or not scores.is_floating_point():
            returned = scores.dtype if isinstance(scores, Tensor) else type(scores).__name__
            raise JobError(f"The model returned {returned}. It must return a score for each class, or have `.logits`.")

        axes = _class_axes(scores.shape, target.shape)
        if not axes:
            expected = [len(target), *self.scores_shape(tuple(target.shape[1:]))]
            raise JobError(
                f"The model returned shape {list(scores.shape)} for labels of shape {list(target.shape)}. Make it "
                f"return a score for each class, as in {expected}. The classes may also be on the last axis."
            )
        axis = axes[0]
        count = self._classes.count
        if scores.shape[axis] < count:
            advice = "Give its last layer more outputs. If that label marks a missing one, set task.ignore_index to it."
            if count == 2:
                advice = "Give it two outputs, or use torch.nn:BCEWithLogitsLoss with labels that are floats."
            raise JobError(
                f"The model scores {scores.shape[axis]} classes, and the labels have {count}: "
                f"{self._classes.highest_row} holds {count - 1}, and ids count from 0. {advice}"
            )
        labels_shape = (*scores.shape[:axis], 1, *scores.shape[axis + 1 :])
        return _Aligned(scores.float(), target.reshape(labels_shape), axis)


def binary_accuracy(threshold: float, output: Any, target: Tensor, mask: Tensor | None = None) -> Tensor:
    """Returns 1 where an output above the threshold goes with a label above a half, or neither is above."""
    scores = shaped_like(logits_of(output), target, "the target")
    return ((scores > threshold) == (target > 0.5)).float()


def _class_axes(scores_shape: torch.Size, labels_shape: torch.Size) -> list[int]:
    """Returns the axes of the scores that may run over the classes. PyTorch's convention, the second, comes first."""
    if len(scores_shape) < 2:
        return []
    axes = []
    for axis in sorted({1, len(scores_shape) - 1}):
        before = scores_shape[:axis]
        after = scores_shape[axis + 1 :]
        # Class ids may keep an axis of size 1 in the place of the classes.
        if labels_shape in ((*before, *after), (*before, 1, *after)):
            axes.append(axis)
    return axes
