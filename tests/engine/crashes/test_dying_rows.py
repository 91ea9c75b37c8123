"""Rows that really end their process, found by the real ledger, against a plain loop that never sees them."""

import json

import pytest

from raytrain_app.data.plan import DataShard
from raytrain_app.job.resolver import resolve
from tests.support import datasets, toys
from tests.support.jobs import SGD, exported, lines, plain_table_loop, table_job
from tests.support.poison import POISON, assert_same_weights, die, drive

ROWS = 40
pytestmark = pytest.mark.slow


def make_job(tmp_path, codes=None, name="rows", overrides=None, **model_args):
    path = datasets.table(tmp_path / f"{name}.parquet", ROWS, codes)
    settings = {
        "task.model": "tests.support.poison:PoisonNet",
        "task.model_args": model_args,
        "train.steps": 8,
        "train.batch_size": 8,
        "data.validation": 0.2,
        "guard.warn_drop_rate": None,
    }
    return table_job(path, SGD | settings | (overrides or {}))


@pytest.fixture
def order(tmp_path):
    """The rows of each step, by its number, and under "validation" those of the first validation batch."""
    resolved = resolve(make_job(tmp_path, name="clean"))
    batches = enumerate(resolved.training_batches(DataShard(), 0), start=1)
    rows = {step: batch.tags["index"].tolist() for step, batch in batches}
    return rows | {"validation": next(iter(resolved.validation_batches(DataShard()))).tags["index"].tolist()}


def drops(folder, kind="crash"):
    """Returns the step, the phase and the row of each dropped sample."""
    file = folder / "incidents.jsonl"
    incidents = [item for item in lines(file) if item["action"] == "dropped"] if file.exists() else []
    return {
        (item["step"], item["phase"], sample["index"])
        for item in incidents
        if item["kind"] == kind
        for sample in item["samples"]
    }


def steps_with(order, row):
    return [step for step, rows in order.items() if row in rows]


@pytest.mark.parametrize(
    ("how", "phase", "step", "place", "world_sizes", "detail"),
    [
        # The probe meets this row, and it is the first to be screened, so that at first no row has survived.
        ("segfault", "forward", 1, 0, (1,), "Segmentation fault in poison.py"),
        ("kill", "backward", 3, 5, (2, 1, 2, 1), "exited or was killed"),
    ],
)
def test_a_row_that_ends_its_process_is_dropped_in_every_epoch_and_after_a_resume(
    tmp_path, order, how, phase, step, place, world_sizes, detail
):
    row = order[step][place]
    nan_row = order[step][1]
    codes = {row: POISON, nan_row: toys.NAN_INPUT}
    folder = tmp_path / "run"
    first_half = make_job(tmp_path, codes, overrides={"train.steps": 4}, how=how, phase=phase)
    outcome = drive(first_half, folder, world_sizes, screen_first_death=False)
    assert outcome.results == [True]
    assert outcome.deaths[0].stage == ("probe" if step == 1 else "training")

    job = make_job(tmp_path, codes, how=how, phase=phase)
    outcome = drive(job, folder, (2,))
    assert outcome.results == [True, True] and not outcome.deaths
    assert_same_weights(exported(folder), plain_table_loop(job))
    assert len(steps_with(order, row)) == 2
    assert drops(folder) == {(step, phase, row) for step in steps_with(order, row)}
    (stored,) = json.loads((folder / "crashes.json").read_text())["rows"]
    assert stored["index"] == row and detail in stored["detail"]


@pytest.mark.parametrize(
    ("how", "places", "world_size"),
    [
        # Each of these is first in line for screening, and the probe meets them all.
        ("kill", [(1, 0), (1, 1), (1, 2)], 1),
        # Both ranks die together, and then one does again in the next step.
        ("abort", [(2, 2), (2, 5), (3, 0)], 2),
    ],
)
def test_several_rows_are_found_within_the_default_failures(tmp_path, order, how, places, world_size):
    rows = [order[step][place] for step, place in places]
    job = make_job(tmp_path, dict.fromkeys(rows, POISON), overrides={"train.steps": 4}, how=how)
    outcome = drive(job, tmp_path / "run", (world_size,), screen_first_death=False)
    assert outcome.results == [True] * world_size
    assert drops(tmp_path / "run") == {(step, "forward", order[step][place]) for step, place in places}
    assert_same_weights(exported(tmp_path / "run"), plain_table_loop(job))


def test_a_single_worker_saves_before_the_suspects_and_so_repeats_steps_only_once(tmp_path, order):
    def record_start(trainer, start):
        (tmp_path / f"start-{start}").write_text(str(trainer.state.step))

    job = make_job(tmp_path, {order[4][3]: POISON}, overrides={"train.steps": 4})
    assert drive(job, tmp_path / "run", prepare=record_start).results == [True]
    assert [int(file.read_text()) for file in sorted(tmp_path.glob("start-*"))] == [0, 0, 3, 3]
    assert_same_weights(exported(tmp_path / "run"), plain_table_loop(job))


