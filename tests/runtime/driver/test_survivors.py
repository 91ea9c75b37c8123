"""An elastic run meets a row that segfaults, and then its rank 0 freezes. No step may be taken twice."""

from types import SimpleNamespace

import pytest

from tests.support import datasets, toys
from tests.support.commands import Command, reached, summary
from tests.support.jobs import SGD, exported, lines, plain_table_loop, table_job
from tests.support.updates import SEGFAULT, assert_no_step_was_repeated

pytestmark = pytest.mark.ray
STEPS = 1000
CRASHING_ROW = 41
FAULTY_ROWS = {CRASHING_ROW: SEGFAULT, 20: toys.NAN_GRAD, 77: toys.HUGE_BACKWARD}
TRAINING = SGD | {"train.steps": STEPS, "train.ema_decay": None, "train.log_every": 10, "data.validation": 0}
SETTINGS = {
    "run.name": "run",
    "task.model": "tests.support.updates:WitnessedNet",
    "task.model_args.pause": 0.1,
    "scaling.workers": [1, 2],
    "scaling.hang_timeout_s": 5,
    "wandb.mode": "disabled",
}
GOING_ON = "Going on from step"


@pytest.fixture(scope="module")
def ended(cluster, tmp_path_factory):
    folder = tmp_path_factory.mktemp("survivors")
    path = datasets.table(folder / "t.parquet", rows=480, codes=FAULTY_ROWS)
    cluster.resize(2)
    with Command.train(folder, table_job(path, TRAINING | SETTINGS), **cluster.environment) as command:

        def last_group():
            return [line for line in command.output.splitlines() if line.startswith("Training ")][-1]

        command.until(reached(folder / "runs/run", 30))
        command.until(lambda: "on 2 CPU workers" in last_group())
        frozen = rank_zero(folder)
        frozen.suspend()
        command.until(lambda: f"on 1 CPU worker. {GOING_ON}" in last_group())
        command.until(lambda: f"on 2 CPU workers. {GOING_ON}" in last_group())
        (folder / "hurry").touch()
        output = command.ends_with(0)
    return SimpleNamespace(folder=folder, run=folder / "runs/run", output=output, path=path, frozen=frozen)
