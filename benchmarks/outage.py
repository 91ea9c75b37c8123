"""Whether a run on S3 loses anything to an outage. It is compared with the same job on a disk.

The run meets three outages: the long one while it trains, a short one at its last steps, and a short one when it writes
its summary. Its steps are slowed so that half of them fall in the long one.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import torch

from tests.support import datasets, toys
from tests.support.jobs import exported, lines, steady_metrics
from tests.support.s3 import Bucket

STEPS = 400
FIRST_OUTAGE_STEP = 60
LAST_OUTAGE_STEP = STEPS - 30
SHORT_OUTAGE_S = 12.0
# Outside the long outage, a step takes this long, so that the outages can be started at the right steps.
SHORT_STEP_S = 0.02
PATIENCE_S = 300.0
PACE_VARIABLE = "OUTAGE_BENCHMARK_FOLDER"


def paced_model() -> toys.TableNet:
    """Returns a model that notes the time of each training step, and then sleeps for as long as a file says."""
    model = toys.TableNet(dropout=0.1)

    def pace(module: torch.nn.Module, _: Any) -> None:
        folder = os.environ.get(PACE_VARIABLE)
        if folder and module.training:
            with Path(folder, f"steps-{os.getpid()}").open("a") as file:
                file.write(f"{time.time():.3f}\n")
            time.sleep(float(Path(folder, "pace").read_text() or 0))

    model.register_forward_pre_hook(pace)
    return model


def write_job(folder: Path) -> Path:
    table = datasets.table(folder / "table.parquet", rows=2000, codes={5: toys.NAN_GRAD, 50: toys.NAN_INPUT})
    job = {
        "run": {"name": "run"},
        "task": {"use": "supervised", "model": "benchmarks.outage:paced_model"},
        "data": {"sources": [{"path": str(table)}]},
        "train": {"steps": STEPS, "batch_size": 16, "log_every": 5, "validate_every": 20},
        "checkpoint": {"every": 20},
        "scaling": {"workers": 2, "gpu": False},
        "wandb": {"mode": "offline"},
    }
    (folder / "job.yaml").write_text(json.dumps(job))
    return folder / "job.yaml"


def train_command(job: Path, storage: str) -> list[str]:
    return [sys.executable, "-m", "raytrain_app", "train", str(job), f"run.storage={storage}"]


def step_times(folder: Path) -> list[float]:
    """Returns the times of the steps of the worker that has taken the most."""
    workers = [[float(line) for line in file.read_text().split()] for file in folder.glob("steps-*")]
    return max(workers, key=len, default=[])


def fail_from_first_summary() -> Callable[[dict[str, Any]], int | None]:
    """Returns a `Bucket.fail_with` that fails every request for a while, from the first upload of summary.json."""
    started_at: list[float] = []

    def fail_with(request: dict[str, Any]) -> int | None:
        if request["REQUEST_METHOD"] in ("PUT", "POST") and request["PATH_INFO"].endswith("/summary.json"):
            started_at.append(time.monotonic())
        return 503 if started_at and time.monotonic() - started_at[0] < SHORT_OUTAGE_S else None

    return fail_with


def train_through_outages(job: Path, bucket: Bucket, seconds: float, mode: str) -> None:
    folder = job.parent
    pace = folder / "pace"
    pace.write_text(str(SHORT_STEP_S))
    bucket.fail_with = fail_from_first_summary()
    process = subprocess.Popen(train_command(job, bucket("runs")), env=os.environ | {PACE_VARIABLE: str(folder)})

    def wait_for_step(step: int) -> None:
        deadline = time.monotonic() + PATIENCE_S
        while len(step_times(folder)) < step:
            if process.poll() is not None or time.monotonic() > deadline:
                sys.exit(f"The run did not reach step {step}.")
            time.sleep(0.05)

    def cut_off(seconds: float) -> None:
        bucket.proxy.switch(mode)
        time.sleep(seconds)
        bucket.proxy.switch("up")

    try:
        wait_for_step(FIRST_OUTAGE_STEP)
        step_s = seconds / (STEPS / 2)
        pace.write_text(str(step_s))
        began_at = time.time()
        cut_off(seconds)
        pace.write_text(str(SHORT_STEP_S))
        times = [began_at, *(at for at in step_times(folder) if at > began_at), time.time()]
        wait_for_step(LAST_OUTAGE_STEP)
        cut_off(SHORT_OUTAGE_S)
        if process.wait(PATIENCE_S):
            sys.exit(f"The run ended with status {process.returncode}.")
    finally:
        # The second signal makes the run stop without waiting for the storage.
        for _ in range(2):
            if process.poll() is None:
                process.terminate()
                time.sleep(1)
        process.wait(PATIENCE_S)
    longest_s = max(later - earlier for earlier, later in itertools.pairwise(times))
    print(f"In an outage of {seconds:g} s ({mode}), the run took {len(times) - 2} steps of at least {step_s:.2f} s.")
    print(f"The longest took {longest_s:.2f} s.")


def compare(run: Path, undisturbed: Path) -> bool:
    def same_weights(name: str) -> bool:
        actual = exported(run, name)
        expected = exported(undisturbed, name)
        return actual.keys() == expected.keys() and all(torch.equal(actual[key], expected[key]) for key in expected)

    incidents = lines(run / "incidents.jsonl")
    others = [incident for incident in incidents if incident["kind"] != "storage"]
    summary = json.loads((run / "summary.json").read_text())
    rows = steady_metrics(undisturbed)
    checks = {
        "final/ is identical": same_weights("final"),
        "best/ is identical": same_weights("best"),
        f"all {len(rows)} rows of metrics are identical": steady_metrics(run) == rows,
        "the other incidents are identical": others == lines(undisturbed / "incidents.jsonl"),
        f"it has storage incidents ({len(incidents) - len(others)})": len(incidents) > len(others),
        "it finished without a restart": summary["status"] == "finished" and not summary["restarts"],
        "the report shows the outage": "storage" in (run / "report.html").read_text().partition("<h2>Incidents")[2],
        "no unfinished file is left": not [*run.glob(".lease"), *run.glob(".*.new"), *run.rglob("*.partial")],
    }
    for claim, holds in checks.items():
        print(f"{'yes' if holds else 'NO '}  {claim}")
    return all(checks.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seconds", type=float, nargs="?", default=600, help="the length of the long outage")
    parser.add_argument("--mode", choices=["refuse", "hang"], default="refuse", help="what happens to a connection")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ.update(
            AWS_ACCESS_KEY_ID="test",
            AWS_SECRET_ACCESS_KEY="test",
            AWS_EC2_METADATA_DISABLED="true",
            XDG_CACHE_HOME=str(folder / "cache"),
        )
        job = write_job(folder)
        with closing(Bucket(proxied=True)) as bucket:
            train_through_outages(job, bucket, arguments.seconds, arguments.mode)
            run = bucket.download("runs/run", folder / "downloaded")
        subprocess.run(train_command(job, str(folder / "runs")), stdout=subprocess.DEVNULL, check=True)
        if not compare(run, folder / "runs/run"):
            sys.exit("The outage has changed the run.")


if __name__ == "__main__":
    main()
