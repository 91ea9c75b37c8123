"""Works out from a model's shapes how much memory one worker needs under each `scaling.shard`.

The state is the weights, the buffers, the gradients, the optimiser's state and the EMA. Activations are not counted,
and nor are the few buffers of a fixed size, such as the 25 MiB through which ranks exchange rows.
"""

import heapq
import math
from collections import Counter
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from raytrain_app.config.optim import Optim
from raytrain_app.config.schema import Job
from raytrain_app.engine.optim.groups import group_parameters
from raytrain_app.engine.parallel.blocks import find_blocks, root_parameters
from raytrain_app.engine.parallel.whole import whole_parameters
from raytrain_app.engine.precision import choose_precision
from raytrain_app.finetune.frozen import frozen_dtype, narrowable_parameters

SHARD_SETTINGS = ("none", "optimizer", "full")


class _Parameter(NamedTuple):
    rows: int
    row_bytes: int
    is_trained: bool
    # The optimiser keeps this many tensors of the parameter's size.
    moments: int
    # The optimiser needs all rows, so one worker of a sharded run steps it.
    has_owner: bool
    # Every worker keeps it whole under `shard: full`.
    is_whole: bool


class Unit(NamedTuple):
    """The sizes of the sharded weights that are gathered together, and of their gradients."""

    weight_bytes: int
    gradient_bytes: int


@dataclass(frozen=True)
class StateSize:
    # This counts the parameters that are alike.
    parameters: Counter[_Parameter]
    buffer_bytes: int
    has_ema: bool
    # A user's optimiser is given a copy of the gradients.
    copies_gradients: bool
    root: Unit
    blocks: list[Unit]

    @classmethod
    def of(cls, model: nn.Module, job: Job, device: torch.device) -> "StateSize":
        """The model must have its adapters. It may be on `meta`, and need not have its types for training yet."""
        dtype = frozen_dtype(job.finetune, choose_precision(job.train.precision, device))
        narrowed = narrowable_parameters(model)

        def bytes_of(tensor: Tensor) -> int:
            if tensor.layout != torch.strided:
                return 0
            float_size = dtype.itemsize if tensor in narrowed else torch.float32.itemsize
            return tensor.numel() * (float_size if tensor.is_floating_point() else tensor.element_size())

        whole = whole_parameters(model)
        groups = group_parameters(model, job.optim).groups
        optimizers = {parameter: group.optimizer for group in groups for parameter in group.parameters.values()}
        parameters: Counter[_Parameter] = Counter()
        for parameter in model.parameters():
            rows = max(1, len(parameter)) if parameter.ndim else 1
            optimizer = optimizers.get(parameter)
            entry = _Parameter(
                rows=rows,
                row_bytes=bytes_of(parameter) // rows,
                is_trained=parameter.requires_grad,
                moments=0 if optimizer is None else _moment_count(optimizer, job.optim),
                has_owner=optimizer not in (None, "adamw", "sgd"),
                is_whole=parameter in whole,
            )
            parameters[entry] += 1

        def unit_of(members: list[nn.Parameter]) -> Unit:
            sharded = [parameter for parameter in members if parameter not in whole]
            return Unit(sum(map(bytes_of, sharded)), sum(bytes_of(each) for each in sharded if each.requires_grad))

        blocks = find_blocks(model, job.scaling.blocks if job.scaling.shard == "full" else ()).values()
        units = [unit_of(list(block.parameters())) for block in blocks]
        return cls(
            parameters=parameters,
            buffer_bytes=sum(map(bytes_of, model.buffers())),
            has_ema=job.train.ema_decay is not None,
            copies_gradients=not job.optim.is_built_in,
            root=unit_of(root_parameters(model, blocks)),
            blocks=[unit for unit in units if unit.weight_bytes],
        )

    @property
    def weight_bytes(self) -> int:
        return sum(each.rows * each.row_bytes * count for each, count in self.parameters.items())

    @property
    def reserve_bytes(self) -> int:
        """Under `full`, a worker that stands in for a collective does so from a buffer of this size."""
        return max(unit.weight_bytes for unit in (self.root, *self.blocks))

    def at_least(self) -> "StateSize":
        """Leaves out the state of a user's optimiser, which may be next to nothing, as Adafactor's is."""
        if not self.copies_gradients:
            return self
        parameters: Counter[_Parameter] = Counter()
        for each, count in self.parameters.items():
            parameters[each._replace(moments=0)] += count
        return replace(self, parameters=parameters)

    def state_bytes(self, shard: str, workers: int) -> int:
        """Returns what the fullest worker holds between two steps."""
        if workers == 1:
            shard = "none"
        total = self.buffer_bytes
        # These are the sizes of what single workers hold for the tensors that they own.
        owned = []
        for each, count in self.parameters.items():
            all_rows = each.rows * each.row_bytes
            own_rows = math.ceil(each.rows / workers) * each.row_bytes
            is_replicated = shard == "none" or (shard == "full" and each.is_whole)
            held = own_rows if shard == "full" and not is_replicated else all_rows
            total += count * held * (2 if each.is_trained else 1)
            if not each.is_trained:
                continue
            moments = each.moments + self.copies_gradients
            if is_replicated or not each.has_owner:
                total += count * (all_rows if is_replicated else own_rows) * (moments + self.has_ema)
            elif shard == "optimizer":
                owned += [all_rows * (moments + self.has_ema)] * count
            else:
                # The owner also keeps a copy of the weights.
                owned += [all_rows * (moments + 1)] * count
                total += count * own_rows * self.has_ema
        # Each tensor, from the largest down, goes to the worker that holds least.
        loads = [0] * workers
        for owned_bytes in sorted(owned, reverse=True):
            heapq.heapreplace(loads, loads[0] + owned_bytes)
        return total + max(loads)

    def gathered_bytes(self, shard: str, workers: int) -> int:
        """Returns about how much a step adds to the state for the weights that it gathers, and for their gradients."""
        if shard != "full" or workers == 1:
            return 0
        root = self.root
        block = max(self.blocks, default=Unit(0, 0))
        # A block is gathered while the one before it runs, and each passes through a buffer. So does a gradient.
        in_a_block = root.gradient_bytes + 4 * block.weight_bytes + 2 * block.gradient_bytes
        in_the_root = max(root.weight_bytes, 2 * root.gradient_bytes)
        return self.reserve_bytes + root.weight_bytes + max(in_a_block, in_the_root)

    def peak_bytes(self, shard: str, workers: int) -> int:
        return self.state_bytes(shard, workers) + self.gathered_bytes(shard, workers)

    def checkpoint_bytes(self, *, has_base: bool) -> int:
        """The checkpoints of a job that fine-tunes leave out its base."""
        return sum(
            count * each.rows * each.row_bytes * (1 + each.moments + self.has_ema if each.is_trained else not has_base)
            for each, count in self.parameters.items()
        )


def _moment_count(optimizer: str, settings: Optim) -> int:
    """A user's optimiser is taken to hold as much as AdamW."""
    if optimizer == "sgd":
        return int(settings.turns_on("momentum"))
    if optimizer == "muon":
        return 1
    return 3 if settings.turns_on("amsgrad") else 2


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if count < 1000:
            return f"{count:.3g} {unit}"
        count /= 1024
    return f"{count:.3g} GiB" if count < 1000 else f"{count:,.0f} GiB"
