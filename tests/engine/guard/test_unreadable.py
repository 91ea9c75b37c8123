"""Samples that carry the `error` tag. Their placeholders here make the model raise, so it must never see one."""

import numpy as np
import pytest

from raytrain_app.config.jobfile import dump_job
from raytrain_app.core import read_errors
from raytrain_app.core.batch import Batch
from raytrain_app.data.mixture import Mixture
from raytrain_app.engine.trainer_io import TrainerIO
from raytrain_app.errors import Diverged, JobError
from raytrain_app.telemetry.report.page import render
from tests.engine.steps import run_steps
from tests.support import datasets, toys
from tests.support.commands import run_command
from tests.support.jobs import SGD, lines, run_engine, table_job
from tests.support.ranks import on_ranks

PLACEHOLDER = 99.0


def with_errors(batch, errors, placeholder=PLACEHOLDER):
    batch.inputs["x"][list(errors), 1] = placeholder
    batch.mark_unreadable(errors)
    return batch


def refuse_placeholders(trainer, rank=0):
    """Returns a list that gets an item whenever the model sees a placeholder."""
    sightings = []

    def check(module, inputs):
        if (inputs[0][:, 1] == PLACEHOLDER).any():
            sightings.append(True)
            raise AssertionError("the model got a placeholder")

    trainer.state.model.register_forward_pre_hook(check)
    return sightings


@pytest.mark.parametrize("world_size", [1, 3])
def test_the_weights_are_those_of_plain_training_without_the_unreadable_rows(world_size):
    batches = [toys.make_batch(step, 9, codes={4: toys.NAN_LOSS, 5: toys.HUGE_FORWARD}) for step in range(4)]
    with_errors(batches[1], {0: "truncated", 3: "truncated", 6: "empty"})
    with_errors(batches[2], {1: "truncated"}, placeholder=np.nan)
    run = run_steps(batches, world_size, prepare=refuse_placeholders)

    kept = [[0, 1, 2, 3, 6, 7, 8], [1, 2, 7, 8], [0, 2, 3, 6, 7, 8], [0, 1, 2, 3, 6, 7, 8]]
    toys.assert_close(run.weights, toys.plain_loop(b.take(np.array(r)) for b, r in zip(batches, kept, strict=True)))
    events = [event for steps in run.steps_by_rank for step in steps for event in step.events]
    assert sorted(rows for kind, _, rows in events if kind == "unreadable") == [[1000, 1003], [1006], [2001]]
    # A placeholder that holds a NaN is not named a second time.
    assert not any(kind == "nonfinite_input" for kind, _, _ in events)


@pytest.mark.parametrize(("policy", "kept_rows"), [("drop_rank", [1, 3, 5]), ("skip_step", [])])
def test_the_other_policies_apply_as_to_a_nan(policy, kept_rows):
    batch = with_errors(toys.make_batch(0, 6), {0: "one reason", 2: "another"})
    run = run_steps([batch], 2, prepare=refuse_placeholders, guard={"policy": policy})
    toys.assert_close(run.weights, toys.plain_loop([batch.take(np.array(kept_rows, int))]))


def test_the_probe_never_sees_a_placeholder_and_a_run_of_unreadable_steps_fails_with_the_reason():
    batches = [with_errors(toys.make_batch(step, 4), dict.fromkeys(range(3 + (step > 0)), "gone")) for step in range(9)]
    trainer = toys.make_trainer(TrainerIO(lambda step: batches), guard={"max_consecutive_skips": 3})
    sightings = refuse_placeholders(trainer)
    with pytest.raises(Diverged, match=r"step 4: .* unreadable in 3 \(gone\).* cannot be read"):
        trainer.run()
    assert not sightings


def test_unreadable_rows_count_toward_the_drop_rate():
    batches = [with_errors(toys.make_batch(step, 4), {0: "gone"}) for step in range(9)]
    trainer = toys.make_trainer(TrainerIO(lambda step: batches), guard={"window": 5, "max_drop_rate": 0.2})
    with pytest.raises(Diverged, match=r"step 5: 25.0% of the samples"):
        trainer.run()


def test_a_mistake_in_the_job_stops_every_rank_at_the_samples_step():
    batches = [toys.make_batch(0, 4), with_errors(toys.make_batch(1, 4), {3: read_errors.fatal("Return a dict.")})]

    def train(rank):
        shards = [toys.deal(batch, rank, 2) for batch in batches]
        trainer = toys.make_trainer(TrainerIO(lambda step: shards))
        with pytest.raises(JobError) as error:
            trainer.run()
        return str(error.value), trainer.state.updates

    assert on_ranks(2, train) == [("On toy row 1003: Return a dict.", 1)] * 2


def test_reasons_are_short_lines_without_secrets_and_survive_a_join():
    first = toys.make_batch(0, 2)
    first.mark_unreadable({1: "cannot open\n https://me:hunter2secret@host/\udcff " + "x" * 1000})
    joined = Batch.join([toys.make_batch(1, 3), first])
    (row,) = joined.unreadable_rows()
    reason = joined.tags["error"][row]
    assert row == 4
    assert reason.encode().startswith(b"cannot open https://")
    assert "hunter2secret" not in reason
    assert len(reason) < 400


@pytest.mark.slow
def test_a_run_names_them_in_its_incidents_console_report_and_eval(tmp_path, monkeypatch):
    load = Mixture.load

    def spoil(batch):
        return with_errors(batch, dict.fromkeys(np.flatnonzero(batch.tags["index"] == 2).tolist(), "<b>bad</b> file"))

    def prepare(trainer, io, rank):
        batches, validation = io.batches, io.validation
        io.batches = lambda steps_taken: map(spoil, batches(steps_taken))
        io.validation = lambda: map(spoil, validation())
        refuse_placeholders(trainer)

    held_out = datasets.table(tmp_path / "held-out.parquet", 8)
    settings = {
        "data.sources.1": {"path": str(held_out), "split": "validation"},
        "train.steps": 4,
        "guard.faults": [{"kind": "unreadable", "step": 3, "samples": 2}],
        "scaling.gpu": False,
    }
    job = table_job(datasets.table(tmp_path / "t.parquet", 32), settings | SGD)
    run = tmp_path / "run"
    run_engine(job, run, 2, prepare)

    incidents = lines(run / "incidents.jsonl")
    assert {(each["kind"], each["action"]) for each in incidents} == {("unreadable", "dropped")}
    assert {each["phase"] for each in incidents} == {"read", "validation"}
    assert [len(each["samples"]) for each in incidents if "scripted for step 3" in each["detail"]] == [2]
    last = lines(run / "metrics.jsonl")[-1]
    assert last["guard/samples_dropped"] == last["guard_dropped/unreadable"] == 4
    assert last["train_tokens/target"] == 2 * (4 * 16 - 4)
    assert (last["val/samples"], last["val/samples_dropped"]) == (7, 1)
    assert "unreadable, dropped t.parquet row 2 (<b>bad</b> file)" in (run / "messages.txt").read_text()

    (run / "config.yaml").write_text(dump_job(job))
    assert "unreadable: &lt;b&gt;bad&lt;/b&gt; file" in render(run, "run")
    monkeypatch.setattr(Mixture, "load", lambda *arguments, **keywords: spoil(load(*arguments, **keywords)))
    output = run_command(tmp_path, "eval", run, "train.micro_batch_size=4", status=0)
    assert "1 held-out rows cannot be read, and are left out" in output
    assert "unreadable: held-out.parquet row 2 (<b>bad</b> file)" in output
