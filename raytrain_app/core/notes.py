"""What the user must be told before training, although the job can go on."""

from collections.abc import Iterable
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Note:
    """A doubt about the job, or a correction. Each is shown as a warning.

    A doubt names its cause and the key that settles it. A correction says how this release treats the job differently
    from the release of format version 1. It is shown only when a run of that release resumes.
    """

    text: str
    is_correction: bool = False
    # A correction may change these keys of the run's identity or of its settings, and the run still resumes.
    changed_keys: tuple[str, ...] = ()

    def about(self, subject: str) -> "Note":
        """Returns the note with its subject, such as a source's name, in front."""
        return replace(self, text=f"{subject}: {self.text}")


def correction(text: str, *changed_keys: str) -> Note:
    return Note(text, is_correction=True, changed_keys=changed_keys)


def warnings_of(notes: Iterable[Note], with_corrections: bool = False) -> list[str]:
    """Returns the distinct lines to show."""
    lines = []
    for note in notes:
        if not note.is_correction:
            lines.append(note.text)
        elif with_corrections:
            lines.append(f"Changed since this run began: {note.text}")
    return list(dict.fromkeys(lines))
