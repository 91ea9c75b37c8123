"""`raytrain inspect`: what a dataset holds, what is wrong with it, and how to name it in a job."""

import yaml

from raytrain_app import demo
from raytrain_app.data.formats.files import is_pattern
from raytrain_app.demo.dataset import demo_dataset
from raytrain_app.errors import JobError
from raytrain_app.inspection.findings import Findings
from raytrain_app.inspection.robot import inspect_robot
from raytrain_app.inspection.table import inspect_table
from raytrain_app.telemetry.console import Console
from raytrain_app.utils.storage import Location


def inspect(path: str, console: Console) -> None:
    """Faults are findings, not errors. Only what cannot be opened at all raises."""
    findings = Findings(console.info, console.warn, {"path": path})
    try:
        location = demo_dataset(path, Location.of("runs/.cache")) if path.startswith(demo.PREFIX) else Location.of(path)
        if not location.exists() and not is_pattern(location):
            raise JobError(f"{location} does not exist. Give a LeRobot folder, or a table's file or folder.")
        is_robot = not location.is_file() and (location / "meta").exists()
        (inspect_robot if is_robot else inspect_table)(location, findings)
    except OSError as error:
        raise JobError(f"Cannot read {path}: {error}. Check your access to it.") from None
    console.info("\nFor data.sources:", "bold")
    console.info("- " + yaml.safe_dump(findings.entry, default_flow_style=True, sort_keys=False, width=2**30).strip())
