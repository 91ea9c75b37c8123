"""Finds the columns of a table that would not do what the user expects: those ignored, and those misread."""

import difflib
import re
from collections.abc import Iterator, Sequence

import numpy as np

from raytrain_app.core.spec import CaptionedTable, Table
from raytrain_app.data.findings import Finding
from raytrain_app.data.formats.parquet import as_float32
from raytrain_app.data.formats.records import Rows

# These patterns match a column's name in lower case, with underscores between its words.
_MASK_NAME = re.compile(r"(.+_)?masks?|mask_.+|(is_)?(valid|pad|padding)|ignored?")
_WEIGHT_NAME = re.compile(r"((samples?|sampling|loss|class|row|example|instance|importance|pixel|target)_?)?weights?")
_CLASS_NAME = re.compile(r"(.+_)?labels?|class(es|_id|_idx)?|category|y")
_CONDITION_NAME = re.compile(r"cond(itions?|itioning)?(_.+)?|context|control|inputs?|text|captions?|prompts?")
_SPLIT_NAME = re.compile(r"split|is_(train|test|val|validation)")
_MIN_NAME_SIMILARITY = 0.8

# float32 loses a dimension if it rounds values by more than this part of their standard deviation.
_MAX_ROUNDING_FRACTION = 0.01
# Smaller errors are those of any value near 1, such as a saturated activation.
_MIN_ROUNDING_ERROR = 1e-6
# A dimension counts as constant if its deviation is this small a part of its values.
_DOUBLE_NOISE = 1e-13
# Every whole number up to here is exact in float32.
_MAX_EXACT_INTEGER = 2**24
# The spread of a column is judged on about this many of a block's rows, and of their dimensions.
_SAMPLED_ROWS = 128
_SAMPLED_DIMENSIONS = 1024

_CHANNEL_COUNTS = (1, 3, 4)
# Unit noise hardly hides values of this root mean square.
_MAX_NOISED_SCALE = 8


def ignored_column_findings(column_names: Sequence[str], layout: Table) -> Iterator[Finding]:
    """Names the columns that the task does not read, although their names say that they should change the result."""
    masks = [tokens.mask for tokens in layout.tokens.values() if tokens.mask]
    read_names = {*layout.columns, *layout.optional, *masks}
    absent_names = sorted(read_names.difference(column_names))
    for name in column_names:
        if name not in read_names and (advice := _advice_for_ignored(name, absent_names, masks, layout)):
            yield Finding(f"The column {name} is not read. {advice}")


def _advice_for_ignored(name: str, absent_names: list[str], masks: list[str], layout: Table) -> str | None:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[\s.-]+", "_", name.strip()).lower()
    # `timestamp` is spelt nearly like `timestep`, but is ordinary metadata.
    if not words.startswith("timestamp"):
        for meant in difflib.get_close_matches(words, absent_names, n=1, cutoff=_MIN_NAME_SIMILARITY):
            return f"Rename it to {meant} if you meant that, or else remove it."
    absent_masks = [mask for mask in masks if mask in absent_names]
    if _MASK_NAME.fullmatch(words) and absent_masks:
        return f"If it says which elements count in the loss, rename it to {absent_masks[0]}. Otherwise remove it."
    if _WEIGHT_NAME.fullmatch(words):
        return "Every row weighs the same. Remove it, or put the rows in several sources that each have a `weight`."
    if _SPLIT_NAME.fullmatch(words):
        return "All rows are used alike. Remove it, and put held-out rows in a source with `split: validation`."
    if not layout.noised:
        return None
    if isinstance(layout, CaptionedTable):
        is_condition = words == "x" or _CLASS_NAME.fullmatch(words) or _CONDITION_NAME.fullmatch(words)
        return f"The model is conditioned only on {layout.caption_column}. Remove it." if is_condition else None
    is_unconditional = "x" in absent_names
    if _CLASS_NAME.fullmatch(words) or (is_unconditional and _CONDITION_NAME.fullmatch(words)):
        return "The model is conditioned only on numbers or images in x. Put it there, or remove it."
    if words == "timestep":
        return "Diffusion draws its own timesteps. Remove it. In a tuple, it is the third part."
    return None


