"""Finds the keys under `data` that have no effect, and validation data that is also trained on."""

import os
from collections.abc import Iterator
from typing import NamedTuple

from raytrain_app import demo
from raytrain_app.config.data import Source
from raytrain_app.config.references import import_object, is_reference
from raytrain_app.core.spec import Table
from raytrain_app.data.formats.objects import is_dataset
from raytrain_app.data.layouts.handler import IdleKeys
from raytrain_app.data.plan import TrainingPlan
from raytrain_app.data.source import PreparedSource
from raytrain_app.errors import format_list
from raytrain_app.job.idle_settings.keys import is_changed, no_effect
from raytrain_app.job.resolved import ResolvedJob


class _Entry(NamedTuple):
    """One entry of `data.sources`. In `settings`, a weight that the user left out is still null."""

    key: str
    settings: Source
    prepared: PreparedSource


def source_warnings(job: ResolvedJob) -> Iterator[str]:
    entries = []
    for position, settings in enumerate(job.stored_config.data.sources):
        entries.append(_Entry(f"data.sources.{position}", settings, job.mixture.sources[position]))
    training = [entry for entry in entries if entry.settings.split == "train"]
    validation = [entry for entry in entries if entry.settings.split == "validation"]

    for entry in entries:
        yield from _reading_warnings(entry, job.mixture.handler.idle_source_keys(entry.prepared))
    if not isinstance(job.mixture.layout, Table):
        yield from no_effect(job.stored_config.data, "data", ["class_names"], "the task reads no column of classes")
    yield from _shard_warnings(job, entries)
    yield from _weight_warnings(training, validation)
    yield from _undrawn_source_warnings(job, entries)
    yield from _fraction_warnings(job, training, validation)
    trained = [entry for entry in training if entry.settings.weight != 0]
    for entry in validation:
        yield from _leak_warnings(entry, trained)


def _reading_warnings(entry: _Entry, idle: IdleKeys) -> Iterator[str]:
    """These are about the keys that belong to another kind of source."""
    key, settings, prepared = entry
    yield from no_effect(settings, key, idle.keys, idle.reason)
    if settings.args and not _names_function(settings.path):
        yield from no_effect(settings, key, ["args"], "its `path` does not name a function that returns a dataset")

    # Without a value from the user, the embodiment is the source's name or a part of its path.
    is_own_choice = prepared.embodiment != prepared.name and prepared.embodiment not in settings.path
    if is_own_choice and prepared.embodiment not in prepared.labels("embodiment"):
        yield from no_effect(settings, key, ["embodiment"], f"every row of {prepared.name} names its own embodiment")


def _names_function(path: str) -> bool:
    if path.startswith(demo.PREFIX) or not is_reference(path) or os.path.exists(path):
        return False
    target = import_object(path, "data.sources")
    return callable(target) and not is_dataset(target)


def _shard_warnings(job: ResolvedJob, entries: list[_Entry]) -> Iterator[str]:
    data = job.stored_config.data
    reason = "which takes `cache: false` on tables or on a robot's cameras"
    if not job.mixture.shuffles:
        yield from no_effect(data, "data", ["local_cache_gb"], f"no source is read in shards, {reason}")
    has_validation_source = any(entry.settings.split == "validation" for entry in entries)
    for key, settings, prepared in entries:
        if prepared.shuffle is None:
            yield from no_effect(settings, key, ["shuffle_shards"], f"{prepared.name} is not read in shards, {reason}")
            continue
        share = len(prepared.validation) / (len(prepared.training) + len(prepared.validation))
        if is_changed(data, "validation") and not has_validation_source and share < data.validation / 2:
            yield (
                f"data.validation holds out only {share:.2%} of {prepared.name}, because it takes rows from few "
                "shards. For more, add a source with `split: validation`."
            )


def _weight_warnings(training: list[_Entry], validation: list[_Entry]) -> Iterator[str]:
    # One weight on any source gives the weight 1 to all those that have none.
    evens_out_others = len(training) > 1 and all(entry.settings.weight is None for entry in training)
    for key, settings, prepared in validation:
        if settings.weight is not None and evens_out_others:
            yield (
                f"{key}.weight does not weigh {prepared.name}, which is a validation source. It makes all training "
                "sources equally frequent, whatever their sizes. Remove it, or give those their own weights."
            )
        elif settings.weight:
            reason = f"{prepared.name} is a validation source, whose rows are each scored once"
            yield from no_effect(settings, key, ["weight"], reason)

    if len(training) == 1 and training[0].settings.weight != 1:
        key, settings, prepared = training[0]
        yield from no_effect(settings, key, ["weight"], f"{prepared.name} is the only training source")


def _undrawn_source_warnings(job: ResolvedJob, entries: list[_Entry]) -> Iterator[str]:
    if all(entry.settings.weight is None for entry in entries):
        return
    train = job.config.train
    sizes = [len(entry.prepared.training) for entry in entries]
    plan = TrainingPlan(sizes, job.weights, train.batch_size, job.config.run.seed)
    for entry, weight, samples in zip(entries, job.weights, plan.samples_by_source(train.steps), strict=True):
        if weight and not samples:
            yield (
                f"{entry.prepared.name} is never trained on: with {entry.key}.weight at {weight:g} of "
                f"{sum(job.weights):g}, it supplies none of the run's {train.steps * train.batch_size:,} samples."
            )


def _fraction_warnings(job: ResolvedJob, training: list[_Entry], validation: list[_Entry]) -> Iterator[str]:
    data = job.stored_config.data
    if not data.validation or not is_changed(data, "validation"):
        return
    if validation:
        reason = f"nothing is held out of the other sources when {validation[0].prepared.name} has `split: validation`"
        yield from no_effect(data, "data", ["validation"], reason)
        return
    unsplit_names = [entry.prepared.name for entry in training if not len(entry.prepared.validation)]
    if unsplit_names:
        yield (
            f"data.validation holds out nothing of {format_list(unsplit_names)}, "
            "because a single episode or row cannot be split. Add a source with `split: validation`."
        )


def _leak_warnings(held_out: _Entry, trained: list[_Entry]) -> Iterator[str]:
    for entry in trained:
        shared_data = _describe_shared_data(held_out, entry)
        if shared_data:
            yield (
                f"The validation source {held_out.prepared.name} has {shared_data} as {entry.prepared.name}, which is "
                f"trained on, so val/loss cannot show overfitting. Give {held_out.key} other data, "
                "or remove it and use data.validation."
            )
            return


def _describe_shared_data(first: _Entry, second: _Entry) -> str:
    """Returns words for what the two sources have in common, or an empty string."""
    # A store's folder is named after the checksum of its rows.
    if first.prepared.store.location.name == second.prepared.store.location.name:
        return "the same rows"
    is_robot_data = "#episode" in first.prepared.store.columns
    if not is_robot_data or first.settings.path != second.settings.path:
        return ""
    # A source without `episodes` has them all, and so it has all those of the other source.
    selections = [set(entry.settings.episodes) for entry in (first, second) if entry.settings.episodes]
    if not selections:
        return "the same episodes"
    shared_episodes = sorted(set.intersection(*selections))
    return f"the same episodes ({format_list(shared_episodes, max_items=5)})" if shared_episodes else ""
