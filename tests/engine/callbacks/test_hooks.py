"""Callbacks see each step once, keep their state through every fault, and cannot change the training."""

import json

import pytest

from raytrain_app.engine.trainer_io import Signals
from raytrain_app.errors import JobError, RunFailed
from raytrain_app.telemetry.progress import Progress
from tests.support import datasets, toys
from tests.support.callbacks import NAME, recorded
from tests.support.jobs import SGD, exported, lines, plain_table_loop, run_engine, steady_metrics, table_job


@pytest.fixture
def table(tmp_path):
    return datasets.table(tmp_path / "t.parquet")


def job_with(table, *callbacks, **overrides):
    overrides = {key.replace("__", "."): value for key, value in overrides.items()}
    references = [f"{NAME}:{name}" for name in callbacks]
    return table_job(table, SGD | {"callbacks": references, "train.validate_every": 5} | overrides)


def interrupt_at(step):
    def prepare(trainer, io, rank):
        io.poll_signals = lambda: Signals(save=False, stop=trainer.state.step + 1 == step)

    return prepare


def test_each_step_counts_once_under_faults_a_resume_and_another_worker_count(tmp_path):
    table = datasets.table(tmp_path / "t.parquet", codes={3: toys.NAN_LOSS, 9: toys.NAN_GRAD, 20: toys.NAN_INPUT})
    run_engine(job_with(table, "Recorder"), tmp_path / "plain")
    job = job_with(table, "Recorder", guard__faults=[{"kind": "oom", "step": 4}, {"kind": "oom", "step": 12}])

    assert run_engine(job, tmp_path / "run", world_size=2, prepare=interrupt_at(7)) == [False] * 2
    assert not (tmp_path / "run/recorded.json").exists()
    assert run_engine(job, tmp_path / "run", world_size=3) == [True] * 3

    seen = recorded(tmp_path / "run")
    assert seen == recorded(tmp_path / "plain") | {"start": [0, 7]}
    assert (seen["step"], seen["validation"], seen["end"]) == (list(range(1, 21)), [5, 10, 15, 20], [20])
    assert seen["on_rank_zero"] == 10
    assert lines(tmp_path / "run/metrics.jsonl")[-1]["steps_seen"] == 20
    final = exported(tmp_path / "run")
    expected = plain_table_loop(job)
    toys.assert_close({name: final[f"model/{name}"] for name in expected}, expected)


@pytest.mark.parametrize(("checkpoint_every", "starts"), [(4, [0, 8]), (None, [0])])
def test_a_rollback_undoes_what_the_callback_has_seen(table, tmp_path, checkpoint_every, starts):
    faults = [{"kind": "diverged", "step": 13}]
    job = job_with(table, "Recorder", guard__faults=faults, guard__max_rollbacks=1, checkpoint__every=checkpoint_every)
    run_engine(job, tmp_path / "run", world_size=2)

    seen = recorded(tmp_path / "run")
    assert Progress.load(tmp_path / "run").summary("finished")["rollbacks"] == 1
    assert (seen["start"], seen["step"], seen["validation"]) == (starts, list(range(1, 21)), [5, 10, 15, 20])


def test_a_skipped_step_is_seen_too(table, tmp_path):
    faults = [{"kind": "nonfinite_loss", "step": 4}]
    run_engine(job_with(table, "Recorder", guard__faults=faults, guard__policy="skip_step"), tmp_path / "run")

    assert lines(tmp_path / "run/metrics.jsonl")[-1]["train/updates"] == 19
    assert recorded(tmp_path / "run")["step"] == list(range(1, 21))


@pytest.mark.parametrize(
    ("world_size", "keys"), [(1, {}), (2, {}), (1, {"finetune.freeze": ["0.*"], "train.precision": "bf16"})]
)
def test_passes_draws_and_modes_in_a_hook_change_nothing(table, tmp_path, world_size, keys):
    keys = keys | {"task.model": f"{NAME}:normalised_net"}
    run_engine(job_with(table, **keys), tmp_path / "plain", world_size)
    run_engine(job_with(table, "Meddler", **keys), tmp_path / "run", world_size)

    toys.assert_identical(exported(tmp_path / "run"), exported(tmp_path / "plain"))
    assert "Meddler.on_step_end changed 1.running_mean" in (tmp_path / "run/messages.txt").read_text()


def test_a_hook_cannot_turn_gradients_off_for_training(table, tmp_path):
    job = job_with(table, "GradientSwitch")
    run_engine(job, tmp_path / "run")

    final = exported(tmp_path / "run")
    expected = plain_table_loop(job)
    toys.assert_close({name: final[f"model/{name}"] for name in expected}, expected)


def test_an_attribute_that_a_resume_would_not_set_again_gets_a_warning(table, tmp_path):
    run_engine(job_with(table, "DropoutRamp"), tmp_path / "plain")
    job = job_with(table, "ResumableDropoutRamp")
    run_engine(job, tmp_path / "run", prepare=interrupt_at(7))
    run_engine(job, tmp_path / "run")

    (warning,) = Progress.load(tmp_path / "plain").warnings
    assert warning.startswith("DropoutRamp.on_step_end set drop.p in the model")
    assert not Progress.load(tmp_path / "run").warnings
    toys.assert_identical(exported(tmp_path / "run"), exported(tmp_path / "plain"))


