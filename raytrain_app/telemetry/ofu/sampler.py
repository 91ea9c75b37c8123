"""One node's sampler: the first back end that works, on a thread."""

import threading
import time
from collections import deque
from collections.abc import Collection

from raytrain_app.config.schema import Ofu
from raytrain_app.telemetry.ofu.devices import Sample, Unavailable
from raytrain_app.telemetry.ofu.nvml import nvml
from raytrain_app.telemetry.ofu.programs import dcgm, dmon

BACKENDS = {"nvml": nvml, "dmon": dmon, "dcgm": dcgm}
MOST_SAMPLES = 10_000
_RETRY_S = 120.0


class OfuSampler:
    def __init__(self, settings: Ofu, uuids: Collection[str]) -> None:
        """With no `uuids`, it watches every GPU of the node."""
        self._settings, self._uuids = settings, uuids
        self._samples: deque[Sample] = deque(maxlen=MOST_SAMPLES)
        self._problem = ""
        self._heard = time.monotonic()
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name="ofu", daemon=True)
        self._thread.start()

    def drain(self) -> tuple[list[Sample], str]:
        """The samples since the last call, and why there are no more, if there are not."""
        quiet = time.monotonic() - self._heard > 60 + 3 * self._settings.interval_s
        samples = [self._samples.popleft() for _ in range(len(self._samples))]
        return samples, self._problem or ("the counters give no values" if quiet else "")

    def close(self) -> None:
        self._stop.set()
        self._thread.join(10)

    def _run(self) -> None:
        names = list(BACKENDS) if self._settings.backend == "auto" else [self._settings.backend]
        while not self._stop.is_set():
            problems = [f"{name}: {self._measure(name)}" for name in names if not self._stop.is_set()]
            if not self._stop.is_set():
                self._problem = self._problem or "; ".join(problems)
            self._stop.wait(_RETRY_S)

    def _measure(self, backend: str) -> str:
        """Returns why it has stopped."""
        settings = self._settings
        try:
            for sample in BACKENDS[backend](self._uuids, settings.interval_s, self._stop):
                if not (settings.max_clock_mhz or sample.gpu.max_clock_mhz):
                    raise Unavailable("the maximum clock is unknown; set ofu.max_clock_mhz")
                self._samples.append(sample)
                self._heard, self._problem = time.monotonic(), ""
        except Exception as error:
            return str(error)
        return "its program has ended"
