"""Writing a run's `report.html`, wherever its folder is."""

from raytrain_app.errors import JobError
from raytrain_app.runfolder.mirror import LocalMirror, open_mirror
from raytrain_app.telemetry import progress, scores
from raytrain_app.telemetry.publisher import INCIDENTS, METRICS, PICTURE
from raytrain_app.utils.storage import Location


def write_report(mirror: LocalMirror) -> Location:
    """The mirror must already have the files that grow."""
    from raytrain_app.telemetry.report.page import REPORT, render

    mirror.download(["config.yaml", "summary.json", scores.FILE])
    (mirror.folder / REPORT).write_bytes(render(mirror.local, mirror.folder.name).encode(errors="replace"))
    return mirror.folder / REPORT


def report(path: str) -> Location:
    folder = Location.of(path)
    try:
        if not (folder / "run.json").is_file():
            raise JobError(f"{folder} is not a run's folder. Give the one that holds run.json.")
        with open_mirror(folder) as mirror:
            mirror.download([METRICS, INCIDENTS, PICTURE, progress.FILE])
            return write_report(mirror)
    except OSError as error:
        raise JobError(f"Cannot write the report in {folder}: {error}. Check your access to it.") from None
