"""The trainer's account of its time, on a clock that only the test moves."""

from types import SimpleNamespace

import torch
from torch import nn

from raytrain_app.engine import meter
from raytrain_app.engine.health import Health
from raytrain_app.engine.loop import Trainer
from raytrain_app.engine.trainer_io import TrainerIO
from tests.support import toys
from tests.support.probing import FunctionTask, make_batch


def test_only_the_fetching_of_batches_counts_as_waiting_for_data(monkeypatch):
    clock = SimpleNamespace(now=0, time=lambda: 0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(meter, "time", clock)

    def spend(seconds):
        clock.now += seconds

    def batches(steps_taken):
        for step in range(steps_taken, 5):
            spend(1)
            yield make_batch(step)

    monkeypatch.setattr(Health, "record_step", lambda *_: spend(100))
    io = TrainerIO(batches=batches, send_metrics=lambda _: spend(10_000))
    job = toys.make_job(train={"steps": 5, "log_every": 1})
    trainer = Trainer(FunctionTask(lambda: nn.Linear(4, 5)), job, torch.device("cpu"), io)
    assert trainer.run()
    # The first two batches are fetched before the clock starts.
    assert trainer.meter.counts["seconds/data_wait"] == 3
    assert trainer.meter.counts["seconds/steps"] == 50_500
