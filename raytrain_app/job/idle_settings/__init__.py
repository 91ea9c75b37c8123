"""Warns of the job's settings that have no effect, or another effect than their names suggest.

A setting is named only if its value is not the default, and only if the warning is true on any hardware. A stored
config.yaml, which has every default filled in, therefore gets the same warnings as the job that it came from.

`sources` and `images` look at `data`, `model_args` at `task.model_args`, and `training` at the other sections. Each
task looks at its own keys, in `Task.job_notes`.
"""

from raytrain_app.core.notes import Note
from raytrain_app.job.idle_settings.images import image_warnings
from raytrain_app.job.idle_settings.model_args import model_args_warnings
from raytrain_app.job.idle_settings.sources import source_warnings
from raytrain_app.job.idle_settings.training import training_warnings
from raytrain_app.job.resolved import ResolvedJob


def idle_setting_notes(job: ResolvedJob, default_validate_every: int | None) -> list[Note]:
    """`default_validate_every` is the interval that the job would have been given if it had set none."""
    warnings = [
        *model_args_warnings(job.config.task),
        *source_warnings(job),
        *image_warnings(job),
        *training_warnings(job, default_validate_every),
    ]
    return [Note(warning) for warning in warnings]
