"""The small collectives."""

from unittest import mock

import numpy as np
import pytest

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
