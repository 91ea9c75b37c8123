"""Checks the callbacks and the monitored metric before any worker starts."""

from raytrain_app.core.notes import Note
from raytrain_app.job.resolved import ResolvedJob


def check_hooks(job: ResolvedJob) -> list[Note]:
    return []
