"""The `data` section of a job. docs/data.md describes its keys."""

import unicodedata
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import Field, ValidationError, ValidatorFunctionWrapHandler, field_validator

from raytrain_app.config.augment import Augment
from raytrain_app.config.section import Count, Natural, NonNegative, Positive, Section, Text

_MAX_SIDE = 8192
_Side = Annotated[int, Field(ge=1, le=_MAX_SIDE)]


class Angles(Section):
    """The dimensions of a robot's state and action that are angles which wrap."""

    state: list[Natural] = []
    action: list[Natural] = []


class Source(Section):
    """One dataset of the mixture. docs/data.md describes its keys."""

    path: Text
    name: Text | None = None
    embodiment: Text | None = None
    weight: NonNegative | None = None
    state: Annotated[list[Text], Field(min_length=1)] = ["observation.state"]
    action: Annotated[list[Text], Field(min_length=1)] = ["action"]
    cameras: Annotated[list[Text], Field(max_length=32)] = []
    stride: Annotated[int, Field(ge=1, le=10_000)] = 1
    relative: Literal["auto"] | list[Natural] = "auto"
    angles: Literal["auto"] | Angles = "auto"
    episodes: Annotated[list[Natural], Field(min_length=1)] | None = None
    instructions: Literal["auto", "task_index", "episode"] = "auto"
    split: Literal["train", "validation"] = "train"
    args: dict[str, Any] = {}
    # For each column of the task, this names the source's column, or the columns that are joined into one vector.
    columns: dict[Text, Text | Annotated[list[Text], Field(min_length=1)]] = {}
    cache: bool = True
    # With `cache: false`, this many shards are shuffled together. Null chooses by the room in the node's cache.
    shuffle_shards: Count | None = None

    @field_validator("angles", mode="wrap")
    @classmethod
    def _check_angles(cls, value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        """Gives one message for any wrong value, where pydantic would give one for each member of the union."""
        with suppress(ValidationError):
            return handler(value)
        raise ValueError(f"should be auto, or dimensions as in {{state: [3], action: [3]}}, not {value!r}")


class Data(Section):
    """The datasets, the fraction of each that is held out, where they are cached, and what each read does to them."""

    validation: Annotated[float, Field(ge=0, lt=1)] = 0.1
    cache: Text | None = None
    # Each node keeps at most this much of the sources that are read in place. Null stands for 20.
    local_cache_gb: Positive | None = None
    image_size: _Side | tuple[_Side, _Side] | None = None
    # Null crops a table's images, and squeezes a camera's frames.
    resize: Literal["crop", "pad", "squeeze"] | None = None
    augment: Augment = Augment()
    transform: Text | None = None
    class_names: Annotated[list[Text], Field(min_length=2)] | None = None
    sources: Annotated[list[Source], Field(min_length=1, max_length=4096)]

    @field_validator("class_names", mode="before")
    @classmethod
    def _check_class_names(cls, value: Any) -> Any:
        """YAML reads a name such as 7 as a number."""
        if not isinstance(value, list):
            return value
        names = [str(name) if type(name) is int else name for name in value]
        return [unicodedata.normalize("NFC", name) if isinstance(name, str) else name for name in names]

    @field_validator("image_size", mode="wrap")
    @classmethod
    def _check_image_size(cls, value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        with suppress(ValidationError):
            return handler(value)
        raise ValueError(f"should be a side from 1 to {_MAX_SIDE}, or two as [height, width], not {value!r}")

    @property
    def image_sides(self) -> tuple[int, int] | None:
        """`image_size` as a height and a width."""
        return (self.image_size, self.image_size) if isinstance(self.image_size, int) else self.image_size

    @property
    def table_resize(self) -> str:
        return self.resize or "crop"

    @property
    def camera_resize(self) -> str:
        return self.resize or "squeeze"
