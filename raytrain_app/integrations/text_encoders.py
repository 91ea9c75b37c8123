"""Loads a pretrained text encoder by its Hugging Face name or folder, and embeds sentences with it."""

import json
import tempfile
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from raytrain_app.errors import JobError
from raytrain_app.integrations import tokenizer_files
from raytrain_app.integrations.huggingface import describe_failure, from_pretrained, import_transformers
from raytrain_app.integrations.image_encoders import copy_mapped_weights, read_json

KEY = "task.model_args.text_encoder"
_MAX_TOKENS = 128
_BATCH_SIZE = 64
# These are the text towers that pool for themselves. SigLIP's reads its last position, so its input is always padded.
_POOLING_BY_TYPE = {"clip_text_model": "own", "siglip_text_model": "own_padded", "siglip2_text_model": "own_padded"}


class SentenceEncoder(nn.Module):
    """A frozen model and its tokenizer. `description` holds JSON values from which both can be built again."""

    def __init__(self, name: str, description: Mapping[str, Any] | None = None) -> None:
        """With a `description` nothing is downloaded, and the caller must load the weights."""
        super().__init__()
        transformers = import_transformers(KEY)
        if description:
            model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(**description["config"]))
            with tempfile.TemporaryDirectory() as folder:
                tokenizer_files.unpack(description["tokenizer"], folder)
                self._tokenizer = from_pretrained("AutoTokenizer", folder, KEY)
        else:
            model = from_pretrained("AutoModel", name, KEY)
            self._tokenizer = from_pretrained("AutoTokenizer", name, KEY)
        # Only the part that encodes text is kept.
        part = model.get_encoder() if model.config.is_encoder_decoder else getattr(model, "text_model", model)
        self.model = part.requires_grad_(False).eval().float()
        copy_mapped_weights(self.model)
        self._name = name
        self.description = description or {
            "config": json.loads(model.config.to_json_string(use_diff=False)),
            "tokenizer": tokenizer_files.pack(name),
            "pooling": _pooling(name, part.config.model_type),
        }
        self.width: int = part.config.hidden_size
        self._max_tokens = min(_MAX_TOKENS, getattr(part.config, "max_position_embeddings", _MAX_TOKENS))

    def train(self, mode: bool = True) -> "SentenceEncoder":
        return super().train(False)

    @torch.no_grad()
    def embed(self, texts: Sequence[str]) -> Tensor:
        """Returns unit vectors `[texts, width]` on the host. A batch has texts of one length, so none needs a mask."""
        padding = "max_length" if self.description["pooling"] == "own_padded" else False
        # A lone surrogate is not text to a tokenizer.
        valid_texts = [text.encode(errors="replace").decode() for text in texts]
        ids = self._tokenizer(valid_texts, padding=padding, truncation=True, max_length=self._max_tokens).input_ids
        rows_by_length = defaultdict(list)
        for row, text_ids in enumerate(ids):
            rows_by_length[len(text_ids)].append(row)
        vectors = torch.zeros(len(texts), self.width)
        for all_rows in rows_by_length.values():
            for start in range(0, len(all_rows), _BATCH_SIZE):
                rows = all_rows[start : start + _BATCH_SIZE]
                vectors[rows] = self._pooled([ids[row] for row in rows]).float().cpu()
        return nn.functional.normalize(vectors)

    def _pooled(self, ids: list[list[int]]) -> Tensor:
        device = next(self.model.parameters()).device
        try:
            with torch.autocast(device.type, enabled=False):
                output = self.model(input_ids=torch.tensor(ids, device=device))
        except (TypeError, ValueError, IndexError, AttributeError) as error:
            reason = describe_failure(error)
            raise JobError(f"{KEY}: {self._name} cannot encode text ({reason}). Name a text encoder.") from None
        pooling = self.description["pooling"]
        if pooling == "mean":
            return output.last_hidden_state.mean(dim=1)
        if pooling in ("first", "last"):
            return output.last_hidden_state[:, 0 if pooling == "first" else -1]
        return output.pooler_output


def _pooling(name: str, model_type: str) -> str:
    """Returns how the tokens' vectors become one. A model of sentence-transformers says so in a file."""
    if model_type in _POOLING_BY_TYPE:
        return _POOLING_BY_TYPE[model_type]
    settings = read_json(name, "1_Pooling/config.json", KEY)
    if settings.get("pooling_mode_cls_token"):
        return "first"
    return "last" if settings.get("pooling_mode_lasttoken") else "mean"
