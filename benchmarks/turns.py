"""Timing two programs in turns of two seconds, each stopped while the other runs.

A shared machine's speed drifts by tens of percent within a minute, which swamps runs timed one after the other.
"""

import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

TURN_S = 2.0
_PATIENCE_S = 300


def step_counter(file: Path | str) -> np.memmap:
    return np.memmap(file, np.int64, "r+", shape=(1,))


class Program:
    """Processes that were started here, with their descendants. One of them counts its steps in `counter`."""

    def __init__(self, pids: Iterable[int], counter: Path) -> None:
        self._roots, self._counter = [psutil.Process(pid) for pid in pids], step_counter(counter)

    @property
    def steps(self) -> int:
        return int(self._counter[0])

    def warm(self, steps: int, seconds: float = 0.0) -> None:
        """Lets it take that many steps and run that much longer, and stops it."""
        deadline = time.monotonic() + _PATIENCE_S
        while self.steps < steps:
            if time.monotonic() > deadline or not all(each.is_running() for each in self._roots):
                raise RuntimeError(f"It got no further than step {self.steps}.")
            time.sleep(0.1)
        time.sleep(seconds)
        _tell("suspend", self._family())

    def turn(self) -> tuple[float, int]:
        """The seconds that it ran for, and the steps that it took."""
        family, before = self._family(), self.steps
        start = time.perf_counter()
        _tell("resume", family)
        time.sleep(TURN_S)
        _tell("suspend", family)
        seconds = time.perf_counter() - start
        _tell("suspend", self._family())  # any that it has just started
        return seconds, self.steps - before

    def close(self) -> None:
        _tell("kill", self._family())

    def _family(self) -> list[psutil.Process]:
        family = []
        for root in self._roots:
            with suppress(psutil.NoSuchProcess):
                family += [root, *root.children(recursive=True)]
        return family


def _tell(what: str, processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            getattr(process, what)()


def pair(one: Program, other: Program, turns: int) -> np.ndarray:
    """The seconds that a step takes in each."""
    seconds, steps = np.sum([(one.turn(), other.turn()) for _ in range(turns)], axis=0).T
    return seconds / steps
