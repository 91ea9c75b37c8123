"""`shard: full` on CUDA, with two NCCL ranks."""

import os
from functools import partial

import pytest
import torch
from torch import nn

from raytrain_app.engine.parallel.group import PeerLost
from tests.engine.parallel.fsdp.test_faults import bad_samples, faulty_batches, train, uneven_micro_batches
from tests.support import stacks, toys
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.gpu

FP32 = {"precision": "fp32", "tf32": False}
ON_GPUS = {"world_size": 2, "backend": "nccl", "device": "cuda"}
WIDTH = 4096
LAYER_BYTES = WIDTH * WIDTH * 4


class Wide(nn.Module):
    """Eight layers of 64 MiB. Nothing in it waits for the device."""

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(5, WIDTH)
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(8))
        self.last = nn.Linear(WIDTH, 5)

    def forward(self, x, embodiment):
        hidden = self.first(x)
        for layer in self.layers:
            hidden = hidden + layer(hidden.tanh())
        return self.last(hidden) / 30


def delay_the_device(trainer, rank):
    """The host then runs far ahead, so that a stream which fails to wait for another reads stale values."""
    for layer in trainer.state.model.layers[rank::3]:
        layer.register_forward_pre_hook(lambda *_: torch.cuda._sleep(20_000_000))
        layer.register_full_backward_pre_hook(lambda *_: torch.cuda._sleep(20_000_000))
    apply_update = trainer.state.apply_update

    def apply_late(**arguments):
        torch.cuda._sleep(100_000_000)
        apply_update(**arguments)

    trainer.state.apply_update = apply_late
    uneven_micro_batches(trainer, rank)


@pytest.mark.parametrize("style", ["plain", "reentrant_twice"])
def test_faults_on_either_rank_cost_only_the_bad_samples(style):
    batches = faulty_batches()
    model = partial(stacks.Stack, style)
    weights, dropped = train(batches, prepare=uneven_micro_batches, model=model, train=FP32, **ON_GPUS)
    assert dropped == bad_samples(batches)
    toys.assert_close(weights, stacks.plain_loop(model, batches))


def test_bf16_gives_the_weights_of_an_unsharded_run():
    batches = faulty_batches()[2:6]
    weights, dropped = train(batches, train={"precision": "bf16"}, **ON_GPUS)
    expected, _ = train(batches, train={"precision": "bf16"}, scaling={"shard": "none"}, **ON_GPUS)
    assert dropped == bad_samples(batches)
    toys.assert_close(weights, expected, 1e-3)


def test_stand_ins_wait_for_the_other_streams():
    batches = [toys.make_batch(step, size, density=1) for step, size in enumerate([4, 1, 4, 1])]
    weights, _ = train(batches, prepare=delay_the_device, model=Wide, train=FP32, **ON_GPUS)
    toys.assert_close(weights, stacks.plain_loop(Wide, batches))


def test_a_pass_holds_few_blocks_and_never_waits_for_the_device():
    def run(rank):
        trainer = stacks.make_trainer(Wide, device="cuda", train={"precision": "bf16"})
        parallel = trainer.replica.parallel
        x = torch.ones(2, 5, device="cuda")
        for mode in ("default", "error"):
            torch.cuda.reset_peak_memory_stats()
            at_rest = torch.cuda.memory_allocated()
            torch.cuda.set_sync_debug_mode(mode)
            parallel.zero_grad(will_accumulate=True, is_local=False)
            for _ in range(1 + rank):
                with parallel.running_pass():
                    with trainer.precision.autocast():
                        output = trainer.state.model(x, None)
                    output.sum().backward()
            parallel.finalize_backward()
            squared_norm = parallel.squared_norm()
            torch.cuda.set_sync_debug_mode("default")
        return squared_norm.item(), (torch.cuda.max_memory_allocated() - at_rest) / LAYER_BYTES

    (first_norm, first_peak), (second_norm, second_peak) = on_ranks(2, run, backend="nccl")
    assert 0 < first_norm == second_norm
    assert max(first_peak, second_peak) < 7


def test_running_out_of_cuda_memory_inside_the_hooks_of_fsdp_changes_nothing():
    """Rank 1 has room for only so many layers in a step's first try, which fails at another allocation each time."""
    room_in_layers = [0.5, 1.5, 2.5, 3.5]
    batches = [toys.make_batch(step, 8, density=1) for step in range(len(room_in_layers))]

    def run(rank):
        trainer = stacks.make_trainer(Wide, device="cuda", train=FP32)
        total_bytes = torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory
        describe_error = trainer.task_runner.describe_error

        def make_room(*arguments):
            torch.cuda.set_per_process_memory_fraction(1.0)
            return describe_error(*arguments)

        trainer.task_runner.describe_error = make_room
        events = []
        for batch, room in zip(batches, room_in_layers, strict=True):
            trainer.state.micro_batch.learnt = None
            torch.cuda.empty_cache()
            if rank == 1:
                limit = torch.cuda.memory_reserved() + room * LAYER_BYTES
                torch.cuda.set_per_process_memory_fraction(limit / total_bytes)
            events += trainer.step(toys.deal(batch, rank, 2)).events
        torch.cuda.set_per_process_memory_fraction(1.0)
        return [(event.kind, event.action, event.phase) for event in events], stacks.whole_weights(trainer)

    _, (events, weights) = on_ranks(2, run, backend="nccl")
    assert set(events) == {("oom", "retried", "forward"), ("oom", "retried", "backward")}
    toys.assert_close(weights, stacks.plain_loop(Wide, batches))


def test_a_peer_that_dies_in_the_backward_pass_raises_peer_lost():
    def die(*_):
        torch.cuda.synchronize()
        os._exit(1)

    def run(rank):
        trainer = stacks.make_trainer(device="cuda", train=FP32)
        if rank == 0:
            trainer.state.model.blocks[1].up.register_full_backward_hook(die)
        trainer.step(toys.deal(toys.make_batch(0, 8), rank, 2))

    _, survivor = on_ranks(2, run, backend="nccl", may_fail=True, deadline=60)
    assert survivor.type is PeerLost, survivor.traceback
