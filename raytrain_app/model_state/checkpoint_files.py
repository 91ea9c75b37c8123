"""The two files of a checkpoint. The manifest holds the JSON values, and the checksums of both files."""

import hashlib
import json
from typing import Any, NamedTuple

from raytrain_app.errors import JobError
from raytrain_app.utils.storage import Location

# A checkpoint is written with the lowest version whose release reads it rightly.
FORMAT_VERSION = 2
FOLDER = "checkpoints"
TENSORS_FILE = "state.safetensors"
MANIFEST_FILE = "state.json"


class DamagedCheckpoint(Exception):
    """A checkpoint's files are missing, cut short or altered."""


class Manifest(NamedTuple):
    tensors_sha256: str
    values: dict[str, Any]

    def to_bytes(self, format_version: int) -> bytes:
        body = self._asdict()
        return json.dumps({"format_version": format_version, "sha256": _json_sha256(body), "body": body}).encode()


def read_manifest(folder: Location) -> Manifest:
    """Reads and verifies a manifest. Storage that cannot be reached raises OSError, and not DamagedCheckpoint."""
    try:
        manifest = json.loads((folder / MANIFEST_FILE).read_bytes())
        if manifest["format_version"] > FORMAT_VERSION:
            raise JobError(f"{folder} has checkpoint format {manifest['format_version']}. Upgrade raytrain to read it.")
        if manifest["sha256"] != _json_sha256(manifest["body"]):
            raise DamagedCheckpoint("a checksum does not match")
        return Manifest(**manifest["body"])
    except JobError:
        # A JobError is a ValueError, which the next clause would take for damage.
        raise
    except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
        raise DamagedCheckpoint(f"a file is missing or unreadable: {error}") from error


def _json_sha256(body: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(body).encode()).hexdigest()
