"""A stack of blocks that is awkward to shard, and the means to train it under `shard: full` and in stock torch."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from raytrain_app.config.schema import TaskSettings
from raytrain_app.engine.guard import buffers
from raytrain_app.engine.loop import Trainer
from raytrain_app.engine.trainer_io import TrainerIO
from tests.support import toys

# Neither 2 nor 3 ranks divide this.
WIDTH = 7


class Block(nn.Module):
    """It has a parameter of its own, which FSDP packs after those of its children, and one with a single row."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.rand(1, WIDTH) + 0.5)
        self.up = nn.Linear(WIDTH, 11)
        self.down = nn.Linear(11, WIDTH)
        # Only the samples of one robot use this.
        self.adapter = nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, hidden, embodiment, code=None):
        inner = self.up(hidden * self.gain)
        if code is not None:
            inner = toys.spoil(inner, code)
        hidden = hidden + self.down(inner.tanh())
        if (embodiment == 1).any():
            hidden = hidden + (embodiment == 1)[:, None] * self.adapter(hidden)
        return hidden


class Stack(nn.Module):
    """Fails in its second block. Its third is frozen, and its last runs only for the samples of one robot.

    `style` says how the blocks are called.
    """

    def __init__(self, style="plain"):
        super().__init__()
        self.style = style
        self.scale = nn.Parameter(torch.tensor(0.9))
        self.first = nn.Linear(4, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(5))
        self.blocks[2].requires_grad_(False)
        self.blocks[3].up.requires_grad_(False)
        self.heads = nn.ModuleDict({name: nn.Linear(WIDTH, 5) for name in "abc"})
        self.heads["c"].weight = self.heads["a"].weight

    def forward(self, x, embodiment):
        hidden = self.first(x[:, 1:]) * self.scale
        for index, block in enumerate(self.blocks[:-1]):
            hidden = self.call(block, hidden, embodiment, x[:, 0] if index == 1 else None)
        if "twice" in self.style:
            hidden = self.call(self.blocks[0], hidden, embodiment, None)
        if (embodiment == 2).any():
            hidden = torch.where((embodiment == 2)[:, None], self.blocks[-1](hidden, embodiment), hidden)
        output = torch.zeros(len(x), 5, device=x.device)
        for index in embodiment.unique().tolist():
            rows = embodiment == index
            output[rows] = self.heads["abc"[index]](hidden[rows]).float()
        return output

    def call(self, block, hidden, *rest):
        if "reentrant" in self.style:
            return checkpoint(block, hidden, *rest, use_reentrant=True)
        if self.style == "checkpoint":
            return checkpoint(block, hidden, *rest, use_reentrant=False)
        if self.style == "no_hooks":
            return block.forward(hidden, *rest)
        if self.style == "reads":
            return block(hidden, *rest) + 0.1 * block.down(block.up(hidden)) * next(block.parameters()).mean()
        return block(hidden, *rest)


def make_trainer(model=Stack, task=toys.ToyTask, device="cpu", model_args=None, **sections):
    """Returns a trainer under `shard: full`, in which even the smallest frozen weights are sharded."""
    buffers.MAX_REPLICATED_BYTES = 0
    task_class = type("Task", (task,), {"default_model": staticmethod(model)})
    task = task_class(TaskSettings(use="toy", model_args=model_args or {}), toys.SPEC)
    job = toys.make_job(**{"scaling": {"shard": "full"}} | sections)
    index = torch.cuda.current_device() if device == "cuda" else None
    return Trainer(task, job, torch.device(device, index), TrainerIO(lambda step: []))


def whole_weights(trainer):
    """Reads the weights as a callback would. Every rank must call it."""
    with trainer.task_runner.model_in_use():
        weights = {name: tensor.to("cpu", copy=True) for name, tensor in trainer.state.model.state_dict().items()}
    trainer.group.wait_until_idle()
    return weights


def plain_loop(model, batches, loss=toys.plain_loss):
    """Returns the weights that stock torch reaches in one process, on the clean rows of whole batches."""
    torch.manual_seed(0)
    model = model()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for batch in batches:
        optimizer.zero_grad()
        loss(model, toys.clean(batch)).backward()
        optimizer.step()
    return model.state_dict()
