"""Which tokens count toward a loss. The data pipeline and `count_loss_tokens` share these rules."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

IGNORE_INDEX = -100


def count_loss_tokens(batches: Any, ignore_index: int = IGNORE_INDEX) -> dict[str, int]:
    """Sums `{kind}_tokens` over a dict of tensors or arrays, or over nested lists and tuples of such dicts."""
    counts = {"foundation_tokens": 0, "image_decoder_tokens": 0}
    for batch in _dicts(batches):
        padding = batch.get("padding_flag") is not None and as_array(batch["padding_flag"]).all()
        for kind, _, mask in token_masks(batch, ignore_index):
            counts[f"{kind}_tokens"] = counts.get(f"{kind}_tokens", 0) + (0 if padding else int(mask.sum()))
    return counts


def token_masks(batch: Mapping[str, Any], ignore_index: int = IGNORE_INDEX) -> Iterator[tuple[str, str, np.ndarray]]:
    """For each column that holds tokens: their kind, the column's name, and which of them count."""
    if (targets := next_tokens(batch, ignore_index)) is not None:
        yield "foundation", "shift_labels", targets != ignore_index
    for name, values in batch.items():
        if values is None or name == "shift_labels":
            continue
        if name == "image_output_mask":
            yield "image_decoder", name, as_array(values) != 0
        elif isinstance(name, str) and name.endswith("_labels"):
            yield name.removesuffix("_labels"), name, as_array(values) != ignore_index


def next_tokens(batch: Mapping[str, Any], ignore_index: int = IGNORE_INDEX) -> np.ndarray | None:
    """What each position predicts. `shift_labels` says so as it is; `labels` and `loss_mask` lose their first place."""
    name = next((name for name in ("shift_labels", "labels") if batch.get(name) is not None), None)
    if name is None:
        return None
    targets = as_array(batch[name]).astype(np.int64)
    if batch.get("loss_mask") is not None:
        mask = as_array(batch["loss_mask"])
        if mask.shape != targets.shape:
            raise ValueError(f"loss_mask has shape {mask.shape}, but {name} has shape {targets.shape}")
        targets = np.where(mask != 0, targets, ignore_index)
    return targets if name == "shift_labels" else targets[..., 1:]


def as_array(values: Any) -> np.ndarray:
    """Takes torch tensors too, on any device, without importing torch."""
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        return (values.float() if values.is_floating_point() else values).numpy()
    return np.asarray(values)


def _dicts(value: Any) -> Iterator[Mapping[str, Any]]:
    if isinstance(value, Mapping):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _dicts(item)
    else:
        raise TypeError(f"count_loss_tokens takes a dict, or lists and tuples of dicts, not {type(value).__name__}")
