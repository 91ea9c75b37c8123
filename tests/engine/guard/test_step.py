"""The guarded step, one behaviour at a time."""

import resource
import weakref
from itertools import pairwise
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

from raytrain_app.engine.guard.buffers import Buffers
from raytrain_app.engine.parallel.group import Group
from raytrain_app.errors import RunFailed
from tests.support import toys
from tests.support.ranks import on_ranks
from tests.support.toys import deal, events_of, make_batch, make_trainer, plain_loop, weights_of

FAULTS = [toys.NAN_INPUT, toys.NAN_LOSS, toys.NAN_GRAD, toys.HUGE_FORWARD, toys.HUGE_BACKWARD]
ADAMW = {"name": "adamw", "lr": 0.01, "weight_decay": 0.1, "schedule": "cosine", "warmup_steps": 2, "clip_norm": 1.0}


def run(batches, world_size=2, prepare=None, **sections):
    """Each rank's weights, and its outcome's action and events for every step."""

    def train(rank):
        trainer = make_trainer(**sections)
        if prepare:
            prepare(trainer, rank)
        shares = [deal(batch, rank, world_size) for batch in batches]
        outcomes = [(share, trainer.step(share, upcoming=then)) for share, then in pairwise([*shares, None])]
        return weights_of(trainer), [(outcome.action, events_of(share, outcome)) for share, outcome in outcomes]

    results = on_ranks(world_size, train) if world_size > 1 else [train(0)]
    for weights, _ in results[1:]:
        toys.assert_identical(weights, results[0][0])
    return results[0][0], [steps for _, steps in results]


def test_the_five_faults_on_one_rank_lose_one_sample_each():
    batches = [make_batch(step, 8, {3: code}) for step, code in enumerate(FAULTS)]
    weights, (first, second) = run(batches)
    toys.assert_close(weights, plain_loop(map(toys.clean, batches)))
    assert first == [("applied", [])] * 5
    assert [events[-1] for _, events in second] == [
        (toys.KINDS[c], "dropped", [1000 * s + 3]) for s, c in enumerate(FAULTS)
    ]


@pytest.mark.slow
def test_a_compiled_model_is_guarded_too():
    batches = [make_batch(step, 8, {3: code}) for step, code in enumerate([toys.CLEAN, *FAULTS])]

    def compiled_frames(rank):
        trainer = make_trainer(train={"compile": "aot_eager"})
        lost = [trainer.step(deal(batch, rank, 2)).lost for batch in batches]
        return lost, weights_of(trainer), torch._dynamo.utils.counters["stats"]["unique_graphs"]

    for lost, weights, graphs in on_ranks(2, compiled_frames):
        assert lost == [0, 1, 1, 1, 1, 1] and graphs
        toys.assert_close(weights, plain_loop(map(toys.clean, batches)))


def test_a_function_that_gives_its_parameter_no_gradient():
    class Ignore(torch.autograd.Function):
        forward = staticmethod(lambda ctx, value, parameter: value.clone())
        backward = staticmethod(lambda ctx, gradient: (gradient, None))

    batches = [make_batch(step, 8, embodiments=2) for step in range(3)]

    def train(rank):
        trainer = make_trainer()
        model = trainer.state.model
        model.interfere = lambda hidden: Ignore.apply(hidden, model.heads[2].weight)
        assert all(trainer.step(deal(batch, rank, 2)).action == "applied" for batch in batches)
        return weights_of(trainer)

    for weights in on_ranks(2, train):
        toys.assert_close(weights, plain_loop(batches))


def test_drop_rank_keeps_the_clean_ranks_gradients():
    batches = [make_batch(step, 9, {4: code}) for step, code in enumerate(FAULTS[:3])]
    weights, ranks = run(batches, 3, guard={"policy": "drop_rank"})
    toys.assert_close(weights, plain_loop(batch.take(np.array([0, 2, 3, 5, 6, 8])) for batch in batches))
    assert ranks[1][2] == ("applied", [("nonfinite_grad", "dropped", [2001, 2004, 2007])])


