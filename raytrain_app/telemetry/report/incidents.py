"""The report's account of a run's incidents, in words that need no look-up."""

from typing import Any

from raytrain_app.redaction import redact
from raytrain_app.telemetry.console import as_one_line
from raytrain_app.telemetry.report.history import History

_MAX_DROPPED_SAMPLES_LISTED = 10

_MEANINGS_BY_KIND = {
    "unreadable": "A sample could not be read, or its transform raised an error.",
    "nonfinite_input": "A sample held NaN or infinity.",
    "nonfinite_loss": "A loss or a buffer was not finite.",
    "nonfinite_grad": "A gradient was not finite.",
    "oom": "A pass ran out of memory.",
    "spike": "The gradient norm was far above the recent ones.",
    "outlier": "A sample's values would have wrecked the model's running statistics.",
    "crash": "A sample ended the process that ran it.",
    "diverged": "The model blew up.",
    "storage": "The storage could not be reached, or was full.",
    "worker_lost": "A worker died or hung.",
}


def incident_section(history: History) -> dict[str, Any]:
    """Returns the counts of incidents, the samples that were dropped most often, and what befell the whole run."""
    drop_counts = history.drop_counts.most_common(_MAX_DROPPED_SAMPLES_LISTED)
    return {
        "incident_counts": history.incident_counts.most_common(),
        "incident_meanings": _MEANINGS_BY_KIND,
        "drop_counts": drop_counts,
        "read_errors": {sample: as_one_line(redact(history.read_errors.get(sample, ""))) for sample, _ in drop_counts},
        "run_incidents": [
            incident | {"detail": as_one_line(redact(incident.get("detail", "")))} for incident in history.run_incidents
        ],
        "run_incident_count": history.run_incident_count,
    }
