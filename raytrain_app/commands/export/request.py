"""What each library's writer is given."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from raytrain_app.inference import Trained


@dataclass(frozen=True)
class Request:
    """A writer may change the model, fills `folder`, and returns the lines that open it."""

    trained: Trained
    # This is an empty folder on the local disk.
    folder: Path
    # This is where the user will find the folder.
    shown_as: str
    # This is true if the model has an adapter, and that alone is to be written.
    as_adapter: bool
    warn: Callable[[str], None]
    # This is the robot that a policy is written for.
    embodiment: str | None = None
    # These are the weights that the user chose, if any.
    weights: str | None = None