def test_drop_rank_skips_when_every_rank_is_faulty():
    _, ranks = run([make_batch(0, 8, {0: toys.NAN_LOSS, 1: toys.NAN_GRAD})], guard={"policy": "drop_rank"})
    assert [rank[0][0] for rank in ranks] == ["skipped", "skipped"]


def test_a_skipped_step_leaves_every_piece_of_state_bit_identical():
    def train(rank):
        trainer = make_trainer(
            model_args={"batch_norm": True, "dropout": 0.2}, optim=ADAMW, guard={"policy": "skip_step"}
        )
        for step in range(3):
            trainer.step(deal(make_batch(step, 8), rank, 2))
        tensors, values = trainer.state.snapshot()
        assert any(name.startswith("optimizer/") for name in tensors) and "model/middle.0.running_var" in tensors
        for code in FAULTS:
            outcome = trainer.step(deal(make_batch(9, 8, {1: code}), rank, 2))
            assert (outcome.action, outcome.cause) == ("skipped", toys.KINDS[code])
            after, values_after = trainer.state.snapshot()
            toys.assert_identical(after, tensors)
            assert values_after | {"step": 3} == values
        return tensors

    first, second = on_ranks(2, train)
    toys.assert_identical(first, second)  # buffers too


def test_a_retried_step_updates_buffers_and_draws_dropout_as_if_nothing_happened():
    settings = {"model_args": {"batch_norm": True, "dropout": 0.3}, "optim": ADAMW}
    batches = [make_batch(0, 8), make_batch(1, 8, {5: toys.NAN_INPUT})]
    calls = iter(range(99))

    def glitch_once(trainer, rank):
        trainer.state.model.interfere = lambda hidden: hidden * (np.nan if (rank, next(calls)) == (1, 1) else 1)

    disturbed, ranks = run(batches, prepare=glitch_once, **settings)
    toys.assert_identical(disturbed, run(batches, **settings)[0])
    assert ranks[1][1] == ("applied", [("nonfinite_input", "dropped", [1005]), ("nonfinite_loss", "retried", [])])


def test_a_mostly_bad_batch_blames_the_model_and_bounds_the_search():
    trainer = make_trainer()
    forwards = []
    trainer.state.model.interfere = lambda hidden: forwards.append(1) or hidden * np.nan
    outcome = trainer.step(make_batch(0, 64, density=1))
    assert (outcome.action, outcome.detail) == ("skipped", "most of the batch is bad")
    assert len(forwards) < 75  # a search to the end takes 127


def test_bad_inputs_are_not_the_models_fault_however_many():
    batch = make_batch(0, 8, dict.fromkeys(range(7), toys.NAN_INPUT), density=1)
    toys.assert_close(run([batch])[0], plain_loop([toys.clean(batch)]))


@pytest.mark.parametrize(
    ("size", "codes"), [(8, {1: toys.NAN_LOSS}), (4, {1: toys.NAN_INPUT}), (8, {1: toys.HUGE_FORWARD})]
)
def test_a_model_that_refuses_small_batches_skips_the_step_and_goes_on(size, codes):
    _, ranks = run([make_batch(0, size, codes), make_batch(1, size)], model_args={"batch_norm": True})
    assert [action for action, _ in ranks[0]] == ["skipped", "applied"]


def test_a_buffer_that_overflows_under_a_finite_loss_is_a_fault():
    batch = make_batch(0, 16)
    batch.inputs["x"][3, 1] = 1e25
    weights, _ = run([batch, make_batch(1, 16)], model_args={"batch_norm": True})
    assert all(tensor.isfinite().all() for tensor in weights.values())


@pytest.mark.parametrize("phase", ["transfer", "forward", "backward"])
def test_oom_in_each_phase_on_each_rank_at_the_first_middle_and_last_step(phase):
    batches = [make_batch(step, 12) for step in range(5)]
    faults = [
        {"kind": "oom", "phase": phase, "step": step, "rank": rank} for step, rank in [(1, 0), (3, 1), (5, 0), (5, 1)]
    ]
    weights, ranks = run(batches, guard={"faults": faults})
    toys.assert_close(weights, plain_loop(batches))
    assert [[len(events) for _, events in rank] for rank in ranks] == [[1, 0, 0, 0, 1], [0, 0, 1, 0, 1]]