def value_findings(rows: Rows, name: str, values: np.ndarray, layout: Table) -> Iterator[Finding]:
    """Yields the doubts about a column of numbers, which `values` holds in the dtype of its file."""
    if any(tokens.mask == name for tokens in layout.tokens.values()):
        yield from _mask_findings(rows, name, values)
    elif values.dtype.kind in "iu":
        is_large = (values > _MAX_EXACT_INTEGER) | (values < -_MAX_EXACT_INTEGER)
        text = (
            f"{name} holds integers beyond {_MAX_EXACT_INTEGER:,}, which a model or a loss in float32 rounds. "
            "Subtract an offset, or scale them."
        )
        yield from _finding_for_rows(text, rows, is_large)
    elif values.dtype == np.float64:
        yield from _double_findings(rows, name, values)
    if name in layout.noised:
        yield from _noised_findings(name, values)
    permutation = getattr(rows.table.schema.field(name).type, "permutation", None)
    if permutation and list(permutation) != sorted(permutation):
        yield Finding(
            f"{name} is a tensor whose axes are permuted, and it is read in the order of its storage. "
            "Write it from numpy.ascontiguousarray."
        )


def _mask_findings(rows: Rows, name: str, mask: np.ndarray) -> Iterator[Finding]:
    # A mask may mark what counts with any one whole number, such as 255, and the rest with 0 or -1.
    on_value = np.floor(mask[np.isfinite(mask)].max(initial=1).astype(np.float64))
    text = (
        f"{name} holds values other than 0 and 1. It is not a weight: an element counts in full where it is above 0, "
        "and not at all elsewhere. Make it 0 or 1."
    )
    yield from _finding_for_rows(text, rows, ~np.isin(mask, (-1, 0, on_value)))


def _double_findings(rows: Rows, name: str, values: np.ndarray) -> Iterator[Finding]:
    overflows = np.isfinite(values) & ~np.isfinite(as_float32(values))
    text = f"{name} holds values too large for float32. They become infinite, so their rows are dropped. Scale them."
    yield from _finding_for_rows(text, rows, overflows)
    if _is_blurred_by_float32(values):
        yield Finding(
            f"{name} is stored as float32, whose 7 digits cannot tell its values apart well. "
            "Subtract an offset from it, or scale it."
        )


def _is_blurred_by_float32(values: np.ndarray) -> bool:
    """Returns whether rounding takes a noticeable part of how some dimension varies from row to row."""
    dimensions = _sample(values)
    is_usable = np.isfinite(as_float32(dimensions))
    exact = np.ma.masked_array(np.where(is_usable, dimensions, 0), mask=~is_usable)
    errors = np.abs(exact - as_float32(exact))
    magnitude = np.abs(exact).max(axis=0)
    deviation = exact.std(axis=0)
    is_blurred = errors.max(axis=0) > np.maximum(_MAX_ROUNDING_FRACTION * deviation, _MIN_ROUNDING_ERROR)
    varies = deviation > _DOUBLE_NOISE * magnitude
    # Whole numbers such as ids and times are lost even if they are spread widely. One glitch does not count.
    is_whole = (exact == exact.round()).all(axis=0)
    loses_units = is_whole & ((errors >= 1).mean(axis=0) > 1 / 4)
    underflows = 0 < magnitude.filled(0).max() < np.finfo(np.float32).tiny
    return bool(underflows or (varies & (is_blurred | loses_units)).filled(False).any())


def _noised_findings(name: str, values: np.ndarray) -> Iterator[Finding]:
    """Arrays are the user's own choice and stay as they are, so those that look like raw pictures are named."""
    shape = values.shape[1:]
    if len(shape) >= 3 and shape[-1] in _CHANNEL_COUNTS and min(shape[0], *shape[-3:-1]) > max(_CHANNEL_COUNTS):
        yield Finding(
            f"{name} has shape {list(shape)}, which looks like [height, width, channels], and the task takes its first "
            "axis for the channels. Move the channels to the front, or give the images themselves and not arrays."
        )
    sample = _sample(values).astype(np.float64)
    sample = np.abs(sample[np.isfinite(sample)])
    # Clipping keeps one glitch from passing for the scale of the whole column.
    if shape and sample.size and np.sqrt(np.mean(np.minimum(sample, 255) ** 2)) > _MAX_NOISED_SCALE:
        yield Finding(
            f"{name} holds values far beyond -1 to 1, which the task's unit noise cannot hide. Arrays are not scaled. "
            "For pixels from 0 to 255, use value / 127.5 - 1, or give the images themselves and not arrays."
        )


def _sample(values: np.ndarray) -> np.ndarray:
    """Returns evenly spaced values, as `[rows, dimensions]`."""
    flat = values.reshape(len(values), -1)
    return flat[:: max(1, len(flat) // _SAMPLED_ROWS), :: max(1, flat.shape[1] // _SAMPLED_DIMENSIONS)]


def _finding_for_rows(text: str, rows: Rows, is_affected: np.ndarray) -> Iterator[Finding]:
    positions = np.flatnonzero(is_affected.reshape(len(is_affected), -1).any(axis=1))
    if len(positions):
        yield Finding(text, rows=len(positions), example=f"{rows.origin}, row {rows.row_names[positions[0]]}")
