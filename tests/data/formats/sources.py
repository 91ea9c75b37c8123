"""Resolves a job on one source, to see what is read from it and what is said about it."""

from typing import NamedTuple

from raytrain_app.config import live
from raytrain_app.config.jobfile import read_job
from raytrain_app.job.resolver import resolve


class Reading(NamedTuple):
    arrays: dict
    warnings: list
    corrections: list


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
    return Reading(resolved.mixture.sources[0].store.arrays, resolved.warnings, corrections)


def assert_warns_once(reading, text):
    assert len(reading.warnings) == 1, reading.warnings
    assert text in reading.warnings[0]
