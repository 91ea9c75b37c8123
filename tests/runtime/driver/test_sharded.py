"""One elastic run under both sharded settings. It loses a worker and a node, is stopped by a signal, and grows."""

import re
from types import SimpleNamespace

import pytest

from tests.support import datasets, toys
from tests.support.commands import Command, reached, summary
from tests.support.jobs import SGD, exported, lines, run_engine, steady_metrics, table_job

pytestmark = pytest.mark.ray
STEPS = 300
TRAINING = SGD | {
    "optim.lr": 0.01,
    "optim.args": {"momentum": 0.9},
    "train.steps": STEPS,
    "train.ema_decay": 0.9,
    "train.validate_every": 100,
}
SETTINGS = {
    "run.name": "run",
    "task.model_args.pause": 0.1,
    "scaling.workers": [1, 2],
    "checkpoint.every": 10,
    "guard.faults": [{"kind": "kill", "step": 38, "rank": 1}],
    "wandb.mode": "disabled",
}
RESTARTING = "All workers restart from the last checkpoint"
GROWING = "Saving a checkpoint to go on with them."


@pytest.fixture(scope="module")
def ended(cluster, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    run = folder / "runs/run"
    path = datasets.table(folder / "t.parquet", rows=160, codes={77: toys.NAN_LOSS})
    job = table_job(path, TRAINING | SETTINGS)
    _, doomed = cluster.resize(2)

    with Command.train(folder, job, "scaling.shard=optimizer", **cluster.environment) as command:
        command.until(reached(run, 40), deadline=240)
        command.process.terminate()
        first_output = command.ends_with(130)
    stopped_at = summary(run)["steps"]

    with Command.train(folder, job, "scaling.shard=full", **cluster.environment) as command:
        command.until(reached(run, stopped_at + 1))
        cluster.kill_node(doomed)
        command.until("on 1 CPU worker.")
        cluster.add_node()
        command.until(GROWING)
        # The run must wait for room that comes back slowly, as that of a GPU worker does while its process ends.
        cluster.hold_next_free_cpu(seconds=8)
        command.until(lambda: command.output.count("on 2 CPU workers.") == 2)
        (folder / "hurry").touch()
        second_output = command.ends_with(0)

    reference = folder / "reference"
    run_engine(table_job(path, TRAINING), reference)
    return SimpleNamespace(run=run, reference=reference, outputs=[first_output, second_output], stopped_at=stopped_at)


def incidents(folder, *, of_workers):
    return [each for each in lines(folder / "incidents.jsonl") if (each["kind"] == "worker_lost") == of_workers]


def test_the_weights_the_metrics_and_the_dropped_rows_are_those_of_one_undisturbed_process(ended):
    toys.assert_close(exported(ended.run), exported(ended.reference))
    assert steady_metrics(ended.run) == [pytest.approx(row, 1e-3) for row in steady_metrics(ended.reference)]
    dropped, expected = (
        sorted(
            (each["step"], sample["index"]) for each in incidents(run, of_workers=False) for sample in each["samples"]
        )
        for run in (ended.run, ended.reference)
    )
    assert dropped == expected
    assert {index for _, index in dropped} == {77}


def test_each_loss_is_one_restart_from_a_checkpoint_and_the_user_is_told(ended):
    killed, on_lost_node = incidents(ended.run, of_workers=True)
    assert (killed["rank"], killed["step"], killed["action"]) == (1, 37, "restarted")
    assert on_lost_node["action"] == "restarted"
    assert summary(ended.run)["restarts"] == 2
    assert re.search("state is sharded between them. Resumed from the checkpoint at step [123]0", ended.outputs[0])
    assert "The weights, the gradients and the optimiser's state are sharded" in ended.outputs[1]
    for output in ended.outputs:
        assert output.count(RESTARTING) == 1
        assert "no step undone" not in output


def test_a_signal_and_a_new_node_undo_no_step(ended):
    starts = re.findall(r"on (\d) CPU worker.*Resumed from the checkpoint at step (\d+)", ended.outputs[1])
    assert [workers for workers, _ in starts] == ["2", "1", "2"], ended.outputs[1]
    (_, after_signal), (_, after_loss), (_, after_growth) = starts
    assert int(after_signal) == ended.stopped_at
    assert int(after_growth) > int(after_loss)
    assert ended.outputs[1].count(GROWING) == 1


def test_nothing_is_left_on_the_cluster(ended, cluster):
    cluster.assert_nothing_is_left()
