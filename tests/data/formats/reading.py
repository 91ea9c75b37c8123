"""Reads every row of a job's sources as a task gets them."""

from typing import NamedTuple

import numpy as np

from raytrain_app.config import live
from raytrain_app.config.jobfile import read_job
from raytrain_app.core.batch import Batch
from raytrain_app.job.resolver import resolve
from tests.data.support import training_samples, validation_samples

CLASSIFY = {"use": "supervised", "loss": "cross_entropy"}
REGRESS = {"use": "supervised"}
DIFFUSE = {"use": "diffusion"}


class Read(NamedTuple):
    resolved: object
    # These have the training rows and the held-out rows of all sources, each in its source's order.
    inputs: dict
    held_out: dict

    @property
    def warnings(self):
        return self.resolved.warnings

    @property
    def class_names(self):
        return self.resolved.mixture.spec.class_names


def job_for(tmp_path, sources, task=REGRESS, **overrides):
    """Each source is a path, or a dict of keys."""
    entries = [source if isinstance(source, dict) else {"path": source} for source in sources]
    job = {
        "run": {"storage": str(tmp_path / "runs")},
        "task": task,
        "data": {"sources": [entry | {"path": str(entry["path"])} for entry in entries], "validation": 0},
        "train": {"epochs": 1, "batch_size": 1},
    }
    return read_job(job, {key.replace("__", "."): value for key, value in overrides.items()})


def read_all(tmp_path, *sources, task=REGRESS, datasets=None, **overrides):
    """`datasets` are Python objects by the names that the sources use, such as `live:rows`."""
    with live.registered(datasets or {}):
        resolved = resolve(job_for(tmp_path, sources, task, **overrides))
        has_held_out = any(len(source.validation) for source in resolved.mixture.sources)
        held_out = in_order(validation_samples(resolved)) if has_held_out else {}
        return Read(resolved, in_order(training_samples(resolved)), held_out)


def in_order(batch: Batch):
    return batch.take(np.lexsort((batch.tags["index"], batch.tags["source"]))).inputs


def warning_with(reading, text):
    (warning,) = [warning for warning in reading.warnings if text in warning]
    return warning
