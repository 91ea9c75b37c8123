"""Times two programs in alternating turns of two seconds. Each is suspended while the other runs.

A shared machine's speed drifts by tens of percent within a minute, which swamps runs timed one after the other.
"""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

TURN_S = 2.0
_WARMUP_TIMEOUT_S = 300
_STEP_TIMEOUT_S = 120
_POLL_S = 0.005


def step_counter(file: Path | str) -> np.memmap:
    """Returns a single integer that every process can read and write through the file."""
    return np.memmap(file, dtype=np.int64, mode="r+", shape=(1,))


class Turn(NamedTuple):
    seconds: float
    steps: int


class Program:
    """Processes that were started here, with their descendants. One of them counts its steps in `counter`."""

    def __init__(self, pids: Iterable[int], counter: Path) -> None:
        self._roots = [psutil.Process(pid) for pid in pids]
        self._counter = step_counter(counter)

    @property
    def steps(self) -> int:
        return int(self._counter[0])

    def warm_up(self, steps: int, seconds: float = 0.0) -> None:
        """Waits until the program has taken `steps` steps, lets it run `seconds` longer, and suspends it."""
        deadline = time.monotonic() + _WARMUP_TIMEOUT_S
        while self.steps < steps:
            if time.monotonic() > deadline or not all(root.is_running() for root in self._roots):
                raise RuntimeError(f"It got no further than step {self.steps}.")
            time.sleep(0.1)
        time.sleep(seconds)
        _signal_all(psutil.Process.suspend, self._processes())

    def take_turn(self) -> Turn:
        """Resumes the program for one turn, and suspends it again.

        The clock runs only while all of its processes do. Signalling twenty of them takes 1% to 2% of a turn.
        """
        with self._resumed():
            steps_before = self.steps
            start = time.perf_counter()
            time.sleep(TURN_S)
            return Turn(time.perf_counter() - start, steps=self.steps - steps_before)

    def take_step(self) -> Turn:
        """Takes a turn that ends with the program's next step. This is for steps that last about as long as a turn."""
        steps_before = self.steps
        start = time.perf_counter()
        with self._resumed():
            self._wait_for(steps_before + 1)
        return Turn(time.perf_counter() - start, steps=self.steps - steps_before)

    def _wait_for(self, steps: int) -> None:
        deadline = time.monotonic() + _STEP_TIMEOUT_S
        while self.steps < steps:
            if time.monotonic() > deadline or not all(root.is_running() for root in self._roots):
                raise RuntimeError(f"It got no further than step {self.steps}.")
            time.sleep(_POLL_S)

    @contextmanager
    def _resumed(self) -> Iterator[None]:
        processes = self._processes()
        _signal_all(psutil.Process.resume, processes)
        yield
        _signal_all(psutil.Process.suspend, processes)
        # The program may have started more processes during this turn.
        _signal_all(psutil.Process.suspend, self._processes())

    def close(self) -> None:
        _signal_all(psutil.Process.kill, self._processes())

    def _processes(self) -> list[psutil.Process]:
        processes = []
        for root in self._roots:
            with suppress(psutil.NoSuchProcess):
                processes += [root, *root.children(recursive=True)]
        return processes


def _signal_all(send_signal: Callable[[psutil.Process], None], processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            send_signal(process)


def time_pair(first: Program, second: Program, num_turns: int) -> np.ndarray:
    """Returns the seconds per step of the first program and of the second."""
    turns = [(first.take_turn(), second.take_turn()) for _ in range(num_turns)]
    total_seconds, total_steps = np.sum(turns, axis=0).T
    return total_seconds / total_steps
