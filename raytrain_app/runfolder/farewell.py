"""What a driver leaves on its own machine, so that the next one can tell an outage from a crash.

Both leave a run without a summary. The note is in the user's cache folder, and is deleted when the summary is stored.
A summary that could not be stored is kept beside it until then.
"""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path

from raytrain_app.utils.storage import Location

# The note has this size from the start, and is rewritten in place, because the disk may be full by the end.
_NOTE_BYTES = 4096
_MAX_ERROR_LENGTH = 600


class FarewellNote:
    """`driver_id` is in `run.json` too. A note with another id is out of date, since the run has gone on elsewhere."""

    def __init__(self, folder: Location) -> None:
        cache_home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        name = hashlib.sha256(str(folder).encode()).hexdigest()[:32]
        self._path = Path(cache_home, "raytrain", "drivers", f"{name}.json")
        self._summary_path = self._path.with_name(f"{name}-summary.json")

    def read(self, driver_id: str | None) -> str | None:
        """Returns why that driver gave up, an empty string if it did not, and None if it left no note here."""
        with suppress(OSError, ValueError, KeyError, TypeError):
            note = json.loads(self._path.read_bytes())
            if note["driver"] == driver_id:
                return str(note["error"])
        return None

    def write(self, driver_id: str, error: str = "") -> None:
        text = json.dumps({"driver": driver_id, "error": error[:_MAX_ERROR_LENGTH]})
        with suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.touch()
            with self._path.open("r+b") as file:
                file.write(text.encode().ljust(_NOTE_BYTES))

    def keep_summary(self, content: bytes) -> Path | None:
        """Returns where the summary is, or None if this disk fails too."""
        try:
            Location.of(self._summary_path).write_bytes(content)
        except OSError:
            return None
        return self._summary_path

    def delete(self) -> None:
        for path in (self._path, self._summary_path):
            with suppress(OSError):
                path.unlink()
