"""Inspecting tables."""

import itertools

import numpy as np

from raytrain_app.data.formats import files, images
from raytrain_app.data.formats.parquet import dense, is_numeric
from raytrain_app.errors import JobError
from raytrain_app.inspection.findings import Findings
from raytrain_app.utils.storage import Location


def inspect_table(location: Location, findings: Findings) -> None:
    found = files.files_at(location)
    tables = found if location.is_file() else files.tables_among(found, location)
    if len(pictures := images.images_among(found)) > len(tables):
        for folder, group in itertools.groupby(pictures, lambda file: file.parent):
            findings.info(f"{folder}: {len(list(group)):,} images")
        return
    if not tables:
        raise JobError(f"{location} has no meta/info.json, tables or images. Give the folder that holds them.")
    count, kinds, bad = 0, dict[str, set[str]](), dict[str, list[int]]()
    for slab in itertools.chain.from_iterable(map(files.slabs_of, tables)):
        rows = slab(lambda name: True, None)
        for field in rows.table.schema:
            kind = str(field.type)
            if is_numeric(field.type):
                try:
                    values = dense(rows.table, field.name, rows.where, rows.numbers)
                except JobError as error:
                    kind = f"uneven ({str(error).removesuffix(' Repair or remove that row.')})"
                    kind = "" if any(each.startswith("uneven") for each in kinds.get(field.name, ())) else kind
                else:
                    kind = f"{values.dtype} {list(values.shape[1:])}"
                    finite = np.isfinite(values.astype(np.float64)).all(tuple(range(1, values.ndim)))
                    if not finite.all():
                        bad.setdefault(field.name, [0, count + int(finite.argmin())])[0] += int((~finite).sum())
            kinds.setdefault(field.name, set()).update(filter(None, [kind]))
        count += len(rows.table)
    findings.info(f"{location}: {count:,} rows in {len(tables):,} file{'s' * (len(tables) > 1)}")
    for name, own in kinds.items():
        findings.info(f"  {name}: {' or '.join(sorted(own))}")
    for name, (number, first) in bad.items():
        findings.warn(
            f"{name}: NaN or infinity in {number:,} rows, first in row {first}. Training drops and names them."
        )
