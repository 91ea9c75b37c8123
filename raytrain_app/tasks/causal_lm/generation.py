"""Checks what `predict` is given, and continues a prompt token by token."""

import math
from collections.abc import Collection, Mapping, Sequence
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from raytrain_app.core.contract import Noise
from raytrain_app.errors import JobError, suggest_nearest
from raytrain_app.integrations.huggingface import describe_failure
from raytrain_app.tasks.causal_lm.forward import ModelCaller

_INPUT_NAMES = ("input_ids", "text", "messages", "max_new_tokens", "temperature", "seed")


def check_options(max_new_tokens: Any, temperature: Any, seed: Any, unknown_names: Collection[str]) -> None:
    if unknown_names:
        name = min(unknown_names)
        raise JobError(f"predict has no input called {name}. {suggest_nearest(name, _INPUT_NAMES)}")
    if not _is_whole_number(max_new_tokens) or max_new_tokens < 0:
        raise JobError(f"max_new_tokens is {max_new_tokens!r}. It must be a whole number, 0 or more.")
    is_number = isinstance(temperature, Real | Tensor)
    if not is_number or not 0 <= float(temperature) < math.inf:
        raise JobError(f"temperature is {temperature!r}. It must be a number, 0 or more.")
    if seed is not None and not isinstance(seed, Integral):
        raise JobError(f"seed is {seed!r}. It must be a whole number, or None.")


def as_token_ids(input_ids: Any) -> list[int]:
    """Converts one sequence of whole numbers, which may be an array or a tensor, to a list."""
    try:
        values = list(input_ids)
    except TypeError:
        values = [None]
    if isinstance(input_ids, str | Mapping) or not all(map(_is_whole_number, values)):
        raise JobError("input_ids must be one flat sequence of whole numbers. Pass a string as text.")
    return [int(value) for value in values]


def _is_whole_number(value: Any) -> bool:
    try:
        return not isinstance(value, str) and bool(int(value) == value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return False


def check_messages(messages: Any) -> None:
    is_list = isinstance(messages, list | tuple)
    if not is_list or not messages or not all(isinstance(each, Mapping) and "role" in each for each in messages):
        raise JobError('messages must be one conversation, such as [{"role": "user", "content": "Hello"}].')


def check_range(prompt: Sequence[int], vocab_size: int | None) -> None:
    for token_id in prompt:
        if token_id < 0 or (vocab_size is not None and token_id >= vocab_size):
            known = "" if vocab_size is None else f", which is 0 to {vocab_size - 1}"
            raise JobError(f"The prompt has the token id {token_id}. That is out of the model's range{known}.")


def generate(
    caller: ModelCaller,
    prompt: Sequence[int],
    *,
    max_new_tokens: int,
    temperature: float,
    seed: int | None,
    stop_ids: Collection[int | None],
    context_length: int | None,
) -> list[int]:
    """Returns the new ids, up to and including any of `stop_ids`. The model sees the last `context_length` tokens."""
    device = next(caller.model.parameters()).device
    noise = Noise.seeded(seed, rows=1, device=device)
    new_ids: list[int] = []
    while len(new_ids) < max_new_tokens:
        context = [*prompt, *new_ids]
        if context_length:
            context = context[-context_length:]
        try:
            logits = caller(torch.tensor([context], device=device)).logits
        except (IndexError, RuntimeError) as error:
            raise JobError(
                f"The model failed on {len(context)} tokens with ids up to {max(context)}: {describe_failure(error)}. "
                "Check that the prompt and max_new_tokens fit its vocabulary and its context."
            ) from error
        token_id = _sample_token(logits[0, -1], temperature, noise)
        new_ids.append(token_id)
        if token_id in stop_ids:
            break
    return new_ids


def _sample_token(logits: Tensor, temperature: float, noise: Noise) -> int:
    """Draws a token from `softmax(logits / temperature)` by the Gumbel-max trick, which also works at temperature 0."""
    uniform = noise.uniform(len(logits))[0]
    gumbel = -torch.log(-torch.log(uniform))
    return int((logits + temperature * gumbel).argmax())
