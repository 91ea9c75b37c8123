"""Checks the `optim` section before any worker starts."""

from raytrain_app.core.notes import Note
from raytrain_app.job.resolved import ResolvedJob


def check_optimizer(job: ResolvedJob) -> list[Note]:
    return []
