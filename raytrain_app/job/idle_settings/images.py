"""Finds the keys about resizing and augmentation that have no effect on a job's data."""

from collections.abc import Iterator

from raytrain_app.config.data import Data
from raytrain_app.core.spec import DataSpec, Table
from raytrain_app.data.stored_images import stored_images
from raytrain_app.data.table_rows import is_coloured
from raytrain_app.errors import format_list
from raytrain_app.job.idle_settings.keys import no_effect
from raytrain_app.job.resolved import ResolvedJob


def image_warnings(job: ResolvedJob) -> Iterator[str]:
    data = job.stored_config.data
    spec = job.mixture.spec
    if any(source.cameras for source in job.mixture.sources):
        yield from _camera_warnings(data)
    elif spec.pixel_columns:
        yield from _table_warnings(data, spec, job.mixture.layout)
        trained = [source for source, weight in zip(job.mixture.sources, job.weights, strict=True) if weight]
        if data.augment.is_active and (names := [each.name for each in trained if not stored_images(each.store)]):
            yield f"data.augment has no effect on {format_list(names)}, because arrays are left as they are."
    else:
        reason = "no source has `cameras`" if spec.robots else "no source has images, and arrays are left as they are"
        yield from no_effect(data, "data", ["image_size", "resize", "augment"], reason)


def _camera_warnings(data: Data) -> Iterator[str]:
    yield from no_effect(data, "data", ["image_size"], "task.image_size sets the size of a camera's frames")
    reason = "a mirrored frame would contradict the robot's state and actions, which are not mirrored"
    yield from no_effect(data.augment, "data.augment", ["flip"], reason)


def _table_warnings(data: Data, spec: DataSpec, layout: Table) -> Iterator[str]:
    if data.image_size is None:
        yield from no_effect(data, "data", ["resize"], "data.image_size is not set")
    if not any(is_coloured(name, layout) for name in spec.picture_columns):
        reason = "it changes only the pictures that the model is given, and not those that it must produce"
        yield from no_effect(data.augment, "data.augment", ["colour"], reason)
