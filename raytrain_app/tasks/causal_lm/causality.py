"""Finds out whether a model sees the future, by changing later tokens and watching the logits of earlier ones."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from raytrain_app.core.preview import preserved_generators
from raytrain_app.core.tracing import reads_values
from raytrain_app.tasks.causal_lm.forward import ModelCaller

# Each of three copies of the sequence is changed from one of these offsets on. They are odd, so that they fall inside
# the blocks of a model that mixes tokens in blocks.
_CUT_OFFSETS = (3, 5, 7)
PROBE_LENGTH = 8
# Earlier logits count as moved if they move by this share of how far the logits of the changed tokens do. A fresh
# BERT with 8 channels is at 1e-3, and rounding in fp32 is at 1e-6.
_MIN_LEAK = 1e-4
# They must also move this many times as far as those of a copy that was not changed at all.
_MIN_LEAK_OVER_NOISE = 10
_PERTURBATION = 0.05


class Dependence(NamedTuple):
    """Which tokens a position's logits depend on."""

    on_later_tokens: bool
    on_own_token: bool


def measure_dependence(caller: ModelCaller, input_ids: Tensor, other_ids: Tensor, first: int = 0) -> Dependence:
    """Probes one sequence, whose logits matter from the position `first` on. `other_ids` differs from it everywhere."""
    length = len(input_ids)
    cuts = [min(first + offset, length - 1) for offset in _CUT_OFFSETS]
    original = input_ids.repeat(len(cuts) + 1, 1)
    # The last copy stays as it is.
    changed = original.clone()
    for row, cut in enumerate(cuts):
        changed[row, cut:] = other_ids[cut:]

    counted_cuts = [cut - first for cut in cuts]
    with _without_constant_parameters(caller.model), _without_tf32():
        after = _finite_logits(caller, changed, first)
        # Most models treat all rows of a batch alike, so that the last copy can clear them in this one pass.
        dependence = _judge(after - after[-1], counted_cuts)
        if dependence.on_later_tokens:
            # Each row may have drawn other random numbers, so each is compared with the same row of another pass.
            dependence = _judge(after - _finite_logits(caller, original, first), counted_cuts)
    return dependence


def _judge(differences: Tensor, cuts: list[int]) -> Dependence:
    """Takes the change in the logits of each copy, and the position from which that copy's tokens were changed."""
    movement = differences.norm(dim=-1).cpu()
    # The unchanged copy shows how much other rows move a row's logits through rounding, as in a mixture of experts.
    noise = _MIN_LEAK_OVER_NOISE * movement[-1].max()
    leak_count = 0
    sees_own_token = False
    for row, cut in enumerate(cuts):
        threshold = max(_MIN_LEAK * movement[row].max(), noise)
        leak_count += bool((movement[row, :cut] > threshold).any())
        sees_own_token |= bool(movement[row, cut] > threshold)
    # In a single copy, rounding may have tipped a router's choice between two experts.
    return Dependence(on_later_tokens=leak_count > 1, on_own_token=sees_own_token)


def _finite_logits(caller: ModelCaller, input_ids: Tensor, first: int) -> Tensor:
    """Every call draws the same random numbers. A model may rule tokens out with logits of minus infinity."""
    with preserved_generators(input_ids.device):
        logits = caller(input_ids).logits
    return logits[:, first:].nan_to_num(nan=0.0, posinf=0.0, neginf=0.0)


def _without_constant_parameters(model: nn.Module) -> AbstractContextManager[Any]:
    """Returns a context in which the trained parameters that start as one repeated value have noise added.

    A head or a gate that starts at zero hides what the model will see after its first update.
    """
    # A sharded parameter has a class of its own, and must not be written to.
    is_writable = all(type(each) is nn.Parameter for each in model.parameters() if each.requires_grad)
    return _with_noise_in_place(model) if is_writable else _WithNoisyArguments()


class _WithNoisyArguments(TorchFunctionMode):
    """Hands each call a noisy copy of any constant parameter. Unlike a write, that does not reach scripted code."""

    def __init__(self) -> None:
        super().__init__()
        # Only each parameter's seed is kept, since a sharded model has no room for all the copies.
        self._seeds: dict[Tensor, int | None] = {}

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if not reads_values(func):
            return func(*args, **kwargs)
        return func(*map(self._with_noise, args), **{name: self._with_noise(value) for name, value in kwargs.items()})

    def _with_noise(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._with_noise, value))
        if not isinstance(value, nn.Parameter):
            return value
        if value not in self._seeds:
            self._seeds[value] = len(self._seeds) if _is_constant(value) else None
        if (seed := self._seeds[value]) is None:
            return value
        noise = torch.randn(value.shape, generator=torch.Generator().manual_seed(seed))
        return value + _PERTURBATION * noise.to(value.device, value.dtype)


@contextmanager
def _with_noise_in_place(model: nn.Module) -> Iterator[None]:
    generator = torch.Generator().manual_seed(0)
    constants = [(each.data, each.data.flatten()[0].clone()) for each in model.parameters() if _is_constant(each)]
    try:
        for values, _ in constants:
            noise = torch.randn(values.shape, generator=generator)
            values.add_(noise.to(values), alpha=_PERTURBATION)
        yield
    finally:
        for values, constant in constants:
            values.fill_(constant)


def _is_constant(parameter: nn.Parameter) -> bool:
    if not parameter.requires_grad or not parameter.numel():
        return False
    values = parameter.detach().flatten()
    # Comparing the two ends first saves reading nearly every parameter in full.
    return bool(values[0] == values[-1]) and bool((values == values[0]).all())


@contextmanager
def _without_tf32() -> Iterator[None]:
    """TF32 rounds so coarsely that it could pass for a leak."""
    matmul = torch.backends.cuda.matmul
    was_allowed = matmul.allow_tf32
    matmul.allow_tf32 = False
    try:
        yield
    finally:
        matmul.allow_tf32 = was_allowed