def test_oom_after_every_gradient_has_arrived():
    def prepare(trainer, rank):
        failures = [toys.oom()] * rank

        def hook(module, inputs):
            x = inputs[0].clone().requires_grad_()
            return (toys.FailInBackward.apply(x, failures.pop()) if failures else x,)

        trainer.state.model.first.register_forward_pre_hook(hook)

    batches = [make_batch(step, 40) for step in range(2)]
    weights, ranks = run(batches, prepare=prepare)
    toys.assert_close(weights, plain_loop(batches))
    assert ranks[1][0][1][0][:2] == ("oom", "retried")


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_the_failed_graph_is_freed_before_the_retry(phase):
    trainer, seen = make_trainer(), []

    def interfere(hidden):
        assert all(reference() is None for reference in seen[:1])
        seen.append(weakref.ref(hidden))
        if len(seen) == 1 and phase == "forward":
            raise toys.oom()
        return toys.FailInBackward.apply(hidden.square(), toys.oom()) if len(seen) == 1 else hidden

    trainer.state.model.interfere = interfere
    assert trainer.step(make_batch(0, 8)).action == "applied"
    assert len(seen) == 3


def test_a_size_that_keeps_failing_is_remembered_and_probed_rarely():
    trainer, failures, memory = make_trainer(), [], [4]

    def interfere(hidden):
        if len(hidden) > memory[0]:
            failures.append(trainer.state.step)
            raise toys.oom()
        return hidden

    trainer.state.model.interfere = interfere
    batch = make_batch(0, 16, embodiments=1)
    for _ in range(210):
        trainer.step(batch)
    assert failures == [1, 1, 2, 2, 203]
    memory[0], trainer.state.step = 99, 700
    trainer.step(batch)
    assert trainer.state.micro_batch.size() == 8


def test_one_oversized_sample_does_not_shrink_later_steps():
    trainer = make_trainer()
    for step in range(3):
        trainer.step(make_batch(step, 16, {2: toys.HUGE_FORWARD}))
    assert trainer.state.micro_batch.size() is None


@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="needs Linux")
def test_a_real_allocation_failure_is_recovered_from():
    def limit_memory(trainer, rank):
        trainer.state.model.interfere = lambda hidden: (
            hidden + 0 * len(torch.empty(len(hidden), 100 << 20, dtype=torch.uint8))
        )
        if rank == 1:
            used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (used + (650 << 20), resource.RLIM_INFINITY))

    batches = [make_batch(step, 32) for step in range(3)]
    weights, ranks = run(batches, prepare=limit_memory)
    toys.assert_close(weights, plain_loop(batches))
    assert {event[:2] for _, events in ranks[1] for event in events} == {("oom", "retried")}


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_any_other_exception_ends_all_ranks_with_its_traceback(phase):
    def train(rank):
        trainer = make_trainer()

        def buggy_layer(hidden):
            if phase == "backward":
                return toys.FailInBackward.apply(hidden, KeyError("no such joint"))
            raise KeyError("no such joint")

        if rank == 2:
            trainer.state.model.interfere = buggy_layer
        trainer.step(deal(make_batch(0, 9), rank, 3))

    for result in on_ranks(3, train, may_fail=True):
        assert result.type is RunFailed
        assert "Rank 2 failed at step 1" in result.message and "no such joint" in result.message
        assert ("buggy_layer" if phase == "forward" else "in backward") in result.message


@pytest.mark.parametrize(("sizes", "density"), [((5, 3, 0), 0.6), ((1, 33, 0), 1)])
def test_uneven_shares_and_token_counts_of_1_and_99(sizes, density):
    batch = make_batch(0, sum(sizes), density=density)
    batch.masks["left"][0] = [True, False, False]
    batch.tokens["left"] = batch.masks["left"].sum(1)
    shares = [slice(0, sizes[0]), slice(sizes[0], None), slice(0)]

    def train(rank):
        trainer = make_trainer(train={"micro_batch_size": 2})
        trainer.step(batch.take(shares[rank]))
        return weights_of(trainer)

    for weights in on_ranks(3, train):
        toys.assert_close(weights, plain_loop([batch]), 1e-6)


