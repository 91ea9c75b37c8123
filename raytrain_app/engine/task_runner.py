"""Running one micro-batch through the task, and reducing its losses to a sum for each sample and term."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from raytrain_app.core.batch import Batch
from raytrain_app.core.contract import Samples, Task, seed_everything, terms_and_metrics
from raytrain_app.core.metrics import Term
from raytrain_app.engine.compiling import compile_model
from raytrain_app.engine.crashes.watch import CrashWatch
from raytrain_app.engine.guard.faults import FaultInjector
from raytrain_app.engine.memory import is_oom, may_hide_oom
from raytrain_app.engine.parallel.group import RankError
from raytrain_app.engine.precision import Precision
from raytrain_app.engine.prefetch import DevicePrefetcher
from raytrain_app.errors import JobError, format_list
from raytrain_app.finetune.frozen import explain_dtype_error

MAX_DETAIL_LENGTH = 200


@dataclass(frozen=True)
class MicroBatchError:
    """An exception that a micro-batch raised. It holds only text, so it keeps no tensor alive."""

    rows: np.ndarray
    phase: str
    # This is the exception's type and the first line of its message.
    detail: str
    # This is None if the micro-batch ran out of memory. For any other exception, it is what to raise.
    failure: RankError | None


class TaskRunner:
    """Runs the task's model and losses on one device, for both training and validation.

    The training loss is a weighted sum of terms, and each term is a mean over its tokens in the global batch. The
    runner returns sums and token counts, so that the mean does not depend on how the batch is divided.
    """

    def __init__(
        self, task: Task, model: nn.Module, device: torch.device, precision: Precision, fault_injector: FaultInjector
    ) -> None:
        self.task = task
        self.model = model
        self.device = device
        self.precision = precision
        self.fault_injector = fault_injector
        self.crashes = CrashWatch()
        self.prefetcher = DevicePrefetcher(device)
        self.terms = terms_and_metrics(task)
        self.term_weights = np.array([term.weight for term in self.terms])
        # This is how far the current micro-batch has come, so that an exception can be attributed to a phase.
        self.phase = "transfer"
        # These are the sums of the task's batch statistics over the step's global batch, if it needs them.
        self.statistics: np.ndarray | None = None
        self._is_trained_term = self.term_weights != 0
        self._is_compiled = False
        # Whatever runs the model or reads its weights must do so inside this context, with any backward pass too. A
        # rank may enter it alone, and may nest it. `Replica` sets it to `Parallel.running_pass`.
        self.model_in_use: Callable[[], AbstractContextManager[None]] = nullcontext
        # This says whether the task may call the model several times for one micro-batch, to pad it less.
        self.allows_several_calls: Callable[[], bool] = lambda: False

    def count_tokens(self, batch: Batch, *, validating: bool = False) -> np.ndarray:
        """Returns the token counts as `[rows, terms]`. A metric's kind of token may be missing during training."""
        for term in self.terms:
            is_needed = validating or not term.is_metric
            if is_needed and term.kind not in batch.tokens:
                raise JobError(
                    f"The term {term.name} counts {term.kind} tokens. The data has: {format_list(batch.tokens)}."
                )
        no_tokens = np.zeros(len(batch), np.int64)
        return np.array([batch.tokens.get(term.kind, no_tokens) for term in self.terms]).T

    def has_trained_tokens(self, global_tokens: np.ndarray) -> bool:
        """Returns whether these counts, one for each term, include a token of a term whose weight is not zero."""
        return bool(global_tokens[self._is_trained_term].any())

    def token_weights(self, global_tokens: np.ndarray) -> np.ndarray:
        """Returns the weight of one token's loss in each term. It is zero for a term that has no tokens."""
        weights = np.zeros(len(global_tokens))
        return np.divide(self.term_weights, global_tokens, out=weights, where=global_tokens > 0)

    def compute_losses(self, batch: Batch, active_terms: np.ndarray | None = None, seed: int | None = None) -> Tensor:
        """Runs the forward pass, and returns each sample's summed losses as `[rows, terms]` in fp32.

        For training, `active_terms` flags the terms that need a gradient, and the others are detached. Leaving it out
        means that this is validation. The model's own randomness follows the first sample's key, or else `seed`.
        """
        self._seed(int(batch.tags["key"][0]) if seed is None else seed)
        self.phase = "transfer"
        self.fault_injector.maybe_raise("transfer", batch)
        validating = active_terms is None
        samples = Samples(batch, self.device, validating, self.prefetcher.pop(batch))
        samples.statistics = None if validating else self.statistics
        samples.allows_several_calls = self.allows_several_calls()

        self.phase = "forward"
        with self.model_in_use(), self.crashes.running(batch), self.precision.autocast():
            token_losses = self.task.losses(self.model, samples)
        self.fault_injector.maybe_raise("forward", batch)

        term_sums = []
        for index, term in enumerate(self.terms):
            term_sum = self._sum_term(term, token_losses, samples)
            if active_terms is not None and not active_terms[index]:
                term_sum = term_sum.detach()
            term_sums.append(term_sum)
        return self.fault_injector.corrupt_losses(batch, torch.stack(term_sums, dim=1))

    @torch.no_grad()
    def compute_statistics(self, batch: Batch) -> np.ndarray:
        """Returns the task's batch statistics, with the same dropout that `compute_losses` will draw."""
        self._seed(int(batch.tags["key"][0]))
        self.phase = "forward"
        with self.model_in_use(), self.crashes.running(batch), self.precision.autocast():
            samples = Samples(batch, self.device)
            samples.allows_several_calls = self.allows_several_calls()
            return self.task.batch_statistics(self.model, samples).cpu().numpy()

    def compile(self, backend: str, parts: Sequence[nn.Module] = ()) -> None:
        """Compiles each of these parts of the model by itself, without its hooks, or else the whole model."""
        compile_model(self.model, parts, backend)
        self._is_compiled = True

    def eager_mode(self) -> AbstractContextManager[Any]:
        """Returns a context in which a compiled model runs without compilation."""
        return torch.compiler.set_stance("force_eager") if self._is_compiled else nullcontext()

    def describe_error(self, error: Exception, rows: np.ndarray) -> MicroBatchError:
        """Describes an exception that the current micro-batch, of these rows, has just raised."""
        first_line, _, _ = f"{type(error).__name__}: {error}".partition("\n")
        explain_dtype_error(error, self.model)
        # An error that persists with a single row has another cause, and would have every row dropped in turn.
        is_about_memory = is_oom(error) or (may_hide_oom(first_line) and len(rows) > 1)
        failure = None if is_about_memory else RankError.from_exception(error)
        return MicroBatchError(rows=rows, phase=self.phase, detail=first_line[:MAX_DETAIL_LENGTH], failure=failure)

    def _seed(self, key: int) -> None:
        """Seeds the model's own randomness, such as dropout, from a sample's key.

        A retry or a resumed run then draws the same numbers, and no generator state has to be saved.
        """
        seed_everything(key)
        if self.device.type == "cuda":
            torch.cuda.default_generators[self.device.index or 0].manual_seed(key)

    def _sum_term(self, term: Term, token_losses: Mapping[str, Tensor], samples: Samples) -> Tensor:
        """Returns each sample's sum of one term's losses. The task may rightly have left the term out."""
        batch = samples.host
        if term.name in token_losses:
            return _masked_sum(term, token_losses[term.name], mask=samples.masks.get(term.kind), batch=batch)
        if term.optional and term.is_metric and samples.validating:
            # Validation counts no tokens for a metric that is not finite, which tells it apart from a true zero.
            return torch.full((len(batch),), math.nan, device=self.device)
        if term.optional or (term.is_metric and not samples.validating):
            return torch.zeros(len(batch), device=self.device)
        raise JobError(f"The task declares the term {term.name}, but returned only: {format_list(token_losses)}.")


