"""The driver of a sweep: from its file to its leaderboard."""

import shlex
import sys
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from raytrain_app.data.prepare import run_in_process
from raytrain_app.errors import Interrupted, JobError, RunFailed
from raytrain_app.job.resolver import generate_name
from raytrain_app.runfolder.lock import lock_folder
from raytrain_app.runfolder.mirror import BackgroundUpload, open_mirror
from raytrain_app.runtime.cluster import connection
from raytrain_app.runtime.cluster.demand import joined_demand, local_demand
from raytrain_app.runtime.driver.launch import LOG, SMALL_BYTES
from raytrain_app.runtime.driver.process import SignalState, logging_to
from raytrain_app.runtime.tune.trial import Orders
from raytrain_app.runtime.tune.tuner import Tuning
from raytrain_app.runtime.worker.ingest import run_with_ray_data
from raytrain_app.sweeps import results
from raytrain_app.sweeps.file import Sweep
from raytrain_app.sweeps.preflight import Preflight
from raytrain_app.sweeps.search import require_search
from raytrain_app.sweeps.trial_log import TrialLog
from raytrain_app.telemetry.console import Console
from raytrain_app.utils import submission
from raytrain_app.utils.storage import Location


def run_sweep(sweep: Sweep, job: dict[str, Any]) -> None:
    console, signals = Console(sys.stdout), SignalState()
    with ExitStack() as stack:
        stack.enter_context(signals.handled())
        require_search(sweep)
        address, preflight = connection.find_cluster(), Preflight(sweep, job)
        scalings, parts = [case.scaling for _, case in preflight.cases], min(sweep.max_concurrent, sweep.trials)
        demands = [] if address else [local_demand(scaling, parts) for scaling in scalings]
        identity = (
            preflight.prepare(run_in_process, console.info_throttled) if preflight.bytes_to_read < SMALL_BYTES else None
        )
        name = sweep.name or generate_name("sweep")
        folder = Location.of(submission.durable_path(preflight.cases[0][1].run.storage, "run.storage")) / name
        try:
            evicted = stack.enter_context(lock_folder(folder))
            trial_log = TrialLog(folder)
            mirror = stack.enter_context(open_mirror(folder))
            mirror.download([LOG])
            if identity:
                trial_log.begin(identity)
        except OSError as error:
            raise JobError(f"Cannot use {folder}: {error}. Set run.storage to a place you can write to.") from None

        left = max(0, sweep.trials - len(trial_log.entries)) + sum(not entry.settled for entry in trial_log.entries)
        if left or not identity:
            console.info(f"Sweep {name}: " + (f"joining Ray at {address}." if address else "starting a local Ray."))
            stack.callback(BackgroundUpload(mirror, [LOG], lambda error: None).finish)
            stack.enter_context(logging_to(mirror.local / LOG, console))
            # Trials of every size must fit side by side, whichever keys set that size.
            cpus = parts * max((each.most for each in demands), default=0) * max((d.cpus for d in demands), default=0)
            stack.enter_context(connection.connected(address, cpus))
            stack.enter_context(signals.handled())  # Ray has installed its own
            warnings: set[str] = set()
            demands = demands or [joined_demand(scaling, warnings.add, parts) for scaling in scalings]
            if (room := min(each.copies() or parts for each in demands)) < parts:
                warnings.add(f"The cluster holds {room} of these trials at once, not {parts} as max_concurrent asks.")
                parts = room
            for warning in warnings:
                console.warn(warning)
            if not identity:
                console.info("Preparing the data.")
                trial_log.begin(preflight.prepare(run_with_ray_data, console.info_throttled))
            console.info(f"{left:,} of {max(sweep.trials, len(trial_log.entries)):,} trials to run, {parts} at a time.")
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="raytrain-")))
            orders = Orders(job, sweep.metric, name, not address, parts, scratch / "stop")
            again = f"Saving and stopping. To continue, run the sweep again with run.name={shlex.quote(name)}"
            signals.patient = True
            try:
                Tuning(
                    sweep, trial_log, orders, console, lambda: _stopping(signals, evicted.is_set(), folder), again
                ).run(scratch)
            except OSError as error:
                raise RunFailed(f"Cannot write to {folder}: {error}. Run the sweep again to continue.") from None
        _conclude(sweep, job, trial_log, console, bool(signals.count))


def _stopping(signals: SignalState, evicted: bool, folder: Location) -> bool:
    submission.reenter_folder()
    if evicted:
        raise RunFailed(f"Another sweep has taken over {folder}, so this one has stopped.")
    if signals.count > 1:
        raise Interrupted
    return bool(signals.count)


def _conclude(sweep: Sweep, job: Mapping[str, Any], trial_log: TrialLog, console: Console, interrupted: bool) -> None:
    ranked, folder = trial_log.ranked(sweep.mode), trial_log.folder
    console.table(results.leaderboard(sweep, trial_log))
    try:
        (folder / "sweep.png").write_bytes(results.plot(sweep, trial_log))
        console.info(f"Plot: {folder / 'sweep.png'}")
    except Exception as error:
        console.warn(f"Cannot draw the plot: {type(error).__name__}: {error}")
    if won := bool(ranked and ranked[0].status == "finished"):
        (folder / "best.yaml").write_bytes(results.best_job(job, ranked[0]).encode())
        console.info(f"Best: {folder / ranked[0].trial}")
        console.info(f"Train it again: raytrain train {shlex.quote(str(folder / 'best.yaml'))}", "bold")
    if interrupted:
        raise Interrupted
    if failed := [entry for entry in ranked if entry.status == "failed"]:
        console.warn(f"Trials that failed: {len(failed)}. Running the sweep again retries them.")
    if not won:
        first = next((entry for entry in [*failed, *ranked] if entry.error), ranked[0])
        raise RunFailed(f"No trial finished. {first.trial} {first.status}: {first.error}")
