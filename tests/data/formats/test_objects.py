"""Map-style torch datasets as sources."""

import pytest
import torch
from torch.utils.data import TensorDataset

from raytrain_app.config import live
from raytrain_app.errors import JobError
from tests.data.support import ROWS, assert_has_the_rows, read_table


def read_dataset(tmp_path, dataset):
    with live.registered({"live:mine": dataset}):
        return read_table(tmp_path / "unused", {"data.sources.0.path": "live:mine"})


def test_items_may_be_dicts(tmp_path):
    dataset = [row | {"x": torch.tensor(row["x"])} for row in ROWS]
    assert_has_the_rows(*read_dataset(tmp_path, dataset))


def test_a_tuple_is_x_target_and_timestep(tmp_path):
    x = torch.randn(9, 2, 3)
    timestep = torch.arange(1, 10)
    batch, _ = read_dataset(tmp_path, TensorDataset(x, x.double() * 2, timestep))
    assert batch.inputs["x"].tolist() == x.tolist()
    assert batch.inputs["target"].tolist() == (x * 2).tolist()
    assert batch.inputs["timestep"].tolist() == timestep.tolist()
    with pytest.raises(ValueError, match="row 0: it has 4 parts"):
        read_dataset(tmp_path, TensorDataset(x, x, x, x))


def test_an_item_of_another_shape_is_named(tmp_path):
    dataset = [(torch.zeros(2), 0.0)] * 30
    dataset[20] = (torch.zeros(3), 0.0)
    with pytest.raises(JobError, match="mine, row 20: x has 3 values where the other rows have 2"):
        read_dataset(tmp_path, dataset)
