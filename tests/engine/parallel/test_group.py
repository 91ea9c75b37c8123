"""The small collectives."""

from unittest import mock

import numpy as np
import pytest
import torch

from raytrain_app.engine.parallel.group import Group
from tests.support.ranks import on_ranks


@pytest.mark.parametrize("max_all_to_all_world_size", [1, 64])
def test_sums_are_exact_in_small_groups_and_large(max_all_to_all_world_size):
    def add(rank):
        with mock.patch("raytrain_app.engine.parallel.group._MAX_ALL_TO_ALL_WORLD_SIZE", max_all_to_all_world_size):
            sums = Group().all_reduce_coalesced([2**40 + rank], [], [np.inf if rank else 0, True])
        return [vector.tolist() for vector in sums]

    expected = [[3 * 2**40 + 3], [], [np.inf, 3]]
    assert on_ranks(3, add) == [expected] * 3


def test_tensors_of_types_that_gloo_lacks_are_broadcast():
    def broadcast(rank):
        table = torch.tensor([[1, -300], [3, 4]], dtype=torch.int16) * rank
        tensors = [table.T, torch.tensor(700 * rank, dtype=torch.uint16), torch.full((1,), float(rank))]
        Group().broadcast(tensors, source=1)
        return [tensor.tolist() for tensor in tensors]

    assert on_ranks(2, broadcast) == [[[[1, 3], [-300, 4]], 700, [1.0]]] * 2
