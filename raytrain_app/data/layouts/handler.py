"""What the data pipeline asks of a layout."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from raytrain_app.config.data import Data
from raytrain_app.core.batch import Batch
from raytrain_app.core.notes import Note
from raytrain_app.core.spec import DataSpec
from raytrain_app.data.source import PreparedSource, RowRequest

LayoutT = TypeVar("LayoutT")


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


class LayoutHandler(ABC, Generic[LayoutT]):
    """Describes and loads a job's sources in one layout. It is pickled to every process that loads batches."""

    def __init__(self, layout: LayoutT, settings: Data) -> None:
        self.layout = layout
        self.settings = settings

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
