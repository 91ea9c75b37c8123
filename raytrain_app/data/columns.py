"""Works out the shape and dtype of each input column of a mixture, for each layout. They go into the `DataSpec`."""

from collections.abc import Mapping, Sequence

from raytrain_app.core.notes import Note
from raytrain_app.core.spec import Chunks, Column, Robot, Table
from raytrain_app.data.source import PreparedSource
from raytrain_app.data.store import RAGGED, length_column
from raytrain_app.errors import JobError, format_list

_IMAGE_AXES = 3


def chunk_columns(layout: Chunks, robots: Sequence[Robot]) -> dict[str, Column]:
    """Returns a policy's columns. Each is as wide as the widest robot needs."""
    state_width = max(robot.state.width for robot in robots)
    action_width = max(robot.action.width for robot in robots)
    camera_count = max(len(robot.cameras) for robot in robots)
    next_state_count = layout.horizon if layout.has_states else 0
    image_shape = (camera_count, 3, layout.image_size, layout.image_size)
    columns = {
        "state": Column(shape=(state_width,), dtype="float32"),
        "action": Column(shape=(layout.earlier_actions + layout.horizon, action_width), dtype="float32"),
        "history": Column(shape=(layout.history, state_width), dtype="float32"),
        "next_states": Column(shape=(next_state_count, state_width), dtype="float32"),
        "images": Column(shape=image_shape, dtype="uint8"),
        "image_history": Column(shape=(layout.image_history if camera_count else 0, *image_shape), dtype="uint8"),
    }
    return {name: column for name, column in columns.items() if column.shape[0] > 0}


def sequence_columns(sources: Sequence[PreparedSource]) -> dict[str, Column]:
    """Returns every token column that any source has, with the length of its longest row."""
    max_lengths: dict[str, int] = {}
    for source in sources:
        for stored_name in source.store.input_names:
            if stored_name.endswith(RAGGED):
                name = stored_name.removesuffix(RAGGED)
                max_length = source.store.max_value(length_column(stored_name))
                max_lengths[name] = max(max_lengths.get(name, 1), max_length)
    if "position_ids" in max_lengths:
        # Rows with plain positions store none, but every row of a batch has them.
        max_lengths["position_ids"] = max_lengths["input_ids"]
    return {name: Column(shape=(length,), dtype="int64") for name, length in max_lengths.items()}


def table_columns(columns_by_source: Mapping[str, Mapping[str, Column]], layout: Table) -> dict[str, Column]:
    """Returns a table's columns, which all the sources must have in the same shapes."""
    names = sorted({name for columns in columns_by_source.values() for name in columns})
    columns = {name: _common_column(name, columns_by_source) for name in names}
    check_mask_shapes(columns, layout)
    return columns


def mixed_range_notes(columns_by_source: Mapping[str, Mapping[str, Column]]) -> list[Note]:
    """Names each column of images that holds bytes in one source and floats in another, as decoded images are."""
    notes = []
    for name, column in next(iter(columns_by_source.values())).items():
        source_by_dtype = {columns[name].dtype: source_name for source_name, columns in columns_by_source.items()}
        is_image = len(column.shape) == _IMAGE_AXES
        if is_image and {"uint8", "float32"} <= source_by_dtype.keys():
            text = (
                f"{name} holds bytes from 0 to 255 in {source_by_dtype['uint8']} and floats in "
                f"{source_by_dtype['float32']}. Arrays are not scaled, so give both sources the same range."
            )
            notes.append(Note(text))
    return notes


def _common_column(name: str, columns_by_source: Mapping[str, Mapping[str, Column]]) -> Column:
    """Returns the column's one shape, with a dtype that can hold the values of every source."""
    shape_by_source = {}
    for source_name, columns in columns_by_source.items():
        column = columns.get(name)
        shape_by_source[source_name] = f"shape {list(column.shape)}" if column else "absent"
    if len(set(shape_by_source.values())) > 1:
        shapes = format_list(f"{shape} in {source_name}" for source_name, shape in shape_by_source.items())
        raise JobError(f"The column {name} differs between sources: {shapes}. Make them agree.")

    dtypes = {columns[name].dtype for columns in columns_by_source.values()}
    if len(dtypes) == 1:
        dtype = dtypes.pop()
    elif "float32" in dtypes:
        dtype = "float32"
    else:
        dtype = "int64"
    return Column(shape=next(iter(columns_by_source.values()))[name].shape, dtype=dtype)


def check_mask_shapes(columns: dict[str, Column], layout: Table) -> None:
    for tokens in layout.tokens.values():
        if tokens.mask not in columns:
            continue
        mask_shape = columns[tokens.mask].shape
        values_shape = columns[tokens.column].shape
        # A grey image has one channel, and masks all the channels of a colour image.
        is_grey_image = len(mask_shape) == _IMAGE_AXES and mask_shape == (1, *values_shape[-2:])
        covers_image = is_grey_image and len(values_shape) <= _IMAGE_AXES
        if mask_shape != values_shape[: len(mask_shape)] and not covers_image:
            raise JobError(
                f"{tokens.mask} has shape {list(mask_shape)} and {tokens.column} has shape {list(values_shape)}. "
                "Give the mask that shape, or its leading dimensions."
            )
