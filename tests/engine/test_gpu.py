"""The guarded step on CUDA. These need no Ray."""

import pytest
import torch

from tests.engine.steps import take_steps
from tests.support import toys
from tests.support.ranks import on_ranks
from tests.support.toys import deal, make_batch, make_trainer, plain_loop, weights_of

pytestmark = pytest.mark.gpu


def layouts():
    return [("nccl", 2), ("gloo", 2)]


def device_of(backend, rank):
    return f"cuda:{torch.cuda.current_device()}"


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("bf16", 2e-2), ("fp16", 2e-3)])
def test_the_five_faults(precision, tolerance):
    batches = [make_batch(step, 16, {1: code}) for step, code in enumerate(toys.KINDS)]
    for backend, world_size in layouts():

        def train(rank, backend=backend, world_size=world_size):
            settings = {"precision": precision, "tf32": False, "loss_scale": 2.0**24}
            trainer = make_trainer(device=device_of(backend, rank), train=settings)
            results = take_steps(trainer, [deal(batch, rank, world_size) for batch in batches])
            return [result.discarded_samples for result in results], weights_of(trainer)

        results = on_ranks(world_size, train, backend=backend, deadline=120)
        _, first_rank_weights = results[0]
        for discarded, weights in results:
            assert discarded == [1] * 5
            toys.assert_identical(weights, first_rank_weights)
            toys.assert_close(weights, plain_loop(map(toys.clean, batches)), tolerance)


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_a_real_cuda_oom(phase):
    batches = [make_batch(step, 32) for step in range(3)]
    for backend, world_size in layouts():

        def train(rank, backend=backend, world_size=world_size):
            device = device_of(backend, rank)
            trainer = make_trainer(device=device, train={"precision": "fp32", "tf32": False})
            one_gib_fraction = 2**30 / torch.cuda.get_device_properties(device).total_memory
            torch.cuda.set_per_process_memory_fraction(one_gib_fraction, device)

            def allocate(tensor):
                torch.empty(len(tensor), 150 << 20, dtype=torch.uint8, device=device)

            def interfere(hidden):
                if phase == "forward":
                    allocate(hidden)
                else:
                    hidden.register_hook(allocate)
                return hidden

            if rank == world_size - 1:
                trainer.state.model.interfere = interfere
            events = []
            for batch in batches:
                events += trainer.step(deal(batch, rank, world_size)).events
            return {(event.kind, event.phase, event.action) for event in events}, weights_of(trainer)

        events, weights = on_ranks(world_size, train, backend=backend, deadline=120)[-1]
        assert events == {("oom", phase, "retried")}
        toys.assert_close(weights, plain_loop(batches))


@pytest.mark.parametrize("compiled", [False, True])
def test_prefetched_batches_give_the_same_weights(compiled):
    batches = [make_batch(step, 4096) for step in range(20)]

    def train(rank):
        trainer = make_trainer(device="cuda:0", train={"precision": "fp32", "tf32": False, "compile": compiled})
        take_steps(trainer, batches)
        return weights_of(trainer)

    (weights,) = on_ranks(1, train, deadline=240)
    toys.assert_close(weights, plain_loop(batches), tolerance=1e-4)


@pytest.mark.parametrize("tf32", [True, False])
def test_tf32_follows_the_job(tf32):
    def measure_error(rank):
        make_trainer(device="cuda:0", train={"precision": "fp32", "tf32": tf32})
        matrix = torch.randn(1024, 1024, device="cuda:0")
        return float(((matrix @ matrix).double() - matrix.double() @ matrix.double()).abs().max())

    has_tf32 = torch.cuda.get_device_capability()[0] >= 8
    (error,) = on_ranks(1, measure_error)
    assert (error > 5e-3) == (tf32 and has_tf32)
