"""Examines a built language model on a few tokens, for the faults that would show in no error."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from raytrain_app.core.contract import Samples
from raytrain_app.core.notes import Note, correction
from raytrain_app.core.preview import preserved_generators
from raytrain_app.core.tokens import IGNORE_INDEX
from raytrain_app.errors import JobError, format_list
from raytrain_app.integrations import recognition
from raytrain_app.integrations.huggingface import describe_failure, muted_warnings
from raytrain_app.tasks.causal_lm.causality import PROBE_LENGTH, Dependence, measure_dependence
from raytrain_app.tasks.causal_lm.forward import Forward, ModelCaller, cross_entropy
from raytrain_app.tasks.causal_lm.packing import Span, find_sequences
from raytrain_app.tasks.causal_lm.settings import CausalSettings
from raytrain_app.utils.tokenizer import BYTE_TOKENIZER

_LOSS_TOLERANCE = 1e-4
_BYTE_END_TOKEN = 256


def model_notes(caller: ModelCaller, samples: Samples, settings: CausalSettings, has_own_loss: bool) -> list[Note]:
    """Raises JobError if the model sees the future.

    `has_own_loss` is for a subclass of the task that computes another loss, for which looking ahead may be right.
    """
    spans = find_sequences(samples.host)
    if not spans:
        return []
    notes = list(_byte_notes(caller, samples, spans, settings))
    if has_own_loss:
        return notes
    span = spans[0]
    place = (span.row, slice(span.start, span.start + span.length))
    input_ids = samples["input_ids"][place]
    first_counted = int(np.argmax(samples.host.inputs["shift_labels"][place] != IGNORE_INDEX))
    other_ids = samples.move(_other_ids(samples.host.inputs["input_ids"][place]))

    device = input_ids.device
    with (
        torch.no_grad(),
        torch.autocast(device.type, enabled=False),
        torch.compiler.set_stance("force_eager"),
        preserved_generators(device),
    ):
        # A few tokens are enough, unless the model takes only rows of the data's own length.
        for length in (PROBE_LENGTH, None):
            try:
                dependence = measure_dependence(caller, input_ids[:length], other_ids[:length])
                if dependence.on_later_tokens and first_counted:
                    # A model may rightly look ahead within a prompt that is not trained on.
                    stop = length and first_counted + length
                    dependence = measure_dependence(caller, input_ids[:stop], other_ids[:stop], first_counted)
                forward = caller(input_ids[None, :length])
            except Exception as error:
                reason = describe_failure(error)
                continue
            if dependence.on_later_tokens:
                raise JobError(_describe_leak(caller, settings))
            return [*notes, *_loss_notes(caller, input_ids[None, :length], forward, dependence)]

    language_model = recognition.language_model(caller.model)
    if language_model is not None and language_model.config.is_encoder_decoder:
        raise JobError(_describe_leak(caller, settings))
    return [*notes, Note(f"task.model could not be tested for seeing later tokens, because it failed: {reason}")]


def _other_ids(input_ids: np.ndarray) -> np.ndarray:
    """Returns ids that differ at every position. They come from the same sequence, so the model can take them."""
    distinct = np.unique(input_ids)
    if len(distinct) == 1:
        return np.full_like(input_ids, int(distinct[0] == 0))
    return distinct[(np.searchsorted(distinct, input_ids) + len(distinct) // 2) % len(distinct)]


def _describe_leak(caller: ModelCaller, settings: CausalSettings) -> str:
    config = getattr(recognition.language_model(caller.model), "config", None)
    fix = "Make it causal: give attention is_causal=True or a causal mask, and pad convolutions on the left only."
    if config is not None and config.is_encoder_decoder:
        fix = "It is an encoder-decoder model, whose encoder reads the whole row. Use a decoder-only model."
    elif config is not None and getattr(config, "is_decoder", None) is False:
        where = "task.model_args" if settings.hub_model else "its configuration"
        fix = f"A {config.model_type} model attends in both directions unless you set `is_decoder: true` in {where}."
    return (
        "task.model sees the future: its logits for a position change when a later token does. It would learn to copy "
        f"the token that it must predict. {fix}"
    )


def _byte_notes(caller: ModelCaller, samples: Samples, spans: list[Span], settings: CausalSettings) -> Iterator[Note]:
    """Warns of text that reaches a Hugging Face model as bytes, unless the job asks for that by name."""
    if settings.tokenizer or settings.tokenizer_name != BYTE_TOKENIZER:
        return
    if recognition.language_model(caller.model) is None and not recognition.pretrained_parameters(caller.model):
        return
    for span in spans:
        ids = samples.host.inputs["input_ids"][span.row, span.start : span.start + span.length]
        if _is_encoded_text(ids, settings.max_length):
            yield Note(
                "Rows of text reach a Hugging Face model as UTF-8 bytes, and not through a tokenizer of its own. "
                "Set task.tokenizer to the model's tokenizer, or to bytes if that is meant."
            )
            return


def _is_encoded_text(ids: np.ndarray, max_length: int | None) -> bool:
    """Returns whether the ids are what the byte tokenizer makes of a text, which may have been cut short."""
    if ids[-1] == _BYTE_END_TOKEN:
        return bool(ids[:-1].max(initial=0) < _BYTE_END_TOKEN)
    if len(ids) != max_length or ids.max() >= _BYTE_END_TOKEN:
        return False
    # The cut may have gone through the last character.
    text = bytes(ids.tolist()).decode(errors="replace").removesuffix("\ufffd")
    return "\ufffd" not in text and "".join(text.split()).isprintable()


def _loss_notes(caller: ModelCaller, input_ids: Tensor, forward: Forward, dependence: Dependence) -> Iterator[Note]:
    auxiliary = caller.auxiliary
    if forward.router_logits or auxiliary.z_coefficient:
        yield correction("The training loss includes the model's auxiliary loss, which was left out.")
    ignored_names = _reported_losses(forward.output)
    # A transformers model reports its routers' loss even when the coefficient is 0.
    is_switched_off = auxiliary.has_experts and not auxiliary.router_coefficient
    if forward.router_logits or is_switched_off:
        ignored_names.discard("aux_loss")

    if ignored_names:
        yield Note(
            f"The model's output has {format_list(sorted(ignored_names))}, which is not trained on: this task reads "
            "its logits. To train on more, set task.use to a task of your own."
        )
        return
    if auxiliary.router_coefficient and not forward.router_logits:
        advice = "This architecture has no such loss of the usual form. Set"
        if auxiliary.has_router_loss and not auxiliary.is_router_configured:
            advice = "To train on it, set `output_router_logits: true`. To go without it, set"
        yield Note(
            f"The model's load-balancing loss has a coefficient of {auxiliary.router_coefficient:g}, but is not "
            f"trained on. {advice} router_aux_loss_coef to 0, in task.model_args or in the model's configuration."
        )
    if forward.router_logits and not auxiliary.is_router_configured:
        yield Note(
            "The load-balancing loss is taken over each micro-batch, so it depends on the number of workers and on "
            "train.micro_batch_size. Set output_router_logits in the model's configuration to take it over the batch."
        )
    if forward.router_logits and recognition.has_reentrant_checkpointing(caller.model):
        yield Note(
            "The load-balancing loss is counted but trains nothing, because reentrant gradient checkpointing gives the "
            "router logits no gradient. Enable checkpointing with use_reentrant=False in task.model."
        )
    if recognition.takes_labels(caller.model) and input_ids.shape[1] > 1:
        yield from _compare_with_own_loss(caller, input_ids, forward, dependence)


def _reported_losses(output: Any) -> set[str]:
    """Returns the names of the losses that the model returned although it was given no labels."""
    if isinstance(output, Tensor):
        return set()
    if isinstance(output, Mapping):
        names = list(output)
    elif dataclasses.is_dataclass(output):
        names = [field.name for field in dataclasses.fields(output)]
    else:
        names = [name for name in dir(output) if not name.startswith("_")]
    return {name for name in names if "loss" in name and isinstance(getattr(output, name, None), Tensor)}


def _compare_with_own_loss(
    caller: ModelCaller, input_ids: Tensor, forward: Forward, dependence: Dependence
) -> Iterator[Note]:
    targets = torch.nn.functional.pad(input_ids[:, 1:], (0, 1), value=IGNORE_INDEX)
    has_target = targets != IGNORE_INDEX
    is_token = torch.ones_like(has_target)
    values = caller.auxiliary.token_values(forward.logits, forward.router_logits)
    statistics = caller.auxiliary.statistics(values.choices, is_token, has_target)
    losses = cross_entropy(forward.logits, targets) + caller.auxiliary.losses(values, is_token, has_target, statistics)
    loss = float(losses[has_target].mean())

    # With a learnt prompt before it, the first token would have a loss too.
    labels = input_ids.clone()
    labels[:, 0] = IGNORE_INDEX
    own_loss = _own_loss(caller, input_ids, labels)
    if own_loss is None or not math.isfinite(loss) or abs(own_loss - loss) <= _LOSS_TOLERANCE:
        return
    if dependence.on_own_token:
        # Some models expect their caller to shift the labels, as this task does.
        shifted_loss = _own_loss(caller, input_ids, targets)
        if shifted_loss is not None and abs(shifted_loss - loss) <= _LOSS_TOLERANCE:
            return
    yield Note(
        f"Given labels, task.model computes a loss of {own_loss:.4f}, where this task computes {loss:.4f} from its "
        "logits and trains on that. The model may scale or shift its logits, or add a loss. Have it return the logits "
        "of each next token, or set task.use to a task of your own."
    )


def _own_loss(caller: ModelCaller, input_ids: Tensor, labels: Tensor) -> float | None:
    """Returns the loss that the model computes from labels, or None if it gives none that can be compared."""
    try:
        # What transformers logs about its own loss does not concern a run that never uses that loss.
        with muted_warnings():
            output = caller.model(input_ids, labels=labels)
    except Exception:
        # Training never passes labels, so a model that cannot take these is not at fault.
        return None
    finally:
        caller.auxiliary.pop_router_logits()
    candidates = output if isinstance(output, tuple) else [getattr(output, "loss", output)]
    return next((float(each) for each in candidates if isinstance(each, Tensor) and each.ndim == 0), None)
