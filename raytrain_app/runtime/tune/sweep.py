"""The driver of a sweep: from its file to its leaderboard."""

import shlex
import sys
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from raytrain_app.data.prepare import in_process
from raytrain_app.errors import Interrupted, JobError, RunFailed
from raytrain_app.runfolder.lock import claimed
from raytrain_app.runfolder.mirror import Upload, mirrored
from raytrain_app.runtime.cluster import connection
from raytrain_app.runtime.cluster.demand import joined_demand, local_demand
from raytrain_app.runtime.driver.launch import LOG, SMALL_BYTES, new_name
from raytrain_app.runtime.driver.process import Signals, logging_to
from raytrain_app.runtime.tune.trial import Orders
from raytrain_app.runtime.tune.tuner import Tuning
from raytrain_app.runtime.worker.ingest import prepare_with_ray
from raytrain_app.sweeps import results
from raytrain_app.sweeps.file import Sweep
from raytrain_app.sweeps.preflight import Rehearsal
from raytrain_app.sweeps.search import require_search
from raytrain_app.sweeps.trial_log import Book
from raytrain_app.telemetry.console import Console
from raytrain_app.utils import submission
from raytrain_app.utils.storage import Location


def run_sweep(sweep: Sweep, job: dict[str, Any]) -> None:
    console, signals = Console(sys.stdout), Signals()
    with ExitStack() as stack:
        stack.enter_context(signals.handled())
        require_search(sweep)
        address, rehearsal = connection.find_cluster(), Rehearsal(sweep, job)
        scalings, parts = [case.scaling for _, case in rehearsal.cases], min(sweep.max_concurrent, sweep.trials)
        demands = [] if address else [local_demand(scaling, parts) for scaling in scalings]
        identity = rehearsal.prepare(in_process, console.say_rarely) if rehearsal.bytes_to_read < SMALL_BYTES else None
        name = sweep.name or new_name("sweep")
        folder = Location.of(submission.lasting(rehearsal.cases[0][1].run.storage, "run.storage")) / name
        try:
            evicted = stack.enter_context(claimed(folder))
            book = Book(folder)
            mirror = stack.enter_context(mirrored(folder))
            mirror.fetch([LOG])
            if identity:
                book.begin(identity)
        except OSError as error:
            raise JobError(f"Cannot use {folder}: {error}. Set run.storage to a place you can write to.") from None

        left = max(0, sweep.trials - len(book.entries)) + sum(not entry.settled for entry in book.entries)
        if left or not identity:
            console.say(f"Sweep {name}: " + (f"joining Ray at {address}." if address else "starting a local Ray."))
            stack.callback(Upload(mirror, [LOG], lambda error: None).finish)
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
                console.say("Preparing the data.")
                book.begin(rehearsal.prepare(prepare_with_ray, console.say_rarely))
            console.say(f"{left:,} of {max(sweep.trials, len(book.entries)):,} trials to run, {parts} at a time.")
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="raytrain-")))
            orders = Orders(job, sweep.metric, name, not address, parts, scratch / "stop")
            again = f"Saving and stopping. To continue, run the sweep again with run.name={shlex.quote(name)}"
            signals.patient = True
            try:
                Tuning(sweep, book, orders, console, lambda: _stopping(signals, evicted.is_set(), folder), again).run(
                    scratch
                )
            except OSError as error:
                raise RunFailed(f"Cannot write to {folder}: {error}. Run the sweep again to continue.") from None
        _conclude(sweep, job, book, console, bool(signals.count))


def _stopping(signals: Signals, evicted: bool, folder: Location) -> bool:
    submission.reenter_folder()
    if evicted:
        raise RunFailed(f"Another sweep has taken over {folder}, so this one has stopped.")
    if signals.count > 1:
        raise Interrupted
    return bool(signals.count)


def _conclude(sweep: Sweep, job: Mapping[str, Any], book: Book, console: Console, interrupted: bool) -> None:
    ranked, folder = book.ranked(sweep.mode), book.folder
    console.table(results.leaderboard(sweep, book))
    try:
        (folder / "sweep.png").write_bytes(results.plot(sweep, book))
        console.say(f"Plot: {folder / 'sweep.png'}")
    except Exception as error:
        console.warn(f"Cannot draw the plot: {type(error).__name__}: {error}")
    if won := bool(ranked and ranked[0].status == "finished"):
        (folder / "best.yaml").write_bytes(results.best_job(job, ranked[0]).encode())
        console.say(f"Best: {folder / ranked[0].trial}")
        console.say(f"Train it again: raytrain train {shlex.quote(str(folder / 'best.yaml'))}", "bold")
    if interrupted:
        raise Interrupted
    if failed := [entry for entry in ranked if entry.status == "failed"]:
        console.warn(f"Trials that failed: {len(failed)}. Running the sweep again retries them.")
    if not won:
        first = next((entry for entry in [*failed, *ranked] if entry.error), ranked[0])
        raise RunFailed(f"No trial finished. {first.trial} {first.status}: {first.error}")
