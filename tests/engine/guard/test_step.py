"""The guarded step under each policy, with bad numbers, exceptions and nothing to learn from."""

from itertools import count

import numpy as np
import pytest
import torch

from raytrain_app.engine.checkpoint.stateful import make_snapshot
from raytrain_app.engine.trainer_io import Signals
from raytrain_app.errors import RunFailed
from tests.engine.steps import ADAMW, FAULT_CODES, run_steps
from tests.support import toys
from tests.support.ranks import on_ranks
from tests.support.toys import deal, make_batch, make_trainer, plain_loop, weights_of


def test_the_five_faults_on_one_rank_cost_one_sample_each():
    batches = [make_batch(step, 8, {3: code}) for step, code in enumerate(FAULT_CODES)]
    run = run_steps(batches)
    toys.assert_close(run.weights, plain_loop(map(toys.clean, batches)))
    healthy_rank, faulty_rank = run.steps_by_rank
    assert healthy_rank == [("applied", [])] * 5
    expected = [(toys.KINDS[code], "dropped", [1000 * step + 3]) for step, code in enumerate(FAULT_CODES)]
    assert [step.events[-1] for step in faulty_rank] == expected


@pytest.mark.slow
def test_a_compiled_model_is_guarded_too():
    batches = [make_batch(step, 8, {3: code}) for step, code in enumerate([toys.CLEAN, *FAULT_CODES])]

    def train(rank):
        trainer = make_trainer(train={"compile": "aot_eager"})
        discarded = [trainer.step(deal(batch, rank, 2)).discarded_samples for batch in batches]
        return discarded, weights_of(trainer), torch._dynamo.utils.counters["stats"]["unique_graphs"]

    for discarded, weights, compiled_graphs in on_ranks(2, train):
        assert discarded == [0, 1, 1, 1, 1, 1]
        assert compiled_graphs
        toys.assert_close(weights, plain_loop(map(toys.clean, batches)))


def test_drop_rank_keeps_the_clean_ranks_gradients():
    batches = [make_batch(step, 9, {4: code}) for step, code in enumerate(FAULT_CODES[:3])]
    run = run_steps(batches, world_size=3, guard={"policy": "drop_rank"})
    rows_of_clean_ranks = np.array([0, 2, 3, 5, 6, 8])
    toys.assert_close(run.weights, plain_loop(batch.take(rows_of_clean_ranks) for batch in batches))
    assert run.steps_by_rank[1][2] == ("applied", [("nonfinite_grad", "dropped", [2001, 2004, 2007])])


def test_drop_rank_skips_when_every_rank_is_faulty():
    run = run_steps([make_batch(0, 8, {0: toys.NAN_LOSS, 1: toys.NAN_GRAD})], guard={"policy": "drop_rank"})
    assert [steps[0].action for steps in run.steps_by_rank] == ["skipped", "skipped"]


def test_a_skipped_step_leaves_every_piece_of_state_bit_identical():
    def train(rank):
        model_args = {"batch_norm": True, "dropout": 0.2}
        trainer = make_trainer(model_args=model_args, optim=ADAMW, guard={"policy": "skip_step"})
        for step in range(3):
            trainer.step(deal(make_batch(step, 8), rank, 2))
        before = make_snapshot({"state": trainer.state.state_dict()})
        assert any(name.startswith("optimizer/") for name in before.tensors)
        assert "model/middle.0.running_var" in before.tensors
        for code in FAULT_CODES:
            result = trainer.step(deal(make_batch(9, 8, {1: code}), rank, 2))
            assert result.action == "skipped"
            assert result.cause == toys.KINDS[code]
            after = make_snapshot({"state": trainer.state.state_dict()})
            toys.assert_identical(after.tensors, before.tensors)
            assert after.values["state"] | {"step": 3} == before.values["state"]
        return before.tensors

    # The ranks' tensors include their buffers.
    first, second = on_ranks(2, train)
    toys.assert_identical(first, second)