def test_a_held_out_row_is_left_out_of_the_validation_loss(tmp_path, order):
    row = order["validation"][2]
    outcome = drive(make_job(tmp_path, {row: POISON}, how="abort"), tmp_path / "run")
    assert outcome.results == [True]
    assert drops(tmp_path / "run") == {(4, "validation", row), (8, "validation", row)}

    drive(make_job(tmp_path, {row: toys.NAN_INPUT}, name="nan"), tmp_path / "reference")
    losses = [lines(tmp_path / name / "metrics.jsonl")[-1]["val/loss"] for name in ("run", "reference")]
    assert losses[0] == pytest.approx(losses[1], rel=1e-6)


def test_kills_at_the_same_point_of_each_start_convict_no_row(tmp_path):
    def kill_in_step_three(trainer, start):
        def count_pass(model, inputs):
            # The first start dies in the step itself, and the next two in their second pass of screening.
            if trainer.state.step == 3 or (trainer.state.step == 2 and len(inputs[0]) == 1):
                passes.append(len(inputs[0]))
            if start < 3 and len(passes) == (2 if start else 1):
                die("kill")

        passes = []
        trainer.state.model.register_forward_pre_hook(count_pass)

    job = make_job(tmp_path)
    outcome = drive(job, tmp_path / "run", prepare=kill_in_step_three)
    assert outcome.results == [True]
    assert [len(death.rows) for death in outcome.deaths] == [8, 1, 1]
    assert not drops(tmp_path / "run")
    assert_same_weights(exported(tmp_path / "run"), plain_table_loop(job))


def test_kills_in_the_real_pass_convict_no_row_that_has_a_micro_batch_to_itself(tmp_path, order):
    def kill_in_step_three(trainer, start):
        def forward_backward(*arguments, **keywords):
            if start < 3 and trainer.state.step == 3:
                trainer.state.model.register_forward_pre_hook(lambda *_: die("kill"))
            return real_pass(*arguments, **keywords)

        real_pass = trainer.replica.forward_backward
        trainer.replica.forward_backward = forward_backward

    job = make_job(tmp_path, overrides={"train.micro_batch_size": 1, "train.steps": 4})
    outcome = drive(job, tmp_path / "run", prepare=kill_in_step_three)
    assert outcome.results == [True]
    assert [death.rows for death in outcome.deaths] == [((0, order[3][0]),)] * 3
    assert not drops(tmp_path / "run")
    assert_same_weights(exported(tmp_path / "run"), plain_table_loop(job))


def test_a_model_that_crashes_on_every_row_is_blamed_and_no_row_is(tmp_path):
    job = make_job(tmp_path, dict.fromkeys(range(ROWS), POISON), overrides={"train.batch_size": 2}, how="exit")
    outcome = drive(job, tmp_path / "run")
    assert outcome.results is None
    assert "crashes on every row" in outcome.explanation
    assert json.loads((tmp_path / "run" / "crashes.json").read_text())["rows"] == []


def test_a_micro_batch_too_large_for_the_host_is_halved(tmp_path):
    job = make_job(tmp_path, overrides={"train.batch_size": 16, "train.steps": 2}, how="kill", max_rows=8)
    outcome = drive(job, tmp_path / "run")
    assert outcome.results == [True]
    (incident,) = lines(tmp_path / "run" / "incidents.jsonl")
    assert (incident["kind"], incident["action"]) == ("crash", "retried")
    assert_same_weights(exported(tmp_path / "run"), plain_table_loop(job))


def test_a_rehearsed_crash_follows_its_row_to_another_number_of_workers(tmp_path, order):
    faults = [{"kind": "crash", "step": 2, "rank": 1}]
    job = make_job(tmp_path, overrides={"guard.faults": faults, "train.steps": 4})
    outcome = drive(job, tmp_path / "run", (2, 1))
    assert outcome.results == [True]
    # No code of the user's is on the stack.
    assert {death.describe() for death in outcome.deaths} == {"Segmentation fault"}
    row = order[2][1]
    assert drops(tmp_path / "run") == {(2, "forward", row)}
    without_row = make_job(tmp_path, {row: POISON}, name="marked", overrides={"train.steps": 4})
    assert_same_weights(exported(tmp_path / "run"), plain_table_loop(without_row))


@pytest.mark.parametrize(("step", "phase", "world_size"), [(3, "backward", 2), ("validation", "forward", 1)])
def test_an_exception_fails_the_run_and_its_first_line_names_the_row(tmp_path, order, step, phase, world_size):
    row = order[step][5]
    outcome = drive(make_job(tmp_path, {row: POISON}, how="raise", phase=phase), tmp_path / "run", (world_size,))
    for result in outcome.results:
        first_line, _, rest = result.message.partition("\n")
        assert first_line.endswith(f"on rows.parquet row {row}:")
        assert "ValueError: cannot handle this row" in rest
