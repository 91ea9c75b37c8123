"""Samples one node's GPUs on a background thread, with the first back end that works."""

import threading
import time
from collections import deque
from collections.abc import Collection
from typing import NamedTuple

from raytrain_app.config.schema import Ofu
from raytrain_app.telemetry.ofu.devices import BackendUnavailable, Sample
from raytrain_app.telemetry.ofu.nvml import sample_nvml
from raytrain_app.telemetry.ofu.programs import sample_dcgm, sample_dmon

# `ofu.backend: auto` tries them in this order.
BACKENDS = {"nvml": sample_nvml, "dmon": sample_dmon, "dcgm": sample_dcgm}
MAX_BUFFERED_SAMPLES = 10_000
# When all back ends have failed, they are tried again after this long.
_RETRY_S = 120.0
_CLOSE_TIMEOUT_S = 10


class DrainResult(NamedTuple):
    """The new samples, and the reason why no more are being taken. `problem` is empty while sampling works."""

    samples: list[Sample]
    problem: str


class OfuSampler:
    """Samples the GPUs with these `uuids` until it is closed. With no `uuids`, it samples every GPU of the node."""

    def __init__(self, settings: Ofu, uuids: Collection[str]) -> None:
        self._settings = settings
        self._uuids = uuids
        self._samples: deque[Sample] = deque(maxlen=MAX_BUFFERED_SAMPLES)
        self._problem = ""
        self._last_sample_at = time.monotonic()
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name="ofu", daemon=True)
        self._thread.start()

    def drain(self) -> DrainResult:
        """Removes and returns the samples taken since the last call."""
        # A back end can keep running, and raise nothing, without ever giving a valid sample.
        silence_timeout_s = 60 + 3 * self._settings.interval_s
        is_silent = time.monotonic() - self._last_sample_at > silence_timeout_s
        # Copying the queue and then clearing it would lose a sample that the thread adds in between.
        samples = [self._samples.popleft() for _ in range(len(self._samples))]
        problem = self._problem
        if is_silent and not problem:
            problem = "the counters give no values"
        return DrainResult(samples, problem)

    def close(self) -> None:
        self._stop.set()
        self._thread.join(timeout=_CLOSE_TIMEOUT_S)

    def _run(self) -> None:
        """Runs each back end until it fails, and later tries them all again. It is the body of the thread."""
        backends = list(BACKENDS) if self._settings.backend == "auto" else [self._settings.backend]
        while not self._stop.is_set():
            problems = []
            for backend in backends:
                reason = self._sample_with(backend)
                if self._stop.is_set():
                    return
                problems.append(f"{backend}: {reason}")
            # The first explanation stands until a sample arrives, since the console warns of each new one.
            if not self._problem:
                self._problem = "; ".join(problems)
            self._stop.wait(_RETRY_S)

    def _sample_with(self, backend: str) -> str:
        """Collects a back end's samples for as long as it gives any, and returns the reason why it stopped."""
        settings = self._settings
        try:
            for sample in BACKENDS[backend](self._uuids, settings.interval_s, self._stop):
                if not (settings.max_clock_mhz or sample.gpu.max_clock_mhz):
                    raise BackendUnavailable("the maximum clock is unknown; set ofu.max_clock_mhz")
                self._samples.append(sample)
                self._last_sample_at = time.monotonic()
                self._problem = ""
        except Exception as error:
            return str(error)
        return "its program has ended"
