"""Turns the captions of a `CaptionedTable` into token ids, which are then stored like any other column of numbers."""

from dataclasses import replace
from functools import lru_cache

import numpy as np

from raytrain_app.core.spec import CaptionedTable, Table
from raytrain_app.data.findings import Finding
from raytrain_app.data.formats.records import Rows, numpy_to_arrow
from raytrain_app.errors import JobError, format_list
from raytrain_app.integrations.caption_tokenizer import CaptionTokenizer


def encode_captions(rows: Rows, layout: Table) -> tuple[Rows, list[Finding]]:
    """Returns the rows with ids in place of their captions. Rows of any other layout are returned as they are."""
    if not isinstance(layout, CaptionedTable):
        return rows, []
    name = layout.caption_column
    captions = _read_captions(rows, name)
    tokenizer = _load_tokenizer(layout.pipeline, layout.revision, layout.tokenizer_fingerprint)
    ids, is_cut = tokenizer.encode(captions)
    table = rows.table.set_column(rows.table.column_names.index(name), name, numpy_to_arrow(ids))

    findings = []
    if len(positions := np.flatnonzero(is_cut)):
        text = f"The text encoder reads {tokenizer.length} tokens, and the rest of a longer caption is cut off."
        example = f"{rows.origin}, row {rows.row_names[positions[0]]}"
        findings.append(Finding(text, rows=len(positions), example=example))
    return replace(rows, table=table), findings


def _read_captions(rows: Rows, name: str) -> list[str]:
    if name not in rows.table.column_names:
        raise JobError(
            f"{rows.origin} has no column {name} with the captions. "
            f"Add it, or set task.caption_column to one of: {format_list(rows.all_column_names)}."
        )
    captions = rows.python_values(name)
    for position, caption in enumerate(captions):
        if not isinstance(caption, str):
            found = "missing" if caption is None else f"of type {type(caption).__name__}"
            raise rows.error(position, f"{name} is {found}, and must be one string, which may be empty")
        if caption.encode(errors="replace").decode() != caption:
            raise rows.error(position, f"{name} is not valid Unicode")
    return captions


@lru_cache(maxsize=1)
def _load_tokenizer(pipeline: str, revision: str | None, fingerprint: str) -> CaptionTokenizer:
    """The fingerprint is only part of the cache's key, so that a tokenizer that has changed is loaded again."""
    return CaptionTokenizer(pipeline, revision)
