"""Resolves a job on one source, to see what is read from it and what is said about it."""

from typing import NamedTuple

import numpy as np

from raytrain_app.config import live
from raytrain_app.config.jobfile import read_job
from raytrain_app.data.source import RowRequest
from raytrain_app.job.resolver import resolve


class Reading(NamedTuple):
    arrays: dict
    warnings: list
    corrections: list
    # This says why rows could not be read, by their number.
    errors: dict


def source_job(tmp_path, path, task="diffusion", **settings):
    return {
        "run": {"storage": str(tmp_path / "runs"), "name": "run"},
        "task": {"use": task, **settings},
        "data": {"sources": [{"path": str(path)}]},
        "train": {"steps": 2, "batch_size": 4},
    }


def read(tmp_path, source, task="diffusion", **settings):
    """`source` is a path or a Python dataset."""
    is_path = isinstance(source, str) or hasattr(source, "parent")
    with live.registered({} if is_path else {"live:mine": source}):
        resolved = resolve(read_job(source_job(tmp_path, source if is_path else "live:mine", task, **settings)))
    corrections = [note.text for note in resolved.notes if note.is_correction]
    arrays = resolved.mixture.sources[0].store.arrays
    if not resolved.mixture.spec.pixel_columns:
        return Reading(arrays, resolved.warnings, corrections, errors={})
    batch = all_rows(resolved)
    errors = {row: str(text) for row, text in enumerate(batch.tags.get("error", ())) if text}
    return Reading(arrays | batch.inputs, resolved.warnings, corrections, errors)


def all_rows(resolved):
    """Returns the rows of the first source in their own order, as validation would read them."""
    source = resolved.mixture.sources[0]
    rows = np.arange(source.store.rows)
    request = RowRequest(source, rows, noise_keys=rows, read_keys=rows, is_validation=True)
    return resolved.mixture.handler.collate(request, resolved.mixture.spec)


def assert_warns_once(reading, text):
    assert len(reading.warnings) == 1, reading.warnings
    assert text in reading.warnings[0]