def test_a_step_without_tokens_is_not_a_fault():
    weights, ranks = run([make_batch(0, 8, density=0)], optim=ADAMW)
    toys.assert_identical(weights, plain_loop([]))
    assert ranks == [[("empty", [])]] * 2


def test_a_head_that_no_rank_uses_does_not_drift():
    def train(rank):
        trainer = make_trainer(optim=ADAMW)
        trainer.step(deal(make_batch(0, 30), rank, 2))  # gives every head some momentum
        before = weights_of(trainer)
        batch = deal(make_batch(1, 8, density=1), rank, 2)
        batch.tags["embodiment"][:] = rank
        trainer.step(batch)
        after = weights_of(trainer)
        return [torch.equal(before[f"heads.{n}.weight"], after[f"heads.{n}.weight"]) for n in range(3)], after

    (unchanged, first), (_, second) = on_ranks(2, train)
    assert unchanged == [False, False, True]
    toys.assert_identical(first, second)


@pytest.mark.parametrize(("world_size", "bucket"), [(2, "c10d::alltoall_base_"), (3, "c10d::allreduce_")])
def test_a_healthy_step_adds_one_small_collective_and_reads_the_device_once(world_size, bucket):
    def train(rank):
        trainer = make_trainer(optim=ADAMW, train={"micro_batch_size": 2})
        batch = deal(make_batch(0, 16), rank, world_size)
        trainer.step(batch, upcoming=batch)
        reads = []
        with (
            torch.profiler.profile() as profile,
            mock.patch.object(torch.Tensor, "cpu", lambda tensor: reads.append(1) or tensor),
            mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as ours,
        ):
            trainer.step(batch, upcoming=batch)
        collectives = [event.name for event in profile.events() if event.name.startswith("c10d::")]
        return collectives, ours.call_args.args[0][0].numel(), len(reads)

    for collectives, vote_size, reads in on_ranks(world_size, train):
        assert collectives == [bucket, "c10d::alltoall_base_"]  # the first is DDP's only bucket
        assert vote_size < 20
        assert reads == 1


@pytest.mark.parametrize("few", [1, 64])
def test_sums_are_exact_in_small_groups_and_large(few):
    def add(rank):
        with mock.patch("raytrain_app.engine.parallel.group._FEW", few):
            return [each.tolist() for each in Group().sums([2**40 + rank], [], [np.inf if rank else 0, True])]

    assert on_ranks(3, add) == [[[3 * 2**40 + 3], [], [np.inf, 3]]] * 3


def spiky(step, rows):
    batch = make_batch(step, 16, density=1)
    batch.inputs["y"][rows] = 1e4
    return batch


def test_the_spike_guard_is_off_by_default():
    assert run([*(make_batch(step, 16) for step in range(12)), spiky(12, 3)], 1)[1][0][-1] == ("applied", [])


def test_the_spike_guard_drops_the_sample_behind_a_spike():
    batches = [make_batch(step, 16) for step in range(12)]
    weights, ranks = run([*batches, spiky(12, 3)], guard={"spike_factor": 10})
    toys.assert_close(weights, plain_loop([*batches, spiky(12, 3).take(np.delete(np.arange(16), 3))]))
    assert ranks[1][-1] == ("applied", [("spike", "dropped", [12003])])


def test_a_lasting_rise_in_the_norm_becomes_the_new_normal():
    batches = [*(make_batch(step, 16) for step in range(12)), *[spiky(12, slice(None))] * 8]
    actions = [action for action, _ in run(batches, 1, guard={"spike_factor": 10, "window": 10})[1][0]]
    assert actions[12] == "skipped" and "applied" in actions[13:]


def test_a_cache_that_grew_in_a_failed_pass_stays_grown():
    model = toys.Net()
    model.register_buffer("cache", torch.ones(1), persistent=False)
    buffers = Buffers(model)
    buffers.save()
    model.cache = torch.ones(9)
    buffers.restore()
    assert len(model.cache) == 9


def test_a_loss_that_reaches_no_parameter_is_no_update():
    trainer = make_trainer()
    trainer.state.model.register_forward_hook(lambda model, inputs, output: output.detach())
    assert (trainer.step(make_batch(0, 8)).action, trainer.state.updates) == ("empty", 0)
