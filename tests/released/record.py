"""Writes the fixtures of a release, and records the values that the tests in this folder compare with.

`v1/` was written at commit 82dca5d. Never record it again: it is worth having only because that commit wrote it.

It was written by these commands, from the repository's root. `record_v2.py` wrote the fixtures of the next version.

    python -m tests.released.record runs     # real `raytrain train` and `raytrain sweep` commands, on a local Ray
    python -m tests.released.record values   # no Ray: values.json and interface.json

| In the folder | Is |
|---|---|
| `data/` | Synthetic sources |
| `.cache/` | Those sources, prepared |
| `interrupted/` | A run of each built-in task and a sweep, each stopped by SIGTERM |
| `finished/` | The same runs and sweep, after the release resumed them to their end |
| `job.yaml`, `sweep.yaml` | The sweep's files |
| `values.json` | Predictions, scores, reports, batches, the leaderboard and the cache's keys |
| `interface.json` | The public interface |

The runs are made under /tmp/raytrain-VERSION, since `config.yaml` holds absolute paths. `values` reads that folder
too, so delete it only afterwards. Logs name the machine, so they are left out. So are reports, plots and the finished
policy's last checkpoint, which are large. `record_runs.py` has the jobs.
"""

import json
import socket
import sys
import tempfile
from pathlib import Path

from tests.released import interface, release, support
from tests.released.record_runs import record_runs


def record_values():
    tasks = release.TASKS
    values = {"cache_keys": support.cache_keys(release.RECORDED_IN, tasks)}
    with tempfile.TemporaryDirectory() as scratch:
        copy = release.Copy(Path(scratch, "release"), values["cache_keys"])
        described = interface.describe(copy, interface.defined_names())
        described["stored keys"] = {task: interface.stored_keys(copy.root / "finished" / task) for task in tasks}
        values["predictions"] = {task: release.predictions(copy.root / "finished" / task, task) for task in tasks}
        values["batches"] = {task: release.batches(*copy.job(f"finished/{task}")) for task in tasks}
        values["reports"] = {run: release.report_facts(copy.root / run) for run in release.RUNS}
        values["scores"] = {task: release.scores(copy, task) for task in tasks}
        values["sweep"] = {"leaderboard": release.leaderboard(release.raytrain(*copy.sweep_arguments("finished")))}
    _write("values.json", values)
    _write("interface.json", described)


def _write(name, sections):
    """Writes each fact on a line of its own, so that the file can be searched."""
    blocks = []
    for section, facts in sections.items():
        lines = (f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in facts.items())
        blocks.append(f" {json.dumps(section)}: {{\n" + ",\n".join(lines) + "\n }")
    (release.FIXTURES / name).write_text("{\n" + ",\n".join(blocks) + "\n}\n")


def refuse_traces_of_this_machine():
    traces = [str(Path(__file__).parents[2]), sys.prefix, str(Path.home())]
    for path in release.FIXTURES.rglob("*"):
        if path.suffix in (".json", ".jsonl", ".yaml"):
            text = path.read_text()
            words = text.replace('"', " ").split()
            if any(trace in text for trace in traces) or socket.gethostname() in words:
                sys.exit(f"{path} names this machine. Leave it out, or record from a neutral folder.")


if __name__ == "__main__":
    if sys.argv[1:] == ["runs"]:
        record_runs(release.RECORDED_IN, release.FIXTURES)
    elif sys.argv[1:] == ["values"]:
        record_values()
    else:
        sys.exit(__doc__)
    refuse_traces_of_this_machine()