def test_a_stop_is_recorded_if_the_checkpoint_was_saved_before_its_hook(table, tmp_path):
    def save_as_a_survivor_would(trainer, io, rank):
        finish = trainer.due_work.finish

        def finish_or_die():
            if trainer.state.step == 7:
                trainer.save_checkpoint(wait=True)
                raise SystemError
            finish()

        trainer.due_work.finish = finish_or_die

    job = job_with(table, "Stopper")
    run_engine(job, tmp_path / "plain")
    run_engine(job, tmp_path / "run", prepare=save_as_a_survivor_would, may_fail=True)
    run_engine(job, tmp_path / "run")

    assert steady_metrics(tmp_path / "run") == steady_metrics(tmp_path / "plain")
    assert Progress.load(tmp_path / "run").summary("finished")["early_stop"]["step"] == 7


@pytest.mark.parametrize(("callback", "step"), [("Stopper", 7), ("stop_at_validation", 10), ("stop_at_start", 1)])
def test_a_stop_on_one_rank_finishes_the_run_as_a_shorter_one_would(table, tmp_path, callback, step):
    job = job_with(table, callback, "Recorder")
    assert run_engine(job, tmp_path / "run", world_size=2) == [True, True]

    final = exported(tmp_path / "run")
    expected = plain_table_loop(job_with(table, train__steps=step))
    toys.assert_close({name: final[f"model/{name}"] for name in expected}, expected)
    assert json.loads((tmp_path / "run/final/meta.json").read_text())["step"] == step
    assert recorded(tmp_path / "run")["end"] == [step]
    last_row = lines(tmp_path / "run/metrics.jsonl")[-1]
    assert last_row["global_step"] == step
    assert {"train/loss", "val/loss"} <= last_row.keys()
    summary = Progress.load(tmp_path / "run").summary("finished")
    assert summary["early_stop"]["reason"] == "the callback Stopper called run.stop()"

    # This is what a driver does if its predecessor died before it wrote the summary.
    assert run_engine(job, tmp_path / "run") == [True]
    toys.assert_identical(exported(tmp_path / "run"), final)


def test_a_model_that_blows_up_in_the_step_of_a_stop_is_not_finished(table, tmp_path):
    job = job_with(table, "Stopper", guard__faults=[{"kind": "diverged", "step": 7}])
    (result,) = run_engine(job, tmp_path / "run", may_fail=True)

    assert "The model diverged" in result.message
    assert not (tmp_path / "run/final").exists()


def test_logged_values_reach_the_row_of_their_step_and_bad_ones_cost_a_warning(table, tmp_path):
    run_engine(job_with(table, "Logger", train__ema_decay=0.9), tmp_path / "run", world_size=2)

    rows = {row["global_step"]: row for row in lines(tmp_path / "run/metrics.jsonl")}
    assert list(rows) == [1, 2, 3, 4, 5, 10, 15, 20]
    logged = {key: value for key, value in rows[3].items() if key not in ("global_step", "epoch", "step_loss")}
    assert logged == {"rank": 0, "from/0": 0.5, "from/1": 0.5, "tensor": 2.0}
    assert rows[5]["train/loss"] == pytest.approx(sum(rows[step]["step_loss"] for step in range(1, 6)) / 5)
    assert rows[20]["val/copy"] == rows[20]["val/loss"]
    assert rows[20]["bias"] == exported(tmp_path / "run")["ema/second.bias"][0]
    assert rows[20]["is_training"] == 0
    warnings = Progress.load(tmp_path / "run").warnings
    assert [warning.split(",")[0] for warning in warnings] == [
        *(f"Logger logs {key!r}" for key in ("text", "vector", "train/loss", 5)),
        "Logger passed run.log a list. Pass a dict of numbers.",
    ]


@pytest.mark.parametrize(
    ("callback", "error_type", "texts"),
    [
        ("Raiser", RunFailed, ["Rank 1 failed in a callback's on_step_end at step 2", "callbacks.py", "chat server"]),
        ("Clipper", JobError, ["Clipper.on_step_end changed first.weight in the model"]),
        ("Freezer", JobError, ["Freezer.on_step_end changed first.weight, first.bias"]),
        ("Mover", JobError, ["Mover.on_step_end moved first.weight, first.bias", "another device or type"]),
        ("Hoarder", JobError, ["Hoarder.state_dict()['path'] is a PosixPath", "Have state_dict return"]),
    ],
)
def test_a_faulty_callback_fails_the_run_on_all_ranks(table, tmp_path, callback, error_type, texts):
    results = run_engine(job_with(table, callback), tmp_path / "run", world_size=2, may_fail=True)

    for result in results:
        assert result.type is error_type
        assert all(text in result.message for text in texts), result.message


def test_a_callback_may_be_added_or_moved_when_the_run_resumes(table, tmp_path):
    run_engine(job_with(table), tmp_path / "run", prepare=interrupt_at(4))
    run_engine(job_with(table, "Recorder"), tmp_path / "run", prepare=interrupt_at(9))
    run_engine(job_with(table, "Scorer", "Recorder"), tmp_path / "run")

    assert recorded(tmp_path / "run")["step"] == list(range(5, 21))
