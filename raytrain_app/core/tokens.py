"""Decides which tokens count towards a loss. The data pipeline and `count_loss_tokens` both use these rules."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

IGNORE_INDEX = -100


class TokenMask(NamedTuple):
    """Marks the elements of one column that count as tokens of one kind."""

    kind: str
    column: str
    mask: np.ndarray


def count_loss_tokens(batches: Any, ignore_index: int = IGNORE_INDEX) -> dict[str, int]:
    """Returns the number of tokens of each kind that count towards a loss, as `{kind}_tokens`.

    `batches` is a dict of tensors or arrays, or nested lists and tuples of such dicts.
    """
    counts = {"foundation_tokens": 0, "image_decoder_tokens": 0}
    for batch in _flatten(batches):
        is_padding = _is_padding(batch)
        for token_mask in token_masks(batch, ignore_index):
            key = f"{token_mask.kind}_tokens"
            counts.setdefault(key, 0)
            if not is_padding:
                counts[key] += int(token_mask.mask.sum())
    return counts


def token_masks(batch: Mapping[str, Any], ignore_index: int = IGNORE_INDEX) -> Iterator[TokenMask]:
    """Yields a mask for each column that holds tokens."""
    targets = next_token_targets(batch, ignore_index)
    if targets is not None:
        yield TokenMask("foundation", "shift_labels", targets != ignore_index)
    for column, values in batch.items():
        if values is None or column == "shift_labels":
            continue
        if column == "image_output_mask":
            yield TokenMask("image_decoder", column, as_array(values) != 0)
        elif isinstance(column, str) and column.endswith("_labels"):
            yield TokenMask(column.removesuffix("_labels"), column, as_array(values) != ignore_index)


def next_token_targets(batch: Mapping[str, Any], ignore_index: int = IGNORE_INDEX) -> np.ndarray | None:
    """Returns the token that each position must predict, or None if the batch has no labels.

    `shift_labels` already holds those tokens. Without it, they are `labels` from the second position on. Where
    `loss_mask` is zero, the label is replaced by `ignore_index`.
    """
    is_shifted = batch.get("shift_labels") is not None
    column = "shift_labels" if is_shifted else "labels"
    if batch.get(column) is None:
        return None
    targets = as_array(batch[column]).astype(np.int64)
    if batch.get("loss_mask") is not None:
        mask = as_array(batch["loss_mask"])
        if mask.shape != targets.shape:
            raise ValueError(f"loss_mask has shape {mask.shape}, but {column} has shape {targets.shape}")
        targets = np.where(mask != 0, targets, ignore_index)
    return targets if is_shifted else targets[..., 1:]


def as_array(values: Any) -> np.ndarray:
    """Converts values to a NumPy array. It takes torch tensors on any device too, without importing torch."""
    if not hasattr(values, "detach"):
        return np.asarray(values)
    tensor = values.detach().cpu()
    if tensor.is_floating_point():
        tensor = tensor.float()  # NumPy has no bfloat16.
    return tensor.numpy()


def _is_padding(batch: Mapping[str, Any]) -> bool:
    flag = batch.get("padding_flag")
    return flag is not None and bool(as_array(flag).all())


def _flatten(batches: Any) -> Iterator[Mapping[str, Any]]:
    """Yields every dict in nested lists and tuples."""
    if isinstance(batches, Mapping):
        yield batches
    elif isinstance(batches, list | tuple):
        for nested in batches:
            yield from _flatten(nested)
    else:
        raise TypeError(f"count_loss_tokens takes a dict, or lists and tuples of dicts, not {type(batches).__name__}")
