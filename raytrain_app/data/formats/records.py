"""Rows on their way in, as Arrow tables that know where each row came from."""

import unicodedata
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from raytrain_app.errors import JobError

LABELS = ("embodiment", "domain_id", "mode")

# The ids of NVIDIA Cosmos's embodiments, so that its `domain_id` columns give the same metric keys.
DOMAINS = {
    0: "no_action", 1: "av", 2: "camera_pose", 3: "hand_pose", 4: "pusht", 5: "libero", 6: "umi",
    7: "bridge_orig_lerobot", 8: "droid_lerobot", 9: "embodiment_b", 12: "robomind-franka-dual", 13: "robomind-ur",
    15: "agibotworld", 16: "xdof_yam", 17: "robotwin", 20: "fractal", 21: "drawanything", 22: "behavior1k_lerobot",
    23: "maniparena",
}  # fmt: skip

Wanted = Callable[[str], bool]


@dataclass(frozen=True)
class Rows:
    table: pa.Table  # only the wanted columns
    where: object
    numbers: Any  # a sequence of what to call each row
    available: Sequence[str]

    def error(self, position: int, problem: str) -> JobError:
        return JobError(f"{self.where}, row {self.numbers[position]}: {problem}. Repair or remove that row.")

    def labels(self, tag: str) -> np.ndarray:
        """Each row's `embodiment` or `mode` as text, which is empty where it has none."""
        texts = np.full(len(self.table), "")
        for name in ("domain_id", "embodiment") if tag == "embodiment" else (tag,):
            if name in self.table.column_names:
                own = np.array([label_text(name, value) for value in self.table[name].to_pylist()], str)
                texts = np.where(own == "", texts, own)
        return texts


# Reads the wanted columns of some consecutive rows, or of at most so many of them, in any process.
RowReader = Callable[[Wanted, int | None], Rows]


def label_text(name: str, value: Any) -> str:
    if isinstance(value, np.ndarray):
        value = value.tolist()
    while isinstance(value, list | tuple) and len(value) == 1:
        value = value[0]
    if value is None or value != value:
        return ""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if name == "domain_id" and (isinstance(value, int) or str(value).isdecimal()):
        return DOMAINS.get(int(value), f"unknown_{int(value)}")
    return " ".join(unicodedata.normalize("NFC", str(value)).split())  # names that look the same are the same


def from_array(values: np.ndarray) -> pa.Array:
    if values.dtype.kind == "f":
        with np.errstate(over="ignore"):
            values = values.astype(np.float32, copy=False)
    array = pa.array(values.astype(values.dtype.newbyteorder("=")).reshape(-1))
    for size in reversed(values.shape[1:]):
        array = pa.FixedSizeListArray.from_arrays(array, size)
    return array


def from_records(records: Sequence[Mapping[str, Any]], wanted: Wanted, where: object, numbers: Any) -> Rows:
    names = list(dict.fromkeys(name for record in records for name in record))
    empty = Rows(pa.table({}), where, numbers, names)
    columns = {name: _column(name, [record.get(name) for record in records], empty) for name in names if wanted(name)}
    return Rows(pa.table(columns), where, numbers, names)


def _column(name: str, values: list[Any], rows: Rows) -> pa.Array:
    if name in LABELS:
        return pa.array([label_text(name, value) for value in values], pa.string())
    arrays = all(isinstance(value, np.ndarray) and value.dtype.kind in "biuf" and value.size for value in values)
    if arrays and len({value.shape for value in values}) == 1:
        return from_array(np.stack(values))
    values = [value.tolist() if isinstance(value, np.ndarray) else value for value in values]
    if (array := _convert(values)) is not None:
        return array
    examples = {str(each.type): value for value in values[:16] if (each := _convert([value])) is not None}
    kinds = Counter(str(each.type) for value in values[:16] if (each := _convert([value])) is not None)
    usual = next((examples[kind] for kind, _ in kinds.most_common() if kind != "null"), None)
    odd = next((position for position, value in enumerate(values) if _convert([usual, value]) is None), 0)
    raise rows.error(odd, f"{name} is {repr(values[odd])[:60]}, which is not of the same type and shape throughout")


def _convert(values: list[Any]) -> pa.Array | None:
    try:
        return pa.array(values)
    except (pa.ArrowException, OverflowError, TypeError, UnicodeError):
        return None
