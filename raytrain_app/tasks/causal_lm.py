"""Next-token prediction, with a small transformer, a Hugging Face model or the user's own."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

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
from raytrain_app.utils.tokenizer import BYTES, Tokenizer


class CausalSettings(TaskSettings):
    tokenizer: Text | None = None
    vocab_size: Count | None = None
    max_length: Count | None = None

    @property
    def hub_model(self) -> str | None:
        return self.model if self.model and ":" not in self.model else None

    @property
    def tokenizer_name(self) -> str:
        return self.tokenizer or self.hub_model or BYTES


class CausalTask(Task):
    """Sequences are padded on the right, where a causal model cannot see it, so no attention mask is passed."""

    Settings = CausalSettings
    default_model = Transformer
    terms = (Term("foundation", "foundation"),)

    @classmethod
    def default_lr(cls, settings: CausalSettings) -> float:
        return 5e-5 if settings.hub_model else 2e-3

    @classmethod
    def layout(cls, settings: CausalSettings) -> Sequences:
        vocabulary, longest = settings.vocab_size or settings.model_args.get("vocab_size"), None
        if settings.hub_model:
            config = from_pretrained(
                "AutoConfig", settings.hub_model, "task.model", **settings.model_args
            ).get_text_config()
            vocabulary, longest = config.vocab_size, getattr(config, "max_position_embeddings", None)
        elif settings.model and not vocabulary:
            vocabulary = _largest_embedding(import_object(settings.model, "task.model"), settings.model_args)
        return Sequences(settings.tokenizer_name, vocabulary, longest, settings.max_length)

    def offered_arguments(self) -> dict[str, Any]:
        return {"vocab_size": self.settings.vocab_size or self.data.vocabulary}

    def model_factory(self) -> tuple[Callable[..., Any], dict[str, Any]]:
        if self.settings.hub_model:
            return partial(_pretrained, self.settings.hub_model), self.settings.model_args
        return super().model_factory()

    def describe_model(self, model: nn.Module) -> Any:
        return json.loads(model.config.to_json_string(use_diff=False)) if self.settings.hub_model else None  # type: ignore

    def rebuild_model(self, description: Any) -> nn.Module:
        """A Hugging Face model is built from its stored configuration, without the original weights."""
        if not (description and self.settings.hub_model):
            return self.build_model()
        transformers = import_transformers("task.model")
        return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**description))

    def losses(self, model: nn.Module, samples: Samples) -> dict[str, Tensor]:
        logits, targets = self._logits(model, samples["input_ids"]), samples["shift_labels"]
        losses = functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
        return {"foundation": losses.view_as(targets)}

    def _logits(self, model: nn.Module, input_ids: Tensor) -> Tensor:
        output = model(input_ids)
        logits = getattr(output, "logits", output)
        if (
            not isinstance(logits, Tensor)
            or logits.shape[:-1] != input_ids.shape
            or logits.shape[-1] < self.data.vocabulary
        ):
            found = f"shape {list(logits.shape)}" if isinstance(logits, Tensor) else type(logits).__name__
            raise JobError(
                f"The model returned {found} for input_ids of shape {list(input_ids.shape)}. It must return logits, "
                f"or an object with .logits, over at least the data's {self.data.vocabulary} token ids. "
                "Set task.vocab_size to have rows with larger ids named."
            )
        return logits.float()

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer(self.settings.tokenizer_name)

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
        """The continuation of one prompt, as ids or as text. It is greedy at temperature 0."""
        prompt = [int(each) for each in input_ids] if input_ids is not None else self._tokenizer.encode(text or "")
        if not prompt or (text is not None and input_ids is not None):
            raise JobError("Pass a prompt that is not empty, as either input_ids or text.")
        device, ids = next(model.parameters()).device, list(prompt)
        noise = Noise.seeded(seed, 1, device)
        config = model.config.get_text_config() if self.settings.hub_model else None  # type: ignore
        longest = getattr(config, "max_position_embeddings", None)
        while len(ids) < len(prompt) + max_new_tokens:
            logits = self._logits(model, torch.tensor([ids[-(longest or 0) :]], device=device))[0, -1]
            ids.append(int((logits - temperature * (-noise.uniform(len(logits))[0].log()).log()).argmax()))  # Gumbel
            if text is not None and ids[-1] == self._tokenizer.end:
                break
        return ids[len(prompt) :] if text is None else self._tokenizer.decode(ids[len(prompt) :])


def _pretrained(name: str, **arguments: Any) -> nn.Module:
    model = from_pretrained("AutoModelForCausalLM", name, "task.model", **({"dtype": torch.float32} | arguments))
    model.config.use_cache = False
    return model


def _largest_embedding(factory: Any, arguments: dict[str, Any]) -> int | None:
    """Builds the model without its weights, to check token ids before training. Not every model allows that."""
    with suppress(Exception), torch.device("meta"):
        model = factory if isinstance(factory, nn.Module) else factory(**arguments)
        return max(module.num_embeddings for module in model.modules() if isinstance(module, nn.Embedding))
    return None
