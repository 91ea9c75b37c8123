"""Works out, from one row's ids, labels and masks, what the model reads and what each position must predict."""

from dataclasses import dataclass

import numpy as np

from raytrain_app.core.tokens import IGNORE_INDEX, next_token_targets
from raytrain_app.data.formats.sequences.columns import ANSWER_MASKS, EXPLICIT_LABELS, Record, WarnFn


@dataclass(frozen=True)
class TokenRow:
    """A row without its padding. The three arrays have the same length."""

    input_ids: np.ndarray
    # The token that each position must predict, or `IGNORE_INDEX` where it predicts none.
    targets: np.ndarray
    # This is None if the positions are simply 0, 1, 2 and so on.
    position_ids: np.ndarray | None = None

    @property
    def target_count(self) -> int:
        return int(np.count_nonzero(self.targets != IGNORE_INDEX))

    def truncated(self, length: int, keeps_last_target: bool) -> "TokenRow":
        """Returns the first `length` tokens. The last one's target is a token that is cut off."""
        targets = self.targets[:length].copy()
        if not keeps_last_target:
            targets[-1] = IGNORE_INDEX
        position_ids = None if self.position_ids is None else _unless_plain(self.position_ids[:length])
        return TokenRow(self.input_ids[:length], targets, position_ids)


def build_token_row(record: Record, trains_on_answers: bool, warn: WarnFn) -> TokenRow:
    """Applies all of a row's labels, masks and boundaries."""
    _check_columns(record)
    input_ids = record["input_ids"]
    if "attention_mask" in record and (record["attention_mask"] == 1).all():
        # Most masks say nothing, and such a row is converted several times faster without one.
        record = {name: values for name, values in record.items() if name != "attention_mask"}
    targets = labelled_targets(record)
    if trains_on_answers:
        targets = _keep_answers(record, targets, warn)
    kept: np.ndarray | slice = slice(None)
    if "attention_mask" in record:
        kept = np.flatnonzero(record["attention_mask"])
        targets = _without_padding(record, targets, kept, warn)
    position_ids = _position_ids(record)
    if position_ids is not None:
        # The last token of a packed sequence must not predict the first token of the next.
        targets[:-1][np.diff(position_ids) != 1] = IGNORE_INDEX
    row = TokenRow(input_ids[kept], targets, position_ids)
    if not trains_on_answers:
        _warn_of_explicit_labels(record, row, warn)
    return row


def labelled_targets(record: Record) -> np.ndarray:
    """Returns each position's target by the row's labels and `loss_mask` alone. Without labels, the ids are used."""
    shifted = next_token_targets({"labels": record["input_ids"]} | record)
    assert shifted is not None, "only a record without labels has no next tokens"
    targets = np.full(len(record["input_ids"]), IGNORE_INDEX)
    targets[: len(shifted)] = shifted
    return targets


def _check_columns(record: Record) -> None:
    length = len(record["input_ids"])
    for name in ("labels", "shift_labels", "attention_mask", "position_ids", *ANSWER_MASKS):
        values = record.get(name)
        if values is None:
            continue
        # `shift_labels` may leave out the last position, which has no next token.
        allowed_lengths = (length, length - 1) if name == "shift_labels" else (length,)
        if len(values) not in allowed_lengths:
            raise ValueError(f"{name} has {len(values)} values and input_ids has {length}")
        if name in ("attention_mask", *ANSWER_MASKS) and values.min(initial=0) < 0:
            raise ValueError(f"{name} holds {values.min()}, and must be 1 for a token that counts and otherwise 0")


def _keep_answers(record: Record, targets: np.ndarray, warn: WarnFn) -> np.ndarray:
    for name in ANSWER_MASKS:
        if name not in record:
            continue
        mask = record[name] != 0
        # The masks mark tokens, and a position's target is the token after it.
        predicts_answer = np.concatenate([mask[1:], mask[-1:]])
        if "labels" not in record and "shift_labels" not in record:
            targets = np.where(predicts_answer, targets, IGNORE_INDEX)
        elif (targets[~predicts_answer] != IGNORE_INDEX).any():
            warn(
                f"The labels count tokens that {name} leaves out. As in trl, the labels win. Remove the labels to "
                "train on the answers alone, or set task.train_on to all."
            )
    return targets


