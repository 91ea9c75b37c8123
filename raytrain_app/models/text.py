"""A text encoder that needs no vocabulary or download. It tells instructions apart, and knows no language."""

import itertools
import re
import zlib
from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor, nn

_BUCKETS, _WIDTH = 2048, 32


@lru_cache(65536)
def _features(text: str) -> list[int]:
    """Its words and, so that their order counts, each pair of neighbours."""
    words = re.findall(r"\w+", text.casefold())
    grams = [*words, *map(" ".join, itertools.pairwise(words))]
    return [zlib.crc32(gram.encode(errors="replace")) % _BUCKETS for gram in grams]


class HashedWords(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.words = nn.EmbeddingBag(_BUCKETS, _WIDTH, mode="sum")
        self.project = nn.Linear(_WIDTH, width, bias=False)
        nn.init.normal_(self.words.weight, std=0.05)  # small, so that a word never seen in training does little

    def forward(self, texts: Sequence[str]) -> Tensor:
        bags = list(map(_features, texts))
        ids, starts = list(itertools.chain(*bags)), [0, *itertools.accumulate(map(len, bags[:-1]))]
        device = self.words.weight.device
        return self.project(
            self.words(*(torch.tensor(each, dtype=torch.long).to(device, non_blocking=True) for each in (ids, starts)))
        )
