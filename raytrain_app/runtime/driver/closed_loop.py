"""Scores a run's snapshots from a thread of the driver, in Ray tasks, while the workers go on training."""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from typing import Any

import psutil
import ray
from ray.exceptions import RayError, RayTaskError

from raytrain_app.errors import Interrupted, JobError
from raytrain_app.job.resolved import ResolvedJob
from raytrain_app.runtime.cluster.nodes import this_node
from raytrain_app.runtime.loading.task import UserCode
from raytrain_app.runtime.worker.episode_task import play_episodes
from raytrain_app.sim.plan import EpisodeTask
from raytrain_app.sim.results import Episode, Score
from raytrain_app.sim.scorer import Scorer, ScorerIO
from raytrain_app.telemetry.console import Console
from raytrain_app.utils.outage import describe_failure, run_detached, timeout_error
from raytrain_app.utils.storage import Location

_POLL_S = 0.1
_LOCAL_LOOK_EVERY_S = 1.0
_REMOTE_LOOK_EVERY_S = 5.0
_CLOSE_S = 10.0
_MAX_TASKS = 32
_TRIES = 3
# A task is taken to need this much memory for torch and its simulator, besides twice the size of the export.
_TASK_BYTES = 1 << 30
_MAX_ERROR_LENGTH = 400


class _Closed(Exception):
    """The run is stopping. Its next start scores whatever is left."""


class ClosedLoop:
    def __init__(self, job: ResolvedJob, run: Location, code: UserCode, monitor: Any, console: Console) -> None:
        """`code` has the objects that the job's task needs, and `monitor` is the monitor actor."""
        self._config = job.config
        self._run = run
        self._code = code
        self._monitor = monitor
        self._console = console
        self._has_training_ended = threading.Event()
        self._is_closed = False
        self._ended = None
        if plans := job.environments():
            io = ScorerIO(play=self._play, log=self._log, info=console.info, warn=self._warn)
            self._scorer = Scorer(run, plans, job.config.checkpoint, io)
            self._ended = run_detached(self._work)

    def finish(self, should_stop: Callable[[], bool]) -> dict[str, Score]:
        """Waits for all scores, and returns those of the run's model. It raises Interrupted if it should stop."""
        if self._ended is None:
            return {}
        self._console.stop_bar()
        self._console.info("Scoring in closed loop.")
        self._has_training_ended.set()
        while not wait([self._ended], _POLL_S).done:
            if should_stop():
                raise Interrupted
        return self._ended.result()

    def close(self) -> None:
        self._is_closed = True
        self._has_training_ended.set()
        if self._ended is not None:
            wait([self._ended], _CLOSE_S)

    def _work(self) -> dict[str, Score]:
        pause_s = _LOCAL_LOOK_EVERY_S if self._run.is_local else _REMOTE_LOOK_EVERY_S
        while not self._has_training_ended.wait(pause_s if self._config.evaluate.every else None):
            try:
                self._scorer.catch_up()
            except (OSError, JobError, _Closed):
                # The storage is failing, or the trainer is replacing a snapshot. If that lasts, the end tells of it.
                continue
            except Exception as error:
                self._warn(f"Closed-loop scoring raised {type(error).__name__}: {error}. It is tried again at the end.")
                self._has_training_ended.wait()
        return self._score_the_rest(pause_s)

    def _score_the_rest(self, pause_s: float) -> dict[str, Score]:
        """The scores may choose `best/`, so a run whose storage does not take them has not finished."""
        timeout_s = self._config.run.storage_timeout_s
        failing_since = None
        while not self._is_closed:
            try:
                return self._scorer.finish()
            except _Closed:
                break
            except OSError as error:
                cause = describe_failure(f"store the closed-loop scores in {self._run}", error)
                if failing_since is None:
                    failing_since = time.monotonic()
                    self._console.warn(f"{cause}. Waiting up to {timeout_s:,.0f} s (run.storage_timeout_s).")
                if time.monotonic() - failing_since >= timeout_s:
                    raise timeout_error(cause, timeout_s) from None
                time.sleep(pause_s)
            except Exception as error:
                self._warn(
                    f"Closed-loop scoring raised {type(error).__name__}: {error}. Scores are missing, and a best/ that "
                    "they choose may be out of date. Run `raytrain eval`."
                )
                break
        return {}

    def _log(self, rows: dict[int, dict[str, float]]) -> None:
        self._monitor.record_scores.remote(rows)

    def _warn(self, text: str) -> None:
        self._monitor.warn_once.remote(text, text)

    def _play(self, export: Location, tasks: Sequence[EpisodeTask]) -> list[list[Episode]]:
        """A task that dies is run again on this node, where the environment was tried and the weights can be read."""
        export_bytes = sum(info.size or 0 for info in export.infos(recursive=False))
        # The other half is left to the workers.
        room = psutil.virtual_memory().available // 2 // (_TASK_BYTES + 2 * export_bytes)
        waiting = deque((position, 1) for position in range(len(tasks)))
        running: dict[Any, tuple[int, int]] = {}
        results: dict[int, list[Episode]] = {}
        try:
            while waiting or running:
                if self._is_closed:
                    raise _Closed
                limit = max(1, min(_MAX_TASKS, room, int(ray.available_resources().get("CPU", 0)))) if waiting else 0
                while waiting and len(running) < limit:
                    position, attempt = waiting.popleft()
                    running[self._submit(export, tasks[position], is_retry=attempt > 1)] = (position, attempt)
                ready, _ = ray.wait(list(running), timeout=5 * _POLL_S)
                for call in ready:
                    position, attempt = running.pop(call)
                    try:
                        results[position] = ray.get(call)
                    except RayError as error:
                        if attempt < _TRIES:
                            waiting.append((position, attempt + 1))
                        else:
                            results[position] = [
                                Episode(seed, error=_describe(error)) for seed in tasks[position].seeds
                            ]
        finally:
            for call in running:
                ray.cancel(call, force=True)
        return [results[position] for position in range(len(tasks))]

    def _submit(self, export: Location, task: EpisodeTask, *, is_retry: bool) -> Any:
        # It reserves no CPU, because the workers may hold every one, and a replacement must never wait for it.
        placement = {"label_selector": this_node()} if is_retry else {}
        function = _REMOTE_PLAY.options(scheduling_strategy="DEFAULT" if is_retry else "SPREAD", **placement)
        return function.remote(export, task, self._code, self._config.run.storage_timeout_s)


_REMOTE_PLAY = ray.remote(num_cpus=0, max_retries=0)(play_episodes)


def _describe(error: RayError) -> str:
    cause = error.cause if isinstance(error, RayTaskError) else error
    text = " ".join(str(cause).split())[:_MAX_ERROR_LENGTH]
    return f"Its Ray task failed {_TRIES} times, with {type(cause).__name__}: {text}"
