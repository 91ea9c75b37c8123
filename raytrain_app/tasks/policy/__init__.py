"""The `policy` task. Jobs may name these as `raytrain_app.tasks.policy:NAME`."""

from raytrain_app.tasks.policy.task import SCORES, PolicySettings, PolicyTask

__all__ = ["SCORES", "PolicySettings", "PolicyTask"]
