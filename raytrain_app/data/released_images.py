"""Keeps images in the layout that earlier weights were trained on.

The release of format version 1 took a dataset's images as Pillow's arrays, such as `[height, width, 3]` from 0 to 255.
Weights from such a run are useless on any other layout. The source is read again in that way, because decoded images
could not be converted back: they have lost their palette indices and their alpha.
"""

from collections.abc import Callable
from dataclasses import replace

from raytrain_app.core.notes import Note
from raytrain_app.core.spec import DataSpec, Layout, Table
from raytrain_app.data.source import PreparedSource
from raytrain_app.data.table_columns import stored_columns
from raytrain_app.errors import JobError, format_list

# Takes a source's position in the job and a layout, and prepares that source in that layout.
ReadAgainFn = Callable[[int, Layout], PreparedSource]


def with_trained_image_layout(
    sources: list[PreparedSource], layout: Table, earlier_spec: DataSpec, read_again: ReadAgainFn
) -> list[PreparedSource]:
    """Returns the sources, with version 1's reading of each that matches `earlier_spec` only when it is read so."""
    if earlier_spec.resize is not None:
        # Format version 1 resized nothing.
        return sources
    matched = list(sources)
    for position, source in enumerate(sources):
        corrections = [note for note in source.notes if note.is_correction]
        names = _differing_columns(source, earlier_spec)
        if not corrections or not names:
            continue
        try:
            # Without `noised`, the user is not advised to give images where they already do.
            released = read_again(position, replace(layout, released_images=True, noised=()))
        except JobError:
            # Format version 1 could not read this source, so the weights come from another.
            continue
        names = [name for name in names if _has_trained_layout(released, source, name, earlier_spec)]
        if names:
            doubts = [note for note in released.notes if not note.is_correction]
            notes = [*corrections, _kept_layout_note(names, earlier_spec), *doubts]
            matched[position] = replace(
                source, store=released.store, notes=notes, picture_columns=released.picture_columns
            )
    return matched


def _differing_columns(source: PreparedSource, spec: DataSpec) -> list[str]:
    columns = stored_columns(source.store)
    return [name for name, column in spec.columns.items() if name in columns and columns[name] != column]


def _has_trained_layout(released: PreparedSource, source: PreparedSource, name: str, spec: DataSpec) -> bool:
    # The spec's dtype may be wider than this source's, because it also holds the values of the other sources.
    column = stored_columns(released.store)[name]
    return column != stored_columns(source.store)[name] and column.shape == spec.columns[name].shape


def _kept_layout_note(names: list[str], spec: DataSpec) -> Note:
    layouts = format_list(f"{name} as {spec.columns[name].dtype} {list(spec.columns[name].shape)}" for name in names)
    return Note(
        f"The weights were trained on {layouts}, so the images keep that layout and its range, also in `predict`. "
        "For the layout of a new run, use a new run.name without run.init_from."
    )
