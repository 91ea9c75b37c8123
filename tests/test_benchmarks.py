"""The GPU benchmark must work on the day that there is a GPU. Nothing here looks at a speed."""

import re

import pytest
import torch

from benchmarks import gpu


@pytest.mark.slow
def test_it_runs_small(capsys):
    gpu.main(["--width=64", "--depth=1", "--batch=2", "--steps=2", "--rounds=1"])
    assert re.search(r"(?s)bare +[\d.]+ ms.*guarded +[\d.]+ ms.*guarded over bare: \d", capsys.readouterr().out)


@pytest.mark.slow
def test_it_runs_small_with_a_sharded_model(capfd):
    gpu.main(["--width=64", "--depth=2", "--batch=2", "--steps=2", "--rounds=1", "--workers=2", "--shard=full"])
    assert len(re.findall(r"guarded over bare: \d", capfd.readouterr().out)) == 1


def test_its_full_size_is_over_a_hundred_million():
    with torch.device("meta"):
        assert sum(each.numel() for each in gpu.Transformer(768, 12).parameters()) > 1e8
