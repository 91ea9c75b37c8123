"""Checks that a condition is one that the model can take, and that none can be mistaken for a dropped one."""

import warnings

import numpy as np
from torch import nn

from raytrain_app.core.notes import Note
from raytrain_app.errors import JobError
from raytrain_app.tasks.diffusion.calling import Caller


def check_null(caller: Caller) -> None:
    """Raises JobError if the model cannot take the null condition."""
    if not caller.settings.condition_dropout or caller.column is None:
        return
    null = caller.null
    is_integer = caller.column.dtype == "int64" or bool(caller.label_rows)
    if is_integer and null != int(null):
        raise JobError(f"task.null_condition is {null}, and x holds integers. Give a whole number.")
    if caller.label_rows and not 0 <= null < caller.label_rows:
        raise JobError(f"task.null_condition is {null:g}, and the model has the classes 0 to {caller.label_rows - 1}.")
    has_table = caller.inputs is None and any(isinstance(module, nn.Embedding) for module in caller.model.modules())
    if is_integer and has_table and caller.settings.null_condition is None:
        raise JobError(
            "task.condition_dropout would replace x with -1, which the nn.Embedding in task.model cannot look up. "
            "Give that table a spare row, and set task.null_condition to its index. If x is no index, set it to -1."
        )


def check_training_conditions(caller: Caller, x: np.ndarray) -> None:
    """Reads a micro-batch's conditions on the host, because a bad index on a GPU would end the process."""
    check_classes(caller, x)
    has_null = caller.settings.condition_dropout or (caller.inputs is not None and caller.inputs.has_null_label)
    if not has_null or caller.is_told_of_drops or x.dtype.kind == "f" or not _equals_null(caller, x):
        return
    advice = "Set task.null_condition to a value that no row has."
    if caller.inputs is not None and caller.inputs.has_null_label:
        advice = "Set task.model_args.num_embeds_ada_norm to the number of classes."
    elif caller.label_rows:
        advice = "Set task.model_args.num_class_embeds to the number of classes plus 1, so that the last is spare."
    raise JobError(f"A row has x = {caller.null:g}, which also stands for a dropped condition. {advice}")


def check_classes(caller: Caller, x: np.ndarray) -> None:
    if not caller.label_rows:
        return
    unknown = x[(x < 0) | (x >= caller.label_rows)]
    if unknown.size:
        raise JobError(
            f"x is {unknown[0]}, and the model has embeddings for the classes 0 to {caller.label_rows - 1}. "
            "Correct x, or build the model with more classes."
        )


def null_notes(caller: Caller, x: np.ndarray) -> list[Note]:
    """Warns of floats that may equal the null. Only a few rows are seen, so classes count even if none is 0."""
    settings = caller.settings
    if not settings.condition_dropout or caller.is_told_of_drops or x.dtype.kind != "f":
        return []
    holds_classes = x[0].size == 1 and (x == x.round()).all() and settings.null_condition is None
    if not holds_classes and not _equals_null(caller, x):
        return []
    text = (
        f"task.condition_dropout fills x with {caller.null:g}, which the model cannot tell from a row that has that "
        "value. Set task.null_condition to a value that no row has."
    )
    return [Note(text)]


def check_guidance(caller: Caller) -> None:
    """Raises JobError unless the model can have learnt what to predict without a condition."""
    if caller.column is None:
        raise JobError("guidance_scale needs a model that was trained with a condition x. Leave it out.")
    if caller.settings.condition_dropout:
        return
    if not (caller.settings.pretrained_name and caller.inputs is not None and caller.inputs.has_null_label):
        raise JobError(
            "guidance_scale needs a model that has also learnt to predict without x, and this run had no "
            "task.condition_dropout. Train with a value such as 0.1, or leave guidance_scale out."
        )
    warnings.warn(
        "This run had no task.condition_dropout, so guidance relies on the null class as it was pretrained.",
        stacklevel=2,
    )


def _equals_null(caller: Caller, x: np.ndarray) -> bool:
    """Returns whether some row has the null's value in every element."""
    return bool((x.reshape(len(x), -1).astype(np.float64) == caller.null).all(axis=1).any())
