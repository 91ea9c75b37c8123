"""What checkpoints and exports say about the base. The fields' names are stored."""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from raytrain_app.errors import JobError

_SHORT_REVISION_LENGTH = 12


@dataclass(frozen=True)
class Source:
    """A Hub repository, a model's folder or a file of weights."""

    # This is a Hub name or an absolute path.
    name: str
    # This is the commit of a Hub repository.
    revision: str | None
    subfolder: str
    # This is the name or path as the job or its factory wrote it.
    given: str
    # This is the checksum of the model's config.json, if it has one.
    config: str | None

    @property
    def is_local(self) -> bool:
        return os.path.isabs(self.name)

    def __str__(self) -> str:
        return f"{self.name} at revision {self.revision[:_SHORT_REVISION_LENGTH]}" if self.revision else self.name


@dataclass(frozen=True)
class BaseRecord:
    # The source that gives the most values comes first.
    sources: list[Source]
    # This has the checksum of each tensor of the base, by its name in the model with its adapters.
    tensors: dict[str, str]
    # For each of those that has no lasting source, this names its file in the run's `base/`.
    stored: dict[str, str]

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> "BaseRecord":
        try:
            record = cls([Source(**source) for source in values["sources"]], values["tensors"], values["stored"])
            is_whole = record.checksum == values["checksum"] and record.stored.keys() <= record.tensors.keys()
        except (KeyError, TypeError, AttributeError):
            is_whole = False
        if not is_whole:
            raise JobError("The record of this run's base is damaged. Copy the folder again.")
        return record

    def to_json(self) -> dict[str, Any]:
        return {
            "name": self.sources[0].name if self.sources else None,
            "revision": self.sources[0].revision if self.sources else None,
            "checksum": self.checksum,
            **asdict(self),
        }

    @property
    def checksum(self) -> str:
        return hashlib.sha256(json.dumps(self.tensors, sort_keys=True).encode()).hexdigest()

    @property
    def sourced_names(self) -> list[str]:
        return [name for name in self.tensors if name not in self.stored]

    @property
    def revisions(self) -> dict[str, str]:
        """The commit of each Hub repository. One that was loaded at several commits is left to the job."""
        commits: dict[str, set[str]] = {}
        for source in self.sources:
            if source.revision:
                commits.setdefault(source.name, set()).add(source.revision)
        return {name: each.pop() for name, each in commits.items() if len(each) == 1}

    def found_among(self, seen: Sequence[Source]) -> "BaseRecord":
        """Returns the record with each source that has moved replaced by the one that has been loaded in its place."""
        names = {source.name for source in self.sources}
        newcomers = [source for source in seen if source.name not in names]
        sources = []
        for source in self.sources:
            same = [each for each in seen if (each.name, each.subfolder) == (source.name, source.subfolder)]
            alike = [each for each in newcomers if each.config == source.config]
            sources.append(next(iter(same or alike), source))
        return replace(self, sources=sources)

    def describe_sources(self) -> str:
        return " and ".join(dict.fromkeys(map(str, self.sources)))
