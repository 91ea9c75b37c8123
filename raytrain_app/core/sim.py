"""The names and the statistics of closed-loop scores, which the engine, the driver and the report share."""

import math
import re

from raytrain_app.utils.storage import Location

SUCCESS_KEY = "sim/success"
SUCCESS_PREFIX = "sim_success/"
# This folder of a run has a file of scores for each step that has been scored.
SCORES_FOLDER = "sim"
# In a snapshot's meta.json, this lists the steps of the run's earlier snapshots.
EARLIER_STEPS_KEY = "earlier_snapshots"

# This also matches the folders in which a snapshot is staged.
_SNAPSHOT_NAME = re.compile(r"\.{1,2}sim-(\d+)(\..+)?")
_SCORES_NAME = re.compile(r"step-(\d+)\.json")
# The normal distribution has 95% of its mass within this many standard deviations.
_Z = 1.959963984540054


def is_success_key(metric: str) -> bool:
    return metric == SUCCESS_KEY or metric.startswith(SUCCESS_PREFIX)


def wilson_interval(successes: int, episodes: int) -> tuple[float, float]:
    """Returns the 95% confidence interval of a success rate. It has a width even at 0% and at 100%."""
    centre = successes + _Z**2 / 2
    half_width = _Z * math.sqrt(successes * (episodes - successes) / episodes + _Z**2 / 4)
    low = (centre - half_width) / (episodes + _Z**2) if successes else 0.0
    high = (centre + half_width) / (episodes + _Z**2) if successes < episodes else 1.0
    return low, high


def snapshot_name(step: int) -> str:
    """A snapshot is an export that waits in the run's folder to be scored."""
    return f".sim-{step:08d}"


def snapshot_folders(run: Location) -> list[tuple[int, Location]]:
    """Returns each snapshot's step and folder, and likewise for the leftovers of writing one."""
    return [(int(match[1]), child) for child in run.children() if (match := _SNAPSHOT_NAME.fullmatch(child.name))]


def scores_file(run: Location, step: int) -> Location:
    return run / SCORES_FOLDER / f"step-{step:08d}.json"


def scored_steps(run: Location) -> list[int]:
    matches = [_SCORES_NAME.fullmatch(child.name) for child in (run / SCORES_FOLDER).children()]
    return sorted(int(match[1]) for match in matches if match)
