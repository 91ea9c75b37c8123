"""Lets the `supervised` task train text classifiers on padded token ids, by telling the model where the padding is.

A model that attends to its padding scores a padded text differently from the same text as its tokenizer gives it.
"""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from raytrain_app.core.notes import Note
from raytrain_app.core.spec import DataSpec
from raytrain_app.errors import JobError
from raytrain_app.integrations.library_models import bare_model, main_input
from raytrain_app.tasks.supervised_scoring import SupervisedSettings

_KEY = "task.padding_id"


def default_settings(settings: SupervisedSettings, model: nn.Module | None) -> dict[str, Any]:
    """Returns the padding of a factory's text model, if the job gives none."""
    padding_id = None if model is None else _own_padding_id(model)
    return {"padding_id": padding_id} if settings.padding_id is None and padding_id is not None else {}


def require_token_ids(data: DataSpec) -> None:
    column = data.columns["x"]
    if len(column.shape) != 1 or column.dtype != "int64":
        raise JobError(
            f"x must hold a list of token ids in each row, because the model reads text or the job sets {_KEY}. "
            f"It holds {column.dtype} of shape {list(column.shape)}."
        )


def attention_mask(ids: Tensor, padding_id: int) -> Tensor:
    """Returns 0 for the padding at both ends of each row. Within a text, the same id may be the end of a turn."""
    is_token = ids != padding_id
    has_started = is_token.cumsum(1) > 0
    is_unfinished = is_token.flip(1).cumsum(1).flip(1) > 0
    return (has_started & is_unfinished).long()


def model_notes(model: nn.Module, settings: SupervisedSettings, ids: Tensor) -> Iterator[Note]:
    padding_id = _own_padding_id(model)
    if settings.padding_id is None and padding_id is not None and (ids == padding_id).any():
        yield Note(
            "x holds padding, and task.model gets no attention_mask, so it reads the padding as text. "
            f"Set {_KEY} to {padding_id}."
        )


def _own_padding_id(model: nn.Module) -> int | None:
    if main_input(model) != "input_ids":
        return None
    config: Any = bare_model(model).config
    padding_id = getattr(config.get_text_config(), "pad_token_id", None)
    # Some configurations have -1 for none.
    return padding_id if padding_id is not None and padding_id >= 0 else None