def _without_padding(record: Record, targets: np.ndarray, kept: np.ndarray, warn: WarnFn) -> np.ndarray:
    """Returns the targets of the positions in `kept`, which are those that are not padding."""
    is_padding = record["attention_mask"] == 0
    has_labels = "labels" in record or "shift_labels" in record
    if has_labels and (targets[:-1][is_padding[1:]] != IGNORE_INDEX).any():
        warn(
            "The labels count tokens that attention_mask marks as padding. They are not trained on, although "
            "transformers would count them. Set their labels to -100, or attention_mask to 1 if they are text."
        )
    if (np.diff(kept) != 1).any():
        warn(
            "attention_mask has zeros between tokens. Those positions are removed, so the tokens on either side become "
            "neighbours. To let the model read them without training on them, use loss_mask instead."
        )
    kept_targets = np.full(len(kept), IGNORE_INDEX)
    # Each token's label is stored at the position before it, even if that position is padding.
    kept_targets[:-1] = targets[kept[1:] - 1]
    if len(kept) and not is_padding[-1]:
        # `shift_labels` can give the row's last token a target.
        kept_targets[-1] = targets[-1]
    return kept_targets


def _position_ids(record: Record) -> np.ndarray | None:
    """Returns the position of each token that is not padding, or None if those positions are 0, 1, 2 and so on."""
    if not any(name in record for name in ("attention_mask", "position_ids", "seq_lengths")):
        return None
    segment_ids = record.get("attention_mask", np.ones(len(record["input_ids"]), int))
    kept = np.flatnonzero(segment_ids)
    is_start = np.diff(segment_ids[kept], prepend=0) != 0
    if "seq_lengths" in record:
        is_start |= np.diff(_sequence_numbers(record, kept), prepend=-1) != 0

    first_positions = np.zeros(len(kept), np.int64)
    if "position_ids" in record and len(kept):
        given = record["position_ids"][kept]
        if given.min() < 0:
            raise ValueError(f"position_ids holds {given.min()}, and must not be negative")
        # The count may or may not have gone on through padding between two tokens.
        steps = np.diff(given)
        restarts = np.concatenate([[True], (steps != 1) & (steps != np.diff(kept))])
        first_positions[restarts] = given[restarts]
        is_start |= restarts

    indices = np.arange(len(kept))
    start_of_each = np.maximum.accumulate(np.where(is_start, indices, 0))
    return _unless_plain(first_positions[start_of_each] + indices - start_of_each)


def _sequence_numbers(record: Record, kept: np.ndarray) -> np.ndarray:
    """Returns to which sequence of `seq_lengths` each kept token belongs. The lengths may include the padding."""
    lengths = record["seq_lengths"]
    row_length = len(record["input_ids"])
    if lengths.min(initial=0) < 0 or lengths.sum() not in (row_length, len(kept)):
        raise ValueError(f"seq_lengths must be lengths that add up to the row's {len(kept)} tokens")
    numbers = np.repeat(np.arange(len(lengths)), lengths)
    return numbers[kept] if len(numbers) == row_length else numbers


def _unless_plain(position_ids: np.ndarray) -> np.ndarray | None:
    return None if np.array_equal(position_ids, np.arange(len(position_ids))) else position_ids


def _warn_of_explicit_labels(record: Record, row: TokenRow, warn: WarnFn) -> None:
    """Warns if labels keep `train_on: all` from training on every token."""
    names = [name for name in EXPLICIT_LABELS if name in record]
    boundaries = 0 if row.position_ids is None else np.count_nonzero(np.diff(row.position_ids) != 1)
    if names and row.target_count < len(row.input_ids) - 1 - boundaries:
        warn(
            f"task.train_on is all, but tokens that are left out by {' and '.join(names)} stay out. Remove such "
            "columns to train on every token."
        )
