"""Models that keep a gathered weight, or a view of one, beyond the call in which they got it."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from raytrain_app.errors import JobError
from tests.engine.parallel.fsdp.test_faults import train
from tests.support import stacks, toys
from tests.support.ranks import on_ranks


class Layer(nn.Linear):
    def __init__(self):
        super().__init__(5, 5)
        self.kept = SimpleNamespace()

    def forward(self, hidden, style):
        if style == "view":
            self.kept.weight = self.weight.T
        elif style == "weight":
            self.kept.weight = self.weight
        elif not hasattr(self.kept, "weight"):
            self.kept.weight = self.weight.detach() if style == "detached_once" else self.weight.T
        return super().forward(hidden).tanh()


class Keeping(nn.Module):
    def __init__(self, style):
        super().__init__()
        self.style = style
        self.first = Layer()
        self.layers = nn.ModuleList(Layer() for _ in range(3))

    def forward(self, x, embodiment):
        layers = [self.first, *self.layers]
        if self.style.endswith("once"):
            # From the second pass on, each weight is used before its layer has been called.
            for layer in layers:
                if not hasattr(layer.kept, "weight"):
                    layer(x, self.style)
            x = sum(x @ layer.kept.weight for layer in layers)
        for layer in layers:
            x = layer(x, self.style)
        return sum(x @ layer.kept.weight for layer in layers)


@pytest.mark.parametrize("style", ["view", "weight", "view_once", "detached_once"])
def test_a_kept_weight_trains_as_in_stock_torch(style):
    batches = [toys.make_batch(step, size, density=1) for step, size in enumerate([6, 1, 5])]
    model = partial(Keeping, style)
    weights, _ = train(batches, world_size=2, model=model)
    toys.assert_close(weights, stacks.plain_loop(model, batches))


@pytest.mark.parametrize("style", ["plain", "checkpoint", "reentrant", "reads"])
def test_autograd_alone_does_not_keep_a_block_in_memory(style):
    def run(rank):
        trainer = stacks.make_trainer(partial(stacks.Stack, style))
        batch = toys.make_batch(0, 6, density=1)
        x, embodiment = torch.tensor(batch.inputs["x"]), torch.tensor(batch.tags["embodiment"])
        units = trainer.replica.parallel._units

        def bytes_in(units):
            return sum(weight.untyped_storage().nbytes() for unit in units for weight in unit.gathered_parameters)

        for is_narrow in (False, True):
            with trainer.task_runner.model_in_use(), torch.autocast("cpu", torch.bfloat16, enabled=is_narrow):
                output = trainer.state.model(x, embodiment)
                assert not bytes_in(units[1:])
                output.sum().backward()
            assert not bytes_in(units)
        trainer.group.any(False)

    on_ranks(2, run)


class Holding(nn.Module):
    """Other objects than its modules hold four of its five weights, or views of them."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(5, 5) for _ in range(5)))
        first, second, third, fourth, _ = (layer.weight for layer in self.layers)
        view = second.detach().T
        first.requires_grad_(False)
        self.in_partial = partial(nn.functional.linear, weight=first)
        self.in_closure = lambda hidden: hidden @ view
        self.helper = SimpleNamespace(weight=third)
        self.layers.register_forward_hook(lambda module, inputs, output: output + inputs[0] @ fourth)

    def forward(self, x, embodiment):
        return self.layers(x) + self.in_partial(x) + self.in_closure(x) + x @ self.helper.weight


def test_a_weight_that_a_closure_or_a_helper_holds_trains_as_in_stock_torch():
    batches = [toys.make_batch(step, 6, density=1) for step in range(3)]
    weights, _ = train(batches, world_size=2, model=Holding)
    toys.assert_close(weights, stacks.plain_loop(Holding, batches))


def test_a_state_dict_that_rearranges_rows_is_refused_at_the_start():
    def model():
        def transpose(module, state_dict, *_):
            state_dict["weight"] = state_dict["weight"].T.contiguous()

        layer = nn.Linear(5, 5)
        layer.register_state_dict_post_hook(transpose)
        return layer

    def run(rank):
        with pytest.raises(JobError, match="rearranges the rows of weight"):
            stacks.make_trainer(model, train={"ema_decay": None})

    on_ranks(2, run)
