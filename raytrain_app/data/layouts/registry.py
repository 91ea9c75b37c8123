"""Finds the handler of a layout."""

from typing import Any

from raytrain_app.config.data import Data
from raytrain_app.core.custom_layout import CustomLayout
from raytrain_app.core.spec import Chunks, Layout, Sequences, Table
from raytrain_app.data.layouts.chunks import ChunkHandler
from raytrain_app.data.layouts.custom import CustomHandler
from raytrain_app.data.layouts.handler import LayoutHandler
from raytrain_app.data.layouts.sequences import SequenceHandler
from raytrain_app.data.layouts.tables import TableHandler
from raytrain_app.errors import JobError

_HANDLERS: dict[type, type[LayoutHandler[Any]]] = {
    Table: TableHandler,
    Sequences: SequenceHandler,
    Chunks: ChunkHandler,
    CustomLayout: CustomHandler,
}


def handler_for(layout: Layout, settings: Data) -> LayoutHandler[Any]:
    """A subclass of a layout has that layout's handler."""
    for layout_class in type(layout).__mro__:
        if layout_class in _HANDLERS:
            return _HANDLERS[layout_class](layout, settings)
    raise JobError(
        f"The task's layout() returned {type(layout).__name__}. Return a Table, Sequences, Chunks or CustomLayout."
    )
