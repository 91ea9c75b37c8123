"""`train.compile` compiles block by block, so that gradients are reduced while the backward pass goes on."""

import copy
import inspect
from functools import partial

import pytest
import torch
from torch import nn
from torch.profiler import profile

from raytrain_app.engine import loop
from raytrain_app.engine.compiling import blocks_to_compile, compile_model
from raytrain_app.engine.trainer_io import TrainerIO
from raytrain_app.models.denoiser import Denoiser
from raytrain_app.models.mlp import Mlp
from raytrain_app.models.text import HashedWords
from raytrain_app.models.transformer import Transformer
from tests.support import toys
from tests.support.probing import FunctionTask, make_batch, train
from tests.support.ranks import on_ranks

COMPILED = {"compile": "aot_eager"}


def graph_count():
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def products_after_first_reduction(rank, shard):
    """Counts the matrix products that a step runs after it has begun to reduce its gradients."""
    # The gradients take 37 MiB, which is more than one of DDP's buckets.
    task = FunctionTask(partial(Mlp, (4,), (5,), width=896, depth=6))
    job = toys.make_job(train=COMPILED, scaling={"shard": shard})
    trainer = loop.Trainer(task, job, torch.device("cpu"), TrainerIO(lambda step: []))
    trainer.step(toys.deal(make_batch(0), rank, 2))
    with profile() as profiler:
        trainer.step(toys.deal(make_batch(1), rank, 2))
    events = sorted(profiler.events(), key=lambda event: event.time_range.start)
    names = [event.name for event in events]
    backward_names = names[names.index("CompiledFunctionBackward") :]
    first_reduction = next(index for index, name in enumerate(backward_names) if name.startswith("c10d::"))
    return backward_names[first_reduction:].count("aten::mm")


@pytest.mark.slow
@pytest.mark.parametrize("shard", ["none", "optimizer"])
def test_a_bucket_is_reduced_before_the_backward_pass_ends(shard):
    def run(rank):
        return products_after_first_reduction(rank, shard), graph_count()

    for product_count, graphs in on_ranks(2, run):
        # The input layer takes one product, and each block takes four.
        assert product_count > 4
        # The blocks share one graph.
        assert graphs == 1


@pytest.mark.slow
def test_no_bucket_is_reduced_early_if_the_model_is_compiled_whole():
    def run(rank):
        loop.blocks_to_compile = lambda model, patterns: []
        return products_after_first_reduction(rank, "none")

    assert on_ranks(2, run) == [0, 0]


class Spoiled(Mlp):
    """Obeys the fault codes between its two blocks."""

    def __init__(self):
        super().__init__((4,), (5,), width=8)

    def forward(self, x):
        hidden = self.trunk[0](self.encode(x[:, 1:]))
        return self.decode(self.trunk[1](toys.spoil(hidden, code=x[:, 0])))


CODES = [toys.CLEAN, toys.NAN_LOSS, toys.NAN_GRAD, toys.HUGE_FORWARD, toys.HUGE_BACKWARD]


def train_with_faults(rank, world_size, keys, *, steps=None, folder=None):
    task = FunctionTask(Spoiled, lambda model, samples: (model(samples["x"]) - samples["y"]).square().mean(dim=1))
    return train(
        task,
        steps=steps or len(CODES),
        batch_fn=lambda step: toys.deal(make_batch(step, codes={3: CODES[step % 1000]}), rank, world_size),
        folder=folder,
        train={"ema_decay": 0.9} | keys,
        ofu={"peak_tflops": 1},
    ).trainer


@pytest.mark.slow
def test_faults_leave_the_weights_the_ema_and_the_flops_of_eager_training():
    def run(rank, keys):
        trainer = train_with_faults(rank, 2, keys)
        assert trainer.meter.counts["guard/samples_dropped"] == 4
        assert bool(graph_count()) == bool(keys)
        flops = trainer._flops._measure(make_batch(0), torch.arange(4).numpy(), warn=pytest.fail)
        return toys.weights_of(trainer), toys.weights_of(trainer, "ema"), flops

    eager, _ = on_ranks(2, partial(run, keys={}))
    for weights, ema, flops in on_ranks(2, partial(run, keys=COMPILED)):
        toys.assert_close(weights, eager[0], 1e-6)
        toys.assert_close(ema, eager[1], 1e-6)
        assert flops == eager[2] > 0


@pytest.mark.slow
def test_a_compiled_run_resumes_on_more_ranks_with_the_weights_of_eager_training(tmp_path):
    def run(rank, **keys):
        trainer = train_with_faults(rank, **keys)
        return trainer.attempt.step, bool(graph_count()), toys.weights_of(trainer), toys.weights_of(trainer, "ema")

    ((_, _, eager_weights, eager_ema),) = on_ranks(1, partial(run, world_size=1, keys={}))
    on_ranks(2, partial(run, world_size=2, keys=COMPILED, steps=2, folder=tmp_path))
    for first_step, is_compiled, weights, ema in on_ranks(
        3, partial(run, world_size=3, keys=COMPILED, folder=tmp_path)
    ):
        assert first_step == 2
        assert is_compiled
        toys.assert_close(weights, eager_weights, 1e-6)
        toys.assert_close(ema, eager_ema, 1e-6)


def scripted():
    model = Mlp((4,), (5,))
    model.trunk = nn.Sequential(*map(torch.jit.script, model.trunk))
    return model


def mostly_outside_its_blocks():
    return Mlp((4096,), (5,), width=8)


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
@pytest.mark.parametrize(
    ("factory", "patterns", "expected"),
    [
        (partial(Mlp, (4,), (5,)), [], ["trunk.0", "trunk.1"]),
        (partial(Transformer, 50_000, width=8, depth=1), [], ["layers.0", "layers.1"]),
        (partial(Denoiser, (3, 8, 8), None, depth=2), [], ["blocks.0", "blocks.1"]),
        (scripted, [], ["trunk.0", "trunk.1"]),
        (toys.relu_net, [], []),
        (toys.TableNet, [], []),
        (mostly_outside_its_blocks, [], []),
        (mostly_outside_its_blocks, ["trunk.1"], ["trunk.1"]),
    ],
)
def test_which_modules_are_compiled(factory, patterns, expected):
    model = factory()
    blocks = blocks_to_compile(model, patterns)
    assert [name for name, module in model.named_modules() if module in blocks] == expected


def test_a_model_without_blocks_is_compiled_whole_and_a_copy_of_it_uses_its_own_weights():
    def run(rank):
        model = toys.relu_net()
        signature = inspect.signature(model.forward)
        compile_model(model, blocks_to_compile(model), "eager")
        assert inspect.signature(model.forward) == signature
        x = torch.ones(2, 5)
        assert model(x).all()
        assert graph_count() == 1

        teacher = copy.deepcopy(model)
        for parameter in teacher.parameters():
            nn.init.zeros_(parameter)
        assert not teacher(x).any()
        assert model(x).all()

    on_ranks(1, run)


def test_a_models_copy_to_the_device_stays_out_of_the_graph():
    def run(rank):
        model = HashedWords(width=4)
        expected = model(["lift the cube"])
        names = set()

        def record_calls(graph, inputs):
            names.update(node.name for node in graph.graph.nodes if node.op.startswith("call"))
            return graph

        compile_model(model, [], record_calls)
        torch.testing.assert_close(model(["lift the cube"]), expected)
        return names

    (names,) = on_ranks(1, run)
    assert "linear" in names
    assert "to" not in names
