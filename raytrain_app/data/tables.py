"""Rows from Parquet: a file, a folder or a glob."""

import glob
from functools import partial
from pathlib import PurePosixPath

import numpy as np
import pyarrow as pa

from raytrain_app.batch import Arrays
from raytrain_app.data.parquet import as_float32, dense, is_numeric, open_parquet
from raytrain_app.data.reader import PIECE_BYTES, Piece
from raytrain_app.errors import JobError, listing
from raytrain_app.spec import Column, Table
from raytrain_app.storage import Location

_LABELS = ("embodiment", "domain_id", "mode")

# The ids of NVIDIA Cosmos's embodiments, so that its `domain_id` columns give the same metric keys.
DOMAINS = {
    0: "no_action", 1: "av", 2: "camera_pose", 3: "hand_pose", 4: "pusht", 5: "libero", 6: "umi",
    7: "bridge_orig_lerobot", 8: "droid_lerobot", 9: "embodiment_b", 12: "robomind-franka-dual", 13: "robomind-ur",
    15: "agibotworld", 16: "xdof_yam", 17: "robotwin", 20: "fractal", 21: "drawanything", 22: "behavior1k_lerobot",
    23: "maniparena",
}  # fmt: skip


def is_pattern(location: Location) -> bool:
    return glob.has_magic(location.path) and not location.exists()


def table_files(location: Location) -> list[Location]:
    if location.is_file():
        return [location]
    if not is_pattern(location):
        files = [file for file in location.files() if file.name.endswith((".parquet", ".pq"))]
    elif location.is_local:
        files = [Location.of(path) for path in sorted(glob.glob(location.path, recursive=True))]
    else:
        base = location
        while glob.has_magic(base.path):
            base = base.parent
        files = [file for file in base.files() if PurePosixPath("/", file.path).match("/" + location.path)]
    files = [file for file in files if not file.name.startswith((".", "_"))]
    if not files:
        raise JobError(f"There is no Parquet file at {location}. Correct this source's `path`.")
    return files


class TableReader:
    def __init__(self, location: Location, layout: Table) -> None:
        if (location / "meta/info.json").is_file():
            raise JobError(f"{location} is a LeRobot dataset, and this task reads tables. Set task.use to policy.")
        self._required = layout.columns
        self._optional = (*layout.optional, *(tokens.mask for tokens in layout.tokens.values() if tokens.mask))
        self.files = table_files(location)
        self.settings = [self._required, self._optional]
        self.embodiment = None

    def pieces(self) -> list[Piece]:
        work: list[tuple[Location, list[int], int]] = []
        schemas = {}
        for file in self.files:
            with open_parquet(file) as parquet:
                if not parquet.metadata.num_rows:
                    continue
                schemas[file] = parquet.schema_arrow
                first_row, size = 0, PIECE_BYTES
                for group in range(parquet.num_row_groups):
                    if size >= PIECE_BYTES:
                        work.append((file, [], first_row))
                        size = 0
                    work[-1][1].append(group)
                    size += parquet.metadata.row_group(group).total_byte_size
                    first_row += parquet.metadata.row_group(group).num_rows
        if not schemas:
            raise JobError(f"{self.files[0]} has no rows. Write some, or remove this source.")
        names = {name for schema in schemas.values() for name in schema.names}
        columns = self._columns([*self._required, *(name for name in self._optional if name in names)], schemas)
        labels = [name for name in _LABELS if name in names]
        return [partial(_read, file, groups, first_row, columns, labels) for file, groups, first_row in work]

    def _columns(self, names: list[str], schemas: dict[Location, pa.Schema]) -> dict[str, Column]:
        for file, schema in schemas.items():
            for name in names:
                if name not in schema.names:
                    raise JobError(f"{file} has no column {name}. Add it, or rename one of: {listing(schema.names)}.")
                if not is_numeric(kind := schema.field(name).type):
                    raise JobError(f"{file}: column {name} holds {kind}. It must hold numbers, or lists of them.")
        first = next(iter(schemas))
        with open_parquet(first) as parquet:
            head = pa.Table.from_batches([next(parquet.iter_batches(16, columns=names))])
        return {
            name: Column(
                shape=dense(head, name, first, range(len(head))).shape[1:],
                dtype=_dtype([schema.field(name).type for schema in schemas.values()]),
            )
            for name in names
        }


def _dtype(kinds: list[pa.DataType]) -> str:
    """Floats become float32 and integers int64. Bytes, as of images, and booleans stay small."""
    leaves = set()
    for kind in kinds:
        kind = getattr(kind, "storage_type", kind)
        while hasattr(kind, "value_type"):
            kind = kind.value_type
        leaves.add(kind)
    if any(map(pa.types.is_floating, leaves)):
        return "float32"
    return "bool" if leaves == {pa.bool_()} else "uint8" if leaves == {pa.uint8()} else "int64"


def _read(file: Location, groups: list[int], first_row: int, columns: dict[str, Column], labels: list[str]) -> Arrays:
    with open_parquet(file) as parquet:
        table = parquet.read_row_groups(
            groups, [name for name in parquet.schema_arrow.names if name in {*columns, *labels}]
        )
    rows = range(first_row, first_row + len(table))
    arrays = {}
    for name, column in columns.items():
        values = dense(table, name, file, rows, column.shape)
        arrays[name] = as_float32(values) if column.dtype == "float32" else values.astype(column.dtype, copy=False)
    if {"embodiment", "domain_id"} & {*labels}:
        arrays["#embodiment"] = _labels(table, "embodiment" if "embodiment" in table.column_names else "domain_id")
    if "mode" in labels:
        arrays["#mode"] = _labels(table, "mode")
    return arrays


def _labels(table: pa.Table, name: str) -> np.ndarray:
    """Text, which is empty where a row has none."""

    def text(value: object) -> str:
        if value is None or value != value:
            return ""
        if name == "domain_id" and isinstance(value, int | float):
            return DOMAINS.get(int(value), f"unknown_{int(value)}")
        return str(value)

    values = table[name].to_pylist() if name in table.column_names else [None] * len(table)
    return np.array([text(value) for value in values], dtype=object)
