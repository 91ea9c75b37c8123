"""Runs the optimiser that a user's factory returns, about which nothing is assumed."""

import hashlib
import math
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from raytrain_app.config.resolved import ResolvedOptim
from raytrain_app.core.contract import seed_everything
from raytrain_app.core.preview import preserved_generators
from raytrain_app.engine.memory import is_oom
from raytrain_app.engine.optim.custom_state import StateCodec
from raytrain_app.engine.optim.factory import call_factory, require_all_parameters, require_usable
from raytrain_app.engine.optim.groups import Group
from raytrain_app.engine.parallel.group import RankError
from raytrain_app.errors import JobError
from raytrain_app.utils.user_code import summarise_traceback


class OptimizerFailed(Exception):
    """A user's optimiser raised an exception in an update, which it may have left half done.

    The other ranks are not told, and may not have failed. This is therefore not a RunFailed.
    """


class CustomOptimizer:
    """The factory is called again whenever the weights have been replaced, because an optimiser may copy them."""

    def __init__(self, groups: Sequence[Group], settings: ResolvedOptim, seed: int) -> None:
        self._groups = groups
        self._settings = settings
        self._seed = seed
        self._parameters = {name: parameter for group in groups for name, parameter in group.parameters.items()}
        self._device = next(iter(self._parameters.values())).device
        self._has_stepped = False
        self.optimizers: list[Optimizer] = []
        self._build()
        first_generators = self._codec.generator_states
        if first_generators:
            self._build()
        if first_generators != self._codec.generator_states:
            raise JobError(
                f"optim.name: {settings.name} makes a random generator without a seed, so each worker would take "
                "other steps. Seed it, or draw from the global generators of torch, NumPy or Python."
            )

    def scheduled_groups(self) -> list[tuple[dict[str, Any], float]]:
        """Returns torch's parameter groups, each with its learning rate at the peak of the schedule."""
        if not self._has_stepped:
            # `run.init_from` is read after the trainer has been built.
            self._build()
        return list(zip(self.optimizers[0].param_groups, self._peak_lrs, strict=True))

    def step(self, update: int) -> None:
        # The gradients are views of DDP's buckets. The optimiser gets copies, which it may keep, change or replace.
        gradients = [(parameter, parameter.grad) for parameter in self._parameters.values()]
        for parameter, gradient in gradients:
            parameter.grad = None if gradient is None else gradient.clone()
        self._seed_generators(update)
        with _errors_as(OptimizerFailed, f"optim.name: in update {update + 1:,}, {self._settings.name} raised"):
            self.optimizers[0].step()
        for parameter, gradient in gradients:
            parameter.grad = gradient
        if not self._has_stepped:
            self._has_stepped = True
            # This raises now for state that cannot be stored, and not at the first checkpoint.
            self._codec.save()

    def state_tensors(self) -> list[Tensor]:
        """Returns one scalar, which is NaN if the state holds a NaN. An infinity may be meant, as in a minimum."""
        has_nan = self._has_stepped and self._codec.has_nan()
        return [torch.tensor(math.nan if has_nan else 0.0, device=self._device)]

    def state_dict(self) -> dict[str, Any]:
        return self._codec.save() if self._has_stepped else {}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._build()
        self._has_stepped = "optimizer" in state_dict
        if self._has_stepped:
            self._decode(state_dict)

    def _decode(self, state_dict: Mapping[str, Any]) -> None:
        self._codec.load(state_dict)

    def _build(self) -> None:
        name = self._settings.name
        # The earlier state is freed first, since there may not be room for two.
        self.optimizers = []
        vars(self).pop("_codec", None)
        with preserved_generators(self._device), torch.enable_grad():
            self._seed_generators(update=-1)
            with _errors_as(JobError, f"optim.name: {name} raised"):
                optimizer = call_factory(self._groups, self._settings)
        require_usable(optimizer, name)
        require_all_parameters(optimizer, self._groups, name)
        self.optimizers = [optimizer]
        self._peak_lrs = [float(group["lr"]) for group in optimizer.param_groups]
        self._codec = StateCodec(optimizer, self._parameters)

    def _seed_generators(self, update: int) -> None:
        """Every rank, and a resumed run, then draws the same numbers. The next forward pass seeds them anew."""
        digest = hashlib.sha256(f"optimizer/{self._seed}/{update}".encode()).digest()
        seed = int.from_bytes(digest[:7])
        seed_everything(seed)
        if self._device.type == "cuda":
            torch.cuda.default_generators[self._device.index or 0].manual_seed(seed)


@contextmanager
def _errors_as(exception_type: type[Exception], heading: str) -> Iterator[None]:
    """Words an exception from the user's code, unless it is about the machine and not the job."""
    try:
        yield
    except Exception as error:
        is_worded = isinstance(error, JobError) and exception_type is JobError
        if is_worded or is_oom(error) or RankError.from_exception(error).is_transient:
            raise
        summary = summarise_traceback("".join(traceback.format_exception(error)))
        raise exception_type(f"{heading} {summary}") from error
