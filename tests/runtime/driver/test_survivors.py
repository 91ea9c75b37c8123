"""An elastic run meets a row that segfaults, and then its rank 0 freezes. No step may be taken twice."""

from types import SimpleNamespace

import pytest

from tests.support import datasets, toys
from tests.support.commands import Command, reached, summary
from tests.support.jobs import SGD, exported, lines, plain_table_loop, table_job
from tests.support.updates import SEGFAULT, assert_no_step_was_repeated, has_both_ranks_updating, process_of_rank

pytestmark = pytest.mark.ray
STEPS = 1000
CRASHING_ROW = 41
FAULTY_ROWS = {CRASHING_ROW: SEGFAULT, 20: toys.NAN_GRAD, 77: toys.NAN_LOSS}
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
        # A process may have another rank in the new group, and only its first update there shows that.
        command.until(lambda: has_both_ranks_updating(folder))
        frozen = process_of_rank(folder, 0)
        frozen.suspend()
        command.until(lambda: f"on 1 CPU worker. {GOING_ON}" in last_group())
        command.until(lambda: f"on 2 CPU workers. {GOING_ON}" in last_group())
        (folder / "hurry").touch()
        output = command.ends_with(0)
    return SimpleNamespace(folder=folder, run=folder / "runs/run", output=output, path=path, frozen=frozen)


def incidents(ended, kind):
    return [incident for incident in lines(ended.run / "incidents.jsonl") if incident["kind"] == kind]


def test_the_weights_are_those_of_a_plain_loop_on_the_sound_rows(ended):
    expected = plain_table_loop(table_job(ended.path, TRAINING))
    toys.assert_close(exported(ended.run), {f"model/{name}": weight for name, weight in expected.items()})


def test_no_step_is_taken_twice(ended):
    assert_no_step_was_repeated(ended.folder, STEPS)
    assert [row["global_step"] for row in lines(ended.run / "metrics.jsonl")] == list(range(10, STEPS + 1, 10))


def test_the_row_is_named_in_every_epoch_and_ends_processes_only_in_the_first(ended):
    crashes = incidents(ended, "crash")
    assert {sample["index"] for crash in crashes for sample in crash["samples"]} == {CRASHING_ROW}
    assert len(crashes) in (STEPS * 16 // 480, STEPS * 16 // 480 + 1)
    assert f"crash, dropped t.parquet row {CRASHING_ROW} (Segmentation fault in updates.py" in ended.output
    deaths = [failure for failure in incidents(ended, "worker_lost") if "Segmentation fault" in failure["detail"]]
    assert {death["step"] for death in deaths} == {crashes[0]["step"] - 1}


def test_the_frozen_rank_is_blamed_and_ended(ended):
    last_failure = incidents(ended, "worker_lost")[-1]
    assert last_failure["rank"] == 0
    assert "no progress for 5 s" in last_failure["detail"]
    assert summary(ended.run)["restarts"] == len(incidents(ended, "worker_lost"))
    assert not ended.frozen.is_running()


def test_nothing_is_left_on_the_cluster(ended, cluster):
    cluster.assert_nothing_is_left()
