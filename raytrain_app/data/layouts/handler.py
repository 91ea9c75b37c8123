"""What the data pipeline asks of a layout."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from raytrain_app.config.data import Data, Source
from raytrain_app.core.batch import Batch
from raytrain_app.core.notes import Note
from raytrain_app.core.spec import DataSpec
from raytrain_app.data.cache import CacheEntry
from raytrain_app.data.formats.reader import Reader
from raytrain_app.data.formats.schemas import RowSchema
from raytrain_app.data.formats.tables import TableReader
from raytrain_app.data.released_images import ReadAgainFn
from raytrain_app.data.robot.cameras import CameraDecoder
from raytrain_app.data.source import PreparedSource, RowRequest
from raytrain_app.data.user_code.calls import START_UP_TIMEOUT_S
from raytrain_app.data.user_code.transform import Transform
from raytrain_app.errors import JobError
from raytrain_app.utils.storage import Location

LayoutT = TypeVar("LayoutT")

_ROBOT_KEYS = ("state", "action", "episodes", "cameras", "stride", "relative", "angles", "instructions")


@dataclass(frozen=True)
class EarlierData:
    """The data of the weights that a run starts from. Its spec is empty if the weights are new."""

    spec: DataSpec
    # This is false if the run resumes, and must then keep all that the spec says.
    is_new_run: bool


class Description(NamedTuple):
    spec: DataSpec
    # A handler may change how its sources are read, as by putting their dimensions in one order.
    sources: Sequence[PreparedSource]
    notes: Sequence[Note]


class IdleKeys(NamedTuple):
    """The keys of a source that have no effect in a layout."""

    keys: Sequence[str]
    reason: str


class LayoutHandler(ABC, Generic[LayoutT]):
    """Opens, describes and loads a job's sources in one layout. It is pickled to every process that loads batches."""

    def __init__(self, layout: LayoutT, settings: Data) -> None:
        self.layout = layout
        self.settings = settings
        # `collate` must run this on each request that it applies to, before it counts the tokens.
        self.transform = Transform(settings.transform)
        # The code of a user's layout may meet an outage, which is waited out for this long.
        self.timeout_s = START_UP_TIMEOUT_S

    @abstractmethod
    def row_schema(self) -> RowSchema:
        """Returns how a table's or a Python dataset's rows are stored. Raises JobError if the layout takes neither."""

    def open_reader(self, source: Source, location: Location) -> Reader:
        """Returns the reader of a source that consists of files."""
        _refuse_robot_keys(source)
        return TableReader(location, self.row_schema(), source)

    def camera_decoders(self, reader: Reader, source: Source) -> dict[CameraDecoder, list[object]]:
        """Takes a result of `open_reader`. Each camera comes with the settings that decide its store of frames."""
        return {}

    def complete_source(
        self, prepared: PreparedSource, source: Source, reader: Reader, entry: CacheEntry
    ) -> PreparedSource:
        """Adds what only this layout knows of a source of files. `entry` is the cache's entry for its rows."""
        return prepared

    def for_earlier_weights(
        self, sources: list[PreparedSource], earlier_spec: DataSpec, read_again: ReadAgainFn
    ) -> list[PreparedSource]:
        """Returns the sources, each read in the way that the weights were trained on."""
        return sources

    def idle_source_keys(self, source: PreparedSource) -> IdleKeys:
        return IdleKeys(_ROBOT_KEYS, reason=f"{source.name} is not read as a LeRobot dataset")

    @abstractmethod
    def describe(self, sources: Sequence[PreparedSource], spec: DataSpec, earlier: EarlierData) -> Description:
        """Completes `spec`, which has the sources' names and labels, with their columns."""

    @abstractmethod
    def collate(self, request: RowRequest, spec: DataSpec) -> Batch:
        """Returns the request's samples with their token counts. It may draw only from the request's keys."""

    @property
    def drawn_modes(self) -> Mapping[str, float] | None:
        """The weights by which `collate` draws each sample's mode, or None if the rows name their modes."""
        return None


def _refuse_robot_keys(source: Source) -> None:
    if source.cameras or source.stride != 1 or source.relative != "auto":
        raise JobError("`cameras`, `stride` and `relative` are for robots' data. Remove them from this source.")
    if source.angles != "auto" or source.instructions != "auto":
        raise JobError("`angles` and `instructions` are for robots' data. Remove them from this source.")
