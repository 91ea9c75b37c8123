"""A model that ends its process on some rows, and a driver without Ray that starts the ranks again after each death."""

import ctypes
import os
import resource
import signal
from dataclasses import dataclass, field

import torch

from raytrain_app.core.crashes import take_crash_record
from raytrain_app.runfolder.crashes import CrashLedger
from raytrain_app.utils.storage import Location
from tests.support import toys
from tests.support.jobs import run_engine
from tests.support.ranks import Killed

# This is the first feature of a row that `PoisonNet` cannot take.
POISON = 7
MAX_FAILURES = 3


def die(how):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if how == "raise":
        raise ValueError("cannot handle this row")
    if how == "segfault":
        ctypes.string_at(0)
    if how == "abort":
        os.abort()
    if how == "exit":
        os._exit(3)
    os.kill(os.getpid(), signal.SIGKILL)


class PoisonNet(toys.TableNet):
    """Dies on a poisoned row, or on more than `max_rows` at once. With `how=None` it is sound."""

    def __init__(self, how="segfault", phase="forward", max_rows=None):
        super().__init__()
        self.how = how
        self.phase = phase
        self.max_rows = max_rows

    def forward(self, x, timestep=None):
        output = super().forward(x)
        is_fatal = (x[:, 0] == POISON).any() or len(x) > (self.max_rows or len(x))
        if self.how and is_fatal and self.phase == "forward":
            die(self.how)
        if self.how and is_fatal and output.requires_grad:
            output.register_hook(lambda gradient: die(self.how))
        return output


@dataclass
class Outcome:
    # These are the ranks' results in the last start. They are None if the driver gave up.
    results: list | None = None
    explanation: str = ""
    # This has a record for each rank that died.
    deaths: list = field(default_factory=list)


def drive(job, folder, world_sizes=(1,), prepare=None, screen_first_death=True):
    """Runs a job as the driver does. Each start takes the next of `world_sizes`, and the last one repeats."""
    folder.mkdir(exist_ok=True)
    outcome = Outcome()
    ledger = CrashLedger(Location.of(folder))
    failures = 0
    for start in range(30):
        world_size = world_sizes[min(start, len(world_sizes) - 1)]
        findings = ledger.findings(screen_first_death=screen_first_death)

        def prepare_rank(trainer, io, rank, findings=findings, start=start):
            io.crashes = findings
            io.breadcrumb = folder / f"breadcrumb-{rank}"
            if prepare:
                prepare(trainer, start)

        results = run_engine(job, folder, world_size, prepare_rank, may_fail=True)
        records = [take_crash_record(folder / f"breadcrumb-{rank}") for rank in range(world_size)]
        if not any(isinstance(result, Killed) for result in results):
            outcome.results = results
            return outcome
        failures += 1
        for record in filter(None, records):
            outcome.deaths.append(record)
            ledger.record_progress(record.step - 1)
            if ledger.record(record):
                failures = 0
        ledger.save()
        if failures > MAX_FAILURES:
            outcome.explanation = ledger.explain_giving_up()
            return outcome
    raise AssertionError("the run neither finished nor gave up")


def assert_same_weights(exported, expected):
    for name, value in expected.items():
        torch.testing.assert_close(exported[f"model/{name}"], value, rtol=1e-5, atol=1e-6)