def test_a_retried_step_updates_buffers_and_draws_dropout_as_if_nothing_happened():
    settings = {"model_args": {"batch_norm": True, "dropout": 0.3}, "optim": ADAMW}
    batches = [make_batch(0, 8), make_batch(1, 8, {5: toys.NAN_INPUT})]

    def spoil_second_pass(trainer, rank):
        passes = count(1)
        if rank == 1:
            trainer.state.model.interfere = lambda hidden: hidden * (np.nan if next(passes) == 2 else 1)

    run = run_steps(batches, prepare=spoil_second_pass, **settings)
    toys.assert_identical(run.weights, run_steps(batches, **settings).weights)
    events = [("nonfinite_input", "dropped", [1005]), ("nonfinite_loss", "retried", [])]
    assert run.steps_by_rank[1][1] == ("applied", events)


def test_a_mostly_bad_batch_blames_the_model_and_bounds_the_search():
    batch_sizes = []

    def spoil_all(hidden):
        batch_sizes.append(len(hidden))
        return hidden * np.nan

    trainer = make_trainer()
    trainer.state.model.interfere = spoil_all
    result = trainer.step(make_batch(0, 64, density=1))
    assert result.action == "skipped"
    assert result.detail == "most of the batch is bad"
    assert len(batch_sizes) < 75  # A search to the end would take 127 passes.


def test_bad_inputs_are_not_the_models_fault_however_many():
    batch = make_batch(0, 8, dict.fromkeys(range(7), toys.NAN_INPUT), density=1)
    toys.assert_close(run_steps([batch]).weights, plain_loop([toys.clean(batch)]))


@pytest.mark.parametrize(
    ("size", "codes"), [(8, {1: toys.NAN_LOSS}), (4, {1: toys.NAN_INPUT}), (8, {1: toys.HUGE_FORWARD})]
)
def test_a_model_that_refuses_small_batches_skips_the_step_and_goes_on(size, codes):
    def refuse_small_batches(trainer, rank):
        def check_size(hidden):
            if len(hidden) < size // 2:
                raise ValueError("too few rows")
            return hidden

        trainer.state.model.interfere = check_size

    run = run_steps([make_batch(0, size, codes), make_batch(1, size)], prepare=refuse_small_batches)
    assert [step.action for step in run.steps_by_rank[0]] == ["skipped", "applied"]


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_any_other_exception_ends_all_ranks_with_its_traceback(phase):
    def buggy_layer(hidden):
        if phase == "backward":
            return toys.FailInBackward.apply(hidden, KeyError("no such joint"))
        raise KeyError("no such joint")

    def train(rank):
        trainer = make_trainer()
        if rank == 2:
            trainer.state.model.interfere = buggy_layer
        trainer.step(deal(make_batch(0, 9), rank, 3))

    failing_frame = "buggy_layer" if phase == "forward" else "in backward"
    for result in on_ranks(3, train, may_fail=True):
        assert result.type is RunFailed
        assert "Rank 2 failed at step 1" in result.message
        assert "no such joint" in result.message
        assert failing_frame in result.message


def test_a_step_without_tokens_is_not_a_fault():
    run = run_steps([make_batch(0, 8, density=0)], optim=ADAMW)
    toys.assert_identical(run.weights, plain_loop([]))
    assert run.steps_by_rank == [[("empty", [])]] * 2


def test_a_loss_that_reaches_no_parameter_is_no_update():
    trainer = make_trainer()
    trainer.state.model.register_forward_hook(lambda model, inputs, output: output.detach())
    assert trainer.step(make_batch(0, 8)).action == "empty"
    assert trainer.state.updates == 0


@pytest.mark.parametrize(("density", "action"), [(1, "applied"), (0, "empty")])
def test_one_ranks_signal_reaches_all_ranks_with_or_without_an_update(density, action):
    def train(rank):
        shard = deal(make_batch(0, 8, density=density), rank, 2)
        result = make_trainer().step(shard, Signals(save=False, stop=rank == 1))
        return result.action, result.signals.save, result.signals.stop

    assert on_ranks(2, train) == [(action, False, True)] * 2
