"""Writes a run's `report.html`, both for `raytrain report` and at the end of a run."""

from raytrain_app.errors import JobError
from raytrain_app.runfolder.mirror import LocalMirror, open_mirror
from raytrain_app.telemetry import progress, scores
from raytrain_app.telemetry.publisher import INCIDENTS_FILE, METRICS_FILE, SAMPLES_IMAGE_FILE
from raytrain_app.utils.storage import Location


def write_report(mirror: LocalMirror) -> Location:
    """Writes the report and returns its location. The mirror must already hold the metrics, incidents and progress."""
    # Rendering needs jinja2 and matplotlib, which the driver should not have to import before it starts a run.
    from raytrain_app.telemetry.report.page import REPORT_FILE, render

    mirror.download(["config.yaml", "summary.json", scores.FILE])
    html = render(mirror.local, mirror.folder.name)
    file = mirror.folder / REPORT_FILE
    file.write_bytes(html.encode(errors="replace"))
    return file


def report(path: str) -> Location:
    """Writes the report of the run at a path or a URI, and returns its location. The run may still be going."""
    folder = Location.of(path)
    try:
        if not (folder / "run.json").is_file():
            raise JobError(f"{folder} is not a run's folder. Give the one that holds run.json.")
        with open_mirror(folder) as mirror:
            mirror.download([METRICS_FILE, INCIDENTS_FILE, SAMPLES_IMAGE_FILE, progress.FILE])
            return write_report(mirror)
    except OSError as error:
        raise JobError(f"Cannot write the report in {folder}: {error}. Check your access to it.") from None
    except JobError:
        raise
    except (ValueError, KeyError, TypeError) as error:
        # The page is made from nothing but the folder's files.
        message = f"A file in {folder} is damaged, or not raytrain's ({type(error).__name__}: {error}). Restore it."
        raise JobError(message) from None
