"""A checkpoint's manifest, which holds its JSON values, and the checksums of itself and of the tensors' files.

Up to format version 2, the tensors are in one file. In version 3, they are in the files of `part_files.py`.
"""

import hashlib
import json
from typing import Any, NamedTuple

from raytrain_app.errors import JobError
from raytrain_app.model_state.part_files import PartFile
from raytrain_app.utils.storage import Location

# A checkpoint is written with the lowest version whose release reads it rightly.
FORMAT_VERSION = 3
FOLDER = "checkpoints"
TENSORS_FILE = "state.safetensors"
MANIFEST_FILE = "state.json"


class DamagedCheckpoint(Exception):
    """A checkpoint's files are missing, cut short or altered."""


class Manifest(NamedTuple):
    values: dict[str, Any]
    # A manifest has one of these two.
    tensors_sha256: str | None = None
    parts: dict[str, PartFile] | None = None

    def to_bytes(self, format_version: int) -> bytes:
        """`format_version` is the lowest that the values allow."""
        if self.parts is None:
            body: dict[str, Any] = {"tensors_sha256": self.tensors_sha256, "values": self.values}
        else:
            body = {"parts": {name: file._asdict() for name, file in self.parts.items()}, "values": self.values}
            format_version = FORMAT_VERSION
        return json.dumps({"format_version": format_version, "sha256": _json_sha256(body), "body": body}).encode()


def read_manifest(folder: Location) -> Manifest:
    """Reads and verifies a manifest. Storage that cannot be reached raises OSError, and not DamagedCheckpoint."""
    try:
        manifest = json.loads((folder / MANIFEST_FILE).read_bytes())
        if manifest["format_version"] > FORMAT_VERSION:
            raise JobError(f"{folder} has checkpoint format {manifest['format_version']}. Upgrade raytrain to read it.")
        if manifest["sha256"] != _json_sha256(manifest["body"]):
            raise DamagedCheckpoint("a checksum does not match")
        body = manifest["body"]
        if "parts" not in body:
            return Manifest(body["values"], tensors_sha256=body["tensors_sha256"])
        return Manifest(body["values"], parts={name: PartFile(**file) for name, file in body["parts"].items()})
    except JobError:
        # A JobError is a ValueError, which the next clause would take for damage.
        raise
    except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
        raise DamagedCheckpoint(f"a file is missing or unreadable: {error}") from error


def _json_sha256(body: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(body).encode()).hexdigest()
