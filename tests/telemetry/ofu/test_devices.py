"""Tests the names that cards have in metric keys."""

import pytest

from raytrain_app.telemetry.ofu.devices import short_name


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("NVIDIA H100 80GB HBM3", "H100"),
        ("NVIDIA A100-SXM4-80GB", "A100"),
        ("Tesla V100-PCIE-16GB", "V100"),
        ("NVIDIA B200", "B200"),
        ("NVIDIA GeForce RTX 4090", "RTX_4090"),
    ],
)
def test_a_short_name_is_the_model_without_the_brand(name, expected):
    assert short_name(name) == expected
