"""The `causal_lm` task: next-token prediction with a small transformer, a Hugging Face model or the user's own."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from raytrain_app.config.references import import_object
from raytrain_app.config.schema import Count, TaskSettings, Text
from raytrain_app.core.contract import Noise, Samples, Task
from raytrain_app.core.metrics import Term
from raytrain_app.core.spec import Sequences
from raytrain_app.errors import JobError
from raytrain_app.integrations.huggingface import from_pretrained, import_transformers
from raytrain_app.models.transformer import Transformer
from raytrain_app.utils.tokenizer import BYTE_TOKENIZER, Tokenizer

_FINE_TUNING_LR = 5e-5
_FROM_SCRATCH_LR = 2e-3


class CausalSettings(TaskSettings):
    """The keys of the `causal_lm` task. docs/tasks.md explains each."""

    tokenizer: Text | None = None
    vocab_size: Count | None = None
    max_length: Count | None = None
    train_on: Literal["auto", "all"] = "auto"

    @property
    def hub_model(self) -> str | None:
        """Returns `model` if it names a Hugging Face model or folder. A factory's name has a colon, and gives None."""
        if self.model and ":" not in self.model:
            return self.model
        return None

    @property
    def tokenizer_name(self) -> str:
        return self.tokenizer or self.hub_model or BYTE_TOKENIZER


class CausalTask(Task):
    """Trains a causal language model with cross-entropy.

    Sequences are padded on the right, where a causal model cannot see the padding, so no attention mask is passed.
    """

    Settings = CausalSettings
    default_model = Transformer
    terms = (Term("foundation", kind="foundation"),)

    @classmethod
    def default_lr(cls, settings: CausalSettings) -> float:
        return _FINE_TUNING_LR if settings.hub_model else _FROM_SCRATCH_LR

    @classmethod
    def layout(cls, settings: CausalSettings) -> Sequences:
        """Passes the model's limits to the data pipeline, which names any row that exceeds them before training."""
        vocab_size = settings.vocab_size or settings.model_args.get("vocab_size")
        context_length = None
        if settings.hub_model:
            config = from_pretrained("AutoConfig", settings.hub_model, "task.model", **settings.model_args)
            vocab_size = config.get_text_config().vocab_size
            context_length = _context_length(config)
        elif settings.model and not vocab_size:
            factory = import_object(settings.model, "task.model")
            vocab_size = _infer_vocab_size(factory, settings.model_args)
        return Sequences(
            tokenizer=settings.tokenizer_name,
            vocabulary=vocab_size,
            longest=context_length,
            truncate=settings.max_length,
            train_on=settings.train_on,
        )

    def offered_arguments(self) -> dict[str, Any]:
        return {"vocab_size": self.settings.vocab_size or self.data.vocabulary}

    def model_factory(self) -> tuple[Callable[..., Any], dict[str, Any]]:
        if self.settings.hub_model:
            return partial(_load_hub_model, self.settings.hub_model), self.settings.model_args
        return super().model_factory()

    def describe_model(self, model: nn.Module) -> Any:
        """Returns the whole configuration of a Hugging Face model, and None for any other model."""
        if not self.settings.hub_model:
            return None
        config: Any = model.config
        return json.loads(config.to_json_string(use_diff=False))

    def rebuild_model(self, description: Any) -> nn.Module:
        """Builds a Hugging Face model from its stored configuration, so that its original weights are not needed."""
        if not description or not self.settings.hub_model:
            return self.build_model()
        transformers = import_transformers("task.model")
        config = transformers.AutoConfig.for_model(**description)
        return transformers.AutoModelForCausalLM.from_config(config)

    def losses(self, model: nn.Module, samples: Samples) -> dict[str, Tensor]:
        logits = self._logits(model, samples["input_ids"])
        targets = samples["shift_labels"]
        losses = functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
        return {"foundation": losses.view_as(targets)}

    def predict(  # type: ignore[override]
        self,
        model: nn.Module,
        *,
        input_ids: Sequence[int] | None = None,
        text: str | None = None,
        max_new_tokens: int = 32,
        temperature: float = 0.0,
        seed: int | None = None,
    ) -> list[int] | str:
        """Returns the continuation of one prompt, as ids or as text like the prompt. Temperature 0 is greedy."""
        if input_ids is not None:
            prompt = [int(token_id) for token_id in input_ids]
        else:
            prompt = self._tokenizer.encode(text or "")
        if not prompt or (text is not None and input_ids is not None):
            raise JobError("Pass a prompt that is not empty, as either input_ids or text.")

        device = next(model.parameters()).device
        noise = Noise.seeded(seed, rows=1, device=device)
        context_length = _context_length(model.config) if self.settings.hub_model else None
        new_ids: list[int] = []
        while len(new_ids) < max_new_tokens:
            context = [*prompt, *new_ids]
            if context_length:
                context = context[-context_length:]
            logits = self._logits(model, torch.tensor([context], device=device))
            token_id = _sample_token(logits[0, -1], temperature, noise)
            new_ids.append(token_id)
            if text is not None and token_id == self._tokenizer.eos_token_id:
                break
        return new_ids if text is None else self._tokenizer.decode(new_ids)

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer(self.settings.tokenizer_name)

    def _logits(self, model: nn.Module, input_ids: Tensor) -> Tensor:
        """Calls the model, checks the shape of its logits, and returns them in fp32."""
        output = model(input_ids)
        logits = getattr(output, "logits", output)
        if isinstance(logits, Tensor):
            if logits.shape[:-1] == input_ids.shape and logits.shape[-1] >= self.data.vocabulary:
                return logits.float()
            description = f"shape {list(logits.shape)}"
        else:
            description = type(logits).__name__
        raise JobError(
            f"The model returned {description} for input_ids of shape {list(input_ids.shape)}. It must return logits, "
            f"or an object with .logits, over at least the data's {self.data.vocabulary} token ids. "
            "Set task.vocab_size to have rows with larger ids named."
        )


def _sample_token(logits: Tensor, temperature: float, noise: Noise) -> int:
    """Draws a token from `softmax(logits / temperature)` by the Gumbel-max trick, which also works at temperature 0."""
    uniform = noise.uniform(len(logits))[0]
    gumbel = -torch.log(-torch.log(uniform))
    return int((logits + temperature * gumbel).argmax())


def _context_length(config: Any) -> int | None:
    """Returns the length of the longest sequence that a Hugging Face model takes, if its configuration gives one."""
    return getattr(config.get_text_config(), "max_position_embeddings", None)


def _load_hub_model(name: str, **arguments: Any) -> nn.Module:
    """Loads a Hugging Face model. It is in fp32 unless the arguments give a `dtype`."""
    arguments = {"dtype": torch.float32} | arguments
    model = from_pretrained("AutoModelForCausalLM", name, "task.model", **arguments)
    model.config.use_cache = False
    return model


def _infer_vocab_size(factory: Any, arguments: dict[str, Any]) -> int | None:
    """Returns the size of the model's largest embedding table, so that token ids can be checked before training.

    The model is built on the meta device, where it has no weights. The result is None if the model does not allow that.
    """
    with suppress(Exception), torch.device("meta"):
        model = factory if isinstance(factory, nn.Module) else factory(**arguments)
        return max(module.num_embeddings for module in model.modules() if isinstance(module, nn.Embedding))
    return None
