"""Checksums of single tensors. They are computed in chunks, so that no tensor is copied whole."""

import hashlib
from functools import cache

import torch
from torch import Tensor

from raytrain_app.model_state.slots import Layout, as_words, layout_of

# A chunk on the host stays in the processor's cache. On an accelerator, larger chunks save kernel launches.
_HOST_CHUNK_SIZE = 2**17
_DEVICE_CHUNK_SIZE = 2**20
_CHECKSUM_LENGTH = 16

QuickChecksum = tuple[Layout | None, list[int]]


def checksum(tensor: Tensor) -> str:
    """Returns a hash of a dense tensor's shape and values. It is stored, so it must never change.

    Floats are hashed as float32, so a tensor that was only widened keeps its checksum.
    """
    dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
    digest = hashlib.sha256(f"{dtype} {list(tensor.shape)}".encode())
    for chunk in tensor.detach().reshape(-1).split(_chunk_size(tensor)):
        # `numpy` would mark the tensor's own memory as shared, and the guard could then make no lazy copy of it.
        digest.update(as_words(chunk.to("cpu", dtype, copy=True)).numpy().data)
    return digest.hexdigest()[:_CHECKSUM_LENGTH]


def quick_checksum(tensor: Tensor | None) -> QuickChecksum:
    """Returns a value that shows whether a dense tensor's bits have changed. It is computed on the tensor's device."""
    if tensor is None:
        return None, []
    chunks = as_words(tensor).split(_chunk_size(tensor))
    factors = _random_factors(tensor.device)
    # Allocating for each chunk would fragment the heap by hundreds of megabytes.
    products = factors.new_empty(len(chunks[0]))
    sums = factors.new_empty(len(chunks))
    for index, chunk in enumerate(chunks):
        # The products and their sums wrap around, so they are exact in any order.
        sums[index] = products[: len(chunk)].copy_(chunk).mul_(factors[: len(chunk)]).sum()
    return layout_of(tensor), sums.tolist()


def _chunk_size(tensor: Tensor) -> int:
    return _HOST_CHUNK_SIZE if tensor.is_cpu else _DEVICE_CHUNK_SIZE


@cache
def _random_factors(device: torch.device) -> Tensor:
    """An odd factor loses no bit of its word."""
    generator = torch.Generator().manual_seed(0)
    return torch.randint(2**62, (_DEVICE_CHUNK_SIZE,), generator=generator).bitwise_or_(1).to(device)
