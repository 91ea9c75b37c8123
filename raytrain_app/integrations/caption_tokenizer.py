"""Tokenizes captions and prompts as a Stable Diffusion pipeline does."""

import hashlib
import json
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from raytrain_app.errors import JobError
from raytrain_app.integrations.huggingface import from_pretrained

# transformers gives a tokenizer that has no length of its own one that is far beyond this.
_MAX_LENGTH = 10_000


class EncodedCaptions(NamedTuple):
    # These are `[captions, length]`.
    ids: np.ndarray
    # This flags the captions that were too long.
    is_cut: np.ndarray


class CaptionTokenizer:
    """The tokenizer of a pipeline's folder or Hub name. It pads or cuts every text to `length` tokens."""

    def __init__(self, pipeline: str, revision: str | None) -> None:
        self._tokenizer = from_pretrained(
            "AutoTokenizer", pipeline, "task.model", subfolder="tokenizer", revision=revision
        )
        self.revision = revision
        self.length: int = self._tokenizer.model_max_length
        if self.length > _MAX_LENGTH:
            raise JobError(f"task.model: set model_max_length in {pipeline}/tokenizer/tokenizer_config.json.")
        # The definition is taken now, because encoding writes its padding into it.
        definition = f"{self.length} {self._tokenizer.pad_token_id} {self._tokenizer.backend_tokenizer.to_str()}"
        self.fingerprint = hashlib.sha256(definition.encode()).hexdigest()

    @cached_property
    def vocabulary_checksum(self) -> str:
        """Runs store this. Unlike the fingerprint, it does not depend on how a release of the library writes files."""
        values = [self.length, self._tokenizer.pad_token_id, self._tokenizer.get_vocab()]
        return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()

    def encode(self, texts: Sequence[str]) -> EncodedCaptions:
        whole_ids = self._tokenizer(list(texts), verbose=False).input_ids
        ids = self._tokenizer(list(texts), padding="max_length", max_length=self.length, truncation=True).input_ids
        return EncodedCaptions(np.array(ids, np.int64), is_cut=np.array([len(row) > self.length for row in whole_ids]))