def _masked_sum(term: Term, losses: Tensor, *, mask: Tensor | None, batch: Batch) -> Tensor:
    """Sums each sample's losses over the tokens that count. Without a mask they all count."""
    if mask is None:
        token_count = int(batch.tokens[term.kind][0])
        has_right_shape = losses.shape[:1] == (len(batch),) and math.prod(losses.shape[1:]) == token_count
        expected = f"{len(batch)} samples of {token_count} tokens"
    else:
        has_right_shape = losses.shape == mask.shape
        expected = f"a mask of shape {list(mask.shape)}"
    if not has_right_shape:
        raise JobError(
            f"The term {term.name} has shape {list(losses.shape)}, for {expected}. Return one loss per token."
        )
    losses = losses.float()
    if mask is not None:
        # Multiplying by the mask would let a NaN in a masked position through.
        losses = torch.where(mask, losses, 0.0)
    return losses.reshape(len(batch), -1).sum(dim=1)


def find_unusable_rows(batch: Batch) -> np.ndarray:
    """Returns the rows that the model must not see: those that could not be read, or that hold a NaN or an infinity."""
    nonfinite_rows = find_nonfinite_inputs(batch)
    return np.union1d(nonfinite_rows, batch.unreadable_rows()) if "error" in batch.tags else nonfinite_rows


def find_nonfinite_inputs(batch: Batch) -> np.ndarray:
    """Returns the rows that hold a NaN or an infinity. It reads host memory, so it never waits for the device."""
    is_bad_row = np.zeros(len(batch), bool)
    for values in batch.inputs.values():
        if values.dtype.kind != "f":
            continue
        is_finite = np.isfinite(values)
        if not is_finite.all():
            is_bad_row |= ~is_finite.reshape(len(batch), -1).all(axis=1)
    return np.flatnonzero(is_bad_row)
