"""Takes a job through its whole life on the fake device."""

from contextlib import ExitStack
from typing import NamedTuple

import raytrain_app
from raytrain_app.config.schema import replace_keys
from raytrain_app.data.plan import DataShard
from raytrain_app.engine.loop import Trainer
from raytrain_app.engine.trainer_io import NO_SIGNALS
from raytrain_app.job.resolver import resolve
from tests.support.fake_cuda.runtime import fake_cuda
from tests.support.fake_cuda.tensors import CUDA
from tests.support.jobs import trainer_io

# A model may fill its caches in the first step, and the last one validates and saves.
_WATCHED_STEP = 2
_STEPS = 3


class DeviceRun(NamedTuple):
    # These are the waits from the start of one healthy step to the start of the next.
    waits: list
    trainer: Trainer
    metrics: list
    prediction: object

    def own_waits(self):
        return [wait for wait in self.waits if wait.module.startswith("raytrain_app.")]

    def other_packages_that_wait(self):
        return {wait.module.partition(".")[0] for wait in self.waits} - {"raytrain_app"}


def run_on_fake_cuda(job, folder, inputs=None, shard=DataShard(), prepare=None):  # noqa: B008
    """Probes, trains, validates and saves. With `inputs`, it then loads the export on the device, and predicts."""
    keys = {"train.steps": max(_STEPS, job.train.steps), "train.log_every": 1, "train.validate_every": 1000}
    # On a busy machine, the clock could call for a checkpoint in the watched step.
    keys["checkpoint.every_minutes"] = None
    resolved = resolve(replace_keys(job, keys))
    folder.mkdir(exist_ok=True)
    io = trainer_io(resolved, shard, folder)
    metrics = []
    io.send_metrics = metrics.append
    wait_counts = []

    with fake_cuda() as (device, tensors), ExitStack() as watching:
        trainer = Trainer(resolved.build_task(), resolved.config, CUDA, io)

        def begin_step():
            watching.close()
            if trainer.state.step + 1 in (_WATCHED_STEP, _WATCHED_STEP + 1):
                wait_counts.append(len(device.waits))
            if trainer.state.step + 1 == _WATCHED_STEP:
                watching.enter_context(tensors.watching_operators())
            return NO_SIGNALS

        io.poll_signals = begin_step
        if prepare:
            prepare(trainer)
        assert trainer.run()
        assert all(parameter.is_cuda for parameter in trainer.state.model.parameters())
        prediction = None if inputs is None else raytrain_app.load(folder, device="cuda").predict(**inputs)
    # A run that resumes may never take the watched step.
    start, stop, *_ = wait_counts or (0, 0)
    return DeviceRun(device.waits[start:stop], trainer, metrics, prediction)
