"""How a task asks for data, and how the data is described to it.

A task returns a `Layout`. The data pipeline reads the sources in that layout, and describes them in a `DataSpec`.
Every export stores its `DataSpec`, so the field names of that class and of its parts are a file format.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from pydantic import BaseModel

from raytrain_app.core.custom_layout import CustomLayout

# Users' tasks import these two from this module.
from raytrain_app.core.robot import Normaliser as Normaliser
from raytrain_app.core.robot import Robot as Robot


class Mode(NamedTuple):
    """What a policy is shown and what it predicts. The states are those that follow each action of the chunk."""

    shows_states: bool
    predicts_actions: bool
    predicts_states: bool


# A network is told the mode by its index here, so the order must not change.
# A mode that does not predict the actions is shown them.
MODES = {
    "policy": Mode(shows_states=False, predicts_actions=True, predicts_states=False),
    "forward_dynamics": Mode(shows_states=False, predicts_actions=False, predicts_states=True),
    "inverse_dynamics": Mode(shows_states=True, predicts_actions=True, predicts_states=False),
    "wam": Mode(shows_states=False, predicts_actions=True, predicts_states=True),
}


@dataclass(frozen=True)
class Chunks:
    """The layout of robot episodes. A sample is a `state` and the next `horizon` steps of `action`.

    Its token kind is `action`. A field without a comment means the same as the `policy` task's key of that name.
    """

    horizon: int
    modes: Mapping[str, float] = field(default_factory=lambda: {"policy": 1.0})
    history: int = 0
    image_size: int = 96
    normalisation: str = "mean_std"
    token: str = "value"
    scored_rows: int | None = 0
    # The input `image_history` holds this many earlier frames of each camera, oldest first.
    image_history: int = 0
    # The input `action` begins with this many steps from before the sample's own. They are never scored.
    earlier_actions: int = 0
    # With this, the repeated actions beyond the ends of an episode count as tokens too.
    counts_padding: bool = False
    # This follows LeRobot's conventions. `history` holds normalised states and not their differences, a source's
    # `relative` and `angles` choose nothing by themselves, and each sample is one token of the kind `sample`.
    as_lerobot: bool = False

    @property
    def has_states(self) -> bool:
        """Returns whether samples also hold the later states, which every mode but `policy` needs."""
        return list(self.modes) != ["policy"]


@dataclass(frozen=True)
class Tokens:
    """A token kind of a table. Every element of `column` is a token.

    An element does not count if it equals `ignore`, or if the column that `mask` names exists and rules it out.
    """

    column: str
    mask: str | None = None
    ignore: int | None = None
    # This is true if the loss is known to measure a distance, so that the column cannot hold classes.
    is_regressed: bool = False


@dataclass(frozen=True)
class Labels(Tokens):
    """Tokens that hold class ids or soft labels. They are checked before training, and give `DataSpec.classes`."""

    # The job declares this many classes. Without it, they are counted in the data.
    count: int | None = None


@dataclass(frozen=True)
class Table:
    """The layout of a table, whose numbers reach the task unchanged. The `optional` columns may be absent."""

    columns: tuple[str, ...]
    tokens: Mapping[str, Tokens]
    optional: tuple[str, ...] = ()
    # The task adds unit noise to these columns, so it needs their channels first and their values near -1 to 1.
    noised: tuple[str, ...] = ()
    # This reads images as the release of format version 1 did. It is set only for weights that were trained so.
    released_images: bool = False


@dataclass(frozen=True, kw_only=True)
class CaptionedTable(Table):
    """A table in which one column holds text. That column reaches the task as token ids of one length."""

    caption_column: str
    # The tokenizer is that of this diffusers pipeline, which is a folder or a Hub name.
    pipeline: str
    revision: str | None
    # This changes whenever the tokenizer does, so that no stale ids are taken from the cache.
    tokenizer_fingerprint: str


@dataclass(frozen=True)
class Sequences:
    """The layout of token sequences of any length, which reach the task as `input_ids` and `shift_labels`.

    Its token kinds are those of `count_loss_tokens`.
    """

    # This tokenizer encodes the rows that have no `input_ids`: text, prompts with completions, and conversations.
    tokenizer: str = "bytes"
    # A row is refused if it has a token id of this value or more.
    vocabulary: int | None = None
    # A row is refused if it is longer than this, after any truncation.
    longest: int | None = None
    # A longer row is cut to this length.
    truncate: int | None = None
    # With `auto`, only the answers count in a row that marks them. With `all`, every token but the padding counts.
    train_on: str = "auto"


Layout = Chunks | Table | Sequences | CustomLayout


class Column(BaseModel, frozen=True):
    """The shape and type of one sample of a column. For sequences, the shape is that of the longest."""

    shape: tuple[int, ...]
    dtype: str


class Classes(BaseModel, frozen=True):
    """Describes a column of labels."""

    count: int
    # In a batch of soft labels, this axis runs over the classes. It is None for class ids.
    soft_axis: int | None = None
    # This names a row that has the highest class id, for messages.
    highest_row: str = ""


class DataSpec(BaseModel, frozen=True):
    """Describes all of a job's data. A batch's tags are indices into the first four lists."""

    sources: list[str]
    embodiments: list[str]
    modes: list[str] = []
    texts: list[str] = []
    columns: dict[str, Column] = {}
    # The keys are the names of embodiments.
    robots: dict[str, Robot] = {}
    # This is one more than the highest token id in the data.
    vocabulary: int = 0
    # This is true if training turned camera frames upright by their EXIF orientation, so `predict` must too.
    upright_cameras: bool = False
    # These columns of a table were decoded from images, to values from -1 to 1, so `predict` decodes them too.
    picture_columns: list[str] = []
    # These columns of a table are resized and cropped together: its images, and the arrays that have their size.
    pixel_columns: list[str] = []
    # Pictures were fitted to their column by `crop`, `pad` or `squeeze`, so `predict` does the same. With None, a
    # table's pictures kept their size, and `predict` squeezes a camera's frames without compressing them.
    resize: str | None = None
    # The keys are the columns that the layout declares as `Labels`.
    classes: dict[str, Classes] = {}
    # For each column whose classes have names, this has the name of each id.
    class_names: dict[str, list[str]] = {}
