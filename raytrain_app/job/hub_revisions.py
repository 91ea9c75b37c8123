"""Gives each source on the Hugging Face Hub a commit. The run's config.yaml records it, and a resumed run keeps it."""

from contextlib import suppress
from functools import cache

from raytrain_app.config.jobfile import read_job
from raytrain_app.config.schema import Job, replace_keys
from raytrain_app.core.notes import Note
from raytrain_app.errors import JobError
from raytrain_app.integrations.hub_files import HUB_SCHEME, HubPath, current_commit
from raytrain_app.utils.storage import Location


def with_pinned_sources(job: Job, notes: list[Note]) -> Job:
    """Returns the job with a commit in place of each branch or tag. `notes` gets one for each that has moved since."""
    if not any(_hub_path(source.path) for source in job.data.sources):
        return job
    stored_paths = dict(enumerate(_stored_paths(job)))
    # Two sources of one repository get the same commit, even if it changes at this moment.
    commit_of = cache(current_commit)
    sources = list(job.data.sources)
    for position, source in enumerate(sources):
        path = _hub_path(source.path)
        if path is None or path.is_pinned:
            continue
        repository = path._replace(path="")
        stored = _hub_path(stored_paths.get(position, ""))
        if stored is not None and stored.is_pinned and stored.repository == path.repository:
            commit = stored.revision
            with suppress(JobError, OSError):
                if commit_of(repository) != commit:
                    notes.append(_moved_note(source.path, str(commit)))
        else:
            try:
                commit = commit_of(repository)
            except (JobError, OSError) as error:
                raise JobError(f"data.sources.{position}: {error}") from None
        sources[position] = replace_keys(source, {"path": f"{HUB_SCHEME}{path._replace(revision=commit)}"})
    return replace_keys(job, {"data.sources": sources})


def _hub_path(text: str) -> HubPath | None:
    return HubPath.parse(text.removeprefix(HUB_SCHEME)) if text.startswith(HUB_SCHEME) else None


def _stored_paths(job: Job) -> list[str]:
    """Returns the sources' paths in the run that the job resumes. A fault in its folder is reported later."""
    if job.run.name:
        config = Location.of(job.run.storage) / job.run.name / "config.yaml"
        with suppress(JobError, OSError):
            return [source.path for source in read_job(str(config)).data.sources] if config.is_file() else []
    return []


def _moved_note(path: str, commit: str) -> Note:
    return Note(
        f"{path} is no longer at commit {commit[:12]}, on which this run began and goes on. "
        "To train on the newer data, use a new run.name."
    )
